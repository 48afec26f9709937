"""Scores plain text: every token for a decoder, and the spans that are cut out for a T5."""

import tempfile
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.models.causal import CausalModel
from lmkiln.models.family import TokenModel
from lmkiln.models.t5 import T5
from lmkiln.pipeline.costs import Work
from lmkiln.pipeline.extents import TextExtent, corruption_of
from lmkiln.pipeline.recipe import Recipe
from lmkiln.readers.corpus import Corpus
from lmkiln.store.census import Census
from lmkiln.store.split import Route
from lmkiln.store.survey import check_ids
from lmkiln.store.tokens import Tokens, id_type, map_parts
from lmkiln.store.writing import write_documents
from lmkiln.tasks.causal import CausalTask
from lmkiln.tasks.documents import DocumentWindows
from lmkiln.tasks.seq2seq import Seq2SeqTask
from lmkiln.tasks.span import CorruptedWindows
from lmkiln.terminal import warn
from lmkiln.train.backend import Backend
from lmkiln.train.batches import Examples, SeekableBatches
from lmkiln.train.replica import Replica
from lmkiln.train.task import Task
from lmkiln.vocab.vocabulary import Vocabulary


def score_text(
    model: TokenModel,
    vocabulary: Vocabulary,
    backend: Backend,
    corpus: Corpus,
    recipe: Recipe,
    context: int,
) -> dict[str, Any]:
    """Each document alone, in windows of `context` tokens."""
    census = Census()
    for _ in census.count(corpus):
        pass
    for notice in census.notices:
        warn(notice)
    check_ids(census, len(vocabulary))
    # Without a boundary token, packed documents would run into each other.
    packed = recipe.data.pack and vocabulary.boundary_id is not None
    with tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as name:
        folder, routed = Path(name), ((Route("all"), passage) for passage in corpus)
        counts = write_documents(folder, vocabulary, ["all"], [routed], packed)
        if not (tokens := map_parts(folder, counts, id_type(len(vocabulary)), packed)["all"]):
            raise UserError(f"{corpus}: has no token to predict.")
        return _score(model, vocabulary, backend, tokens, recipe, context)


def _score(
    model: TokenModel,
    vocabulary: Vocabulary,
    backend: Backend,
    tokens: Tokens,
    recipe: Recipe,
    context: int,
) -> dict[str, Any]:
    if tokens.unknown:
        warn(
            f"{tokens.unknown:,} character(s) or word(s) are not in the vocabulary. "
            "The loss takes each as one unknown token, and bits per byte charges its spelling."
        )
    config, corruption = model.config, corruption_of(recipe.task)
    windows = DocumentWindows(tokens, vocabulary, context, for_spans=corruption is not None)
    examples: Examples[Any] = windows
    task: Task[Any]
    if isinstance(model, CausalModel):
        task = CausalTask(tokens, bytes_a_target=windows.bytes_a_target())
    else:
        assert isinstance(model, T5) and corruption
        task = Seq2SeqTask(model.config)
        examples = CorruptedWindows(windows, corruption, vocabulary)
    rows = Work(config, TextExtent(tokens, corruption).row(windows.widest), backend).rows_that_fit()
    loss = task.evaluate(Replica(model, backend), SeekableBatches(examples, rows).whole(rows))
    scored = loss.counts.get("targets", loss.counts["tokens"])
    return task.metrics(loss) | {
        "tokens": scored,
        "bytes": tokens.bytes,
        "documents": tokens.documents,
        "unknown_tokens": tokens.unknown,
        "context": context,
    }
