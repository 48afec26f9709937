"""Scores a BERT: by finding one build's functions in another, or by its losses on records."""

from collections.abc import Sequence
from typing import Any

from lmkiln.asm.extraction import Extractor, holds_code
from lmkiln.asm.function import Function
from lmkiln.asm.matching import match
from lmkiln.config.recipe import with_settings
from lmkiln.data.schemas.functions import Functions
from lmkiln.data.split.units import function_units
from lmkiln.errors import UserError
from lmkiln.evaluation.names import TFIDF
from lmkiln.evaluation.ranking import Means, Values
from lmkiln.evaluation.retrieval import scores_of, tf_idf
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel
from lmkiln.objectives.similarity.batches import FunctionBatches, FunctionRows
from lmkiln.objectives.similarity.embedder import Embedder
from lmkiln.objectives.similarity.loss import SimilarityTask
from lmkiln.objectives.similarity.settings import SimilaritySettings
from lmkiln.ops.order import shuffled
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import Inputs, name_of
from lmkiln.terminal import say
from lmkiln.tokenizer.instructions import checked
from lmkiln.train.distributed.replica import Replica


def score_functions(
    loaded: LoadedModel, request: EvalRequest, settings: SimilaritySettings
) -> dict[str, Any]:
    names = list(map(name_of, request.data))
    pool_size, seen = request.pool_size, request.seen
    if not any(map(holds_code, find_sources(request.data, request.recipe.data.reading, "code"))):
        if pool_size:
            raise UserError("--pool-size is for two builds, and these are not binaries.")
        return _score_records(loaded, request, settings)
    if len(names) != 2:
        raise UserError("Name two builds, the queries and then the pool: each a file or a folder.")
    extractor = Extractor(skip_bad=request.recipe.data.skip_bad)
    embedder = Embedder(loaded.model, checked(loaded.tokenizer), extractor)
    builds = [list(extractor.functions(Inputs([given]))) for given in request.data]
    pairs = [(queries[0], pool[0]) for queries, pool in match(builds)]
    if len(pairs) < max(2, pool_size or 0):
        advice = "Are they built from one source, with symbols?"
        if pairs[1:]:
            advice = "Give a smaller --pool-size."
        raise UserError(
            f"{' and '.join(names)} have {len(pairs):,} function(s) of the same name. {advice}"
        )
    size = pool_size or len(pairs)
    means = Means()
    order = shuffled(range(len(pairs)), len(pairs), 0)[1].tolist()
    for start in range(0, len(pairs) - size + 1, size):
        queries, pool = zip(*(pairs[n] for n in order[start : start + size]), strict=True)
        means.add(_score_pool(embedder, queries, pool, settings.scale))
    embedder.tell_losses()
    forms = ((pair[0].name, list(map(embedder.form, pair))) for pair in pairs)
    trained = seen.fraction(function_units(forms))
    counts = {"pool": size, "queries": len(pairs) // size * size, "trained_fraction": trained}
    return means.result() | counts


def _score_pool(
    embedder: Embedder, queries: Sequence[Function], pool: Sequence[Function], scale: float
) -> dict[str, Values]:
    ours = scores_of(embedder.directions(queries), embedder.directions(pool), scale)
    tokens = ([embedder.form(x).split() for x in side] for side in (queries, pool))
    baseline = scores_of(*tf_idf(*tokens))
    return ours | {TFIDF + name: value for name, value in baseline.items()}


def _score_records(
    loaded: LoadedModel, request: EvalRequest, settings: SimilaritySettings
) -> dict[str, Any]:
    """As a run of the recipe validates on them."""
    recipe, seen = request.recipe, request.seen
    records = Functions().open(request.data, None, with_settings(recipe, {"data.held_out": 0.0}))
    tokens = records.store(loaded.tokenizer).splits["train"]
    train = recipe.train
    size = min(max(4, (train.batch_size or train.device_batch or 0) // 2 * 2), tokens.documents)
    context = loaded.model.config.context
    rows = FunctionRows(tokens, loaded.tokenizer, context, settings.generation, size, seed=None)
    task = SimilarityTask(settings.spare_twins, settings.scale)
    replica = Replica(loaded.model, loaded.backend)
    loss = task.evaluate(replica, FunctionBatches(rows, size).whole(size))
    if left := tokens.documents - len(rows):
        say(f"The last {left} examples do not fill a batch of {size}, and are left out.")
    trained = seen.fraction(function_units(records.functions(loaded.tokenizer)))
    return task.metrics(loss) | {"rows": len(rows), "trained_fraction": trained}
