"""What the objectives on documents share: their sizes, their checks, and how `eval` reads them."""

import itertools
import statistics
import tempfile
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkiln.config.recipe import Recipe
from lmkiln.data.corpus_stats import check_ids
from lmkiln.data.counts import Counts, NothingReadError
from lmkiln.data.decimal_ids import with_decimal_ids
from lmkiln.data.split.selection import Route
from lmkiln.data.split.units import text_units
from lmkiln.data.store.documents import write_documents
from lmkiln.data.store.store import Tokens, TokenStore, open_split
from lmkiln.data.store.writer import store_writer
from lmkiln.errors import UserError
from lmkiln.evaluation.token_loss import TokenLoss
from lmkiln.models.family import Lengths, ModelConfig
from lmkiln.objectives.cross_entropy import TokenBatch, check_targets_known, sequence_losses
from lmkiln.objectives.eval_request import EvalRequest
from lmkiln.objectives.objective import LoadedModel, Objective, Settings
from lmkiln.objectives.text.documents import DocumentWindows
from lmkiln.planning.costs import SequenceCost
from lmkiln.planning.dataset_size import DatasetSize, EstimatedSize
from lmkiln.readers.corpus import Corpus
from lmkiln.terminal import warn
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.batches import Examples, SeekableBatches
from lmkiln.train.task import Task, Totals

_FEWEST_HELD_OUT = 16  # Tokens.
_MOST_SCORED_APART = 64  # Inputs of `eval`.


class TextObjective(Objective[Settings]):
    fills_context = True
    takes_sparse_embeddings = True

    @abstractmethod
    def lengths(self, window: int) -> Lengths:
        """What the model sees of a window of so many tokens."""

    @abstractmethod
    def scored_windows(
        self, tokens: Tokens, tokenizer: Tokenizer, context: int, limit: int = 0
    ) -> DocumentWindows: ...

    @abstractmethod
    def scoring(
        self, windows: DocumentWindows, tokenizer: Tokenizer, config: Any
    ) -> tuple[Task[TokenBatch], Examples[TokenBatch]]: ...

    def size(self, store: TokenStore, split: str) -> DatasetSize:
        tokens = store.splits[split]
        if split == "validation":
            return _ScoredSize(len(tokens), self, tokens, store.tokenizer)
        return _TrainedSize(store.in_an_epoch(len), self, store)

    def estimated_size(self, tokens: float) -> DatasetSize:
        return _TextSize(tokens, self)

    def check_data(self, recipe: Recipe, store: TokenStore) -> None:
        train, held = store.splits["train"], store.splits.get("validation")
        if held is not None and store.given_validation and not len(held):
            raise UserError("--val: has no token to predict.")
        if (
            held is not None
            and not (store.given_validation or store.is_grown)
            and len(held) < _FEWEST_HELD_OUT
        ):
            raise UserError(
                f"The corpus is too small to split: {len(held)} tokens would be held out, "
                f"of {len(train) + len(held):,}. Give more text, pass --val, or train "
                "without validation with --set data.held_out=0."
            )
        if not all(train.by_source() if store.weights else [train]):
            raise UserError("The data, or one of its sources, leaves no token to train on.")
        check_targets_known(store)

    def check_model(self, config: ModelConfig, store: TokenStore) -> None:
        train = store.splits["train"]
        if train.ends is None and len(train) < config.context:
            raise UserError(
                f"The corpus is too small: its {len(train):,} training tokens do not fill one "
                f"sequence of {config.context:,}. Give more text, or a smaller --context."
            )

    def evaluate(self, loaded: LoadedModel, request: EvalRequest) -> dict[str, Any]:
        """Each document alone, in windows of the context."""
        request.refuse_search()
        request.refuse_pool_size()
        reading = request.recipe.data.reading
        sources = {
            name: tuple(with_decimal_ids(files, reading, lambda: loaded.tokenizer))
            for name, files in request.sources("documents").items()
        }
        whole = Corpus(tuple(itertools.chain(*sources.values())), reading)
        scores, loss = {}, TokenLoss()
        for name, files in sources.items() if 1 < len(sources) <= _MOST_SCORED_APART else ():
            try:
                scores[name] = self._scores(loaded, request, Corpus(files, reading), loss)
            except NothingReadError as error:
                warn(str(error))
        if scores:
            found = _pooled(list(scores.values()), loss)
        else:
            found = self._scores(loaded, request, whole, loss)
        found["trained_fraction"] = request.seen.fraction(text_units(whole, request.seen.block))
        by_source = {name: self.with_derived(own) for name, own in scores.items()}
        return self.with_derived(found) | ({"sources": by_source} if scores else {})

    def windows_for_eval(
        self, tokens: Tokens, tokenizer: Tokenizer, context: int, request: EvalRequest
    ) -> DocumentWindows:
        return self.scored_windows(tokens, tokenizer, context)

    def with_derived(self, scores: dict[str, Any]) -> dict[str, Any]:
        """With the scores that follow from these."""
        return scores

    def _scores(
        self, loaded: LoadedModel, request: EvalRequest, corpus: Corpus, total: TokenLoss
    ) -> dict[str, Any]:
        """It adds their loss to the `total`."""
        model, tokenizer = loaded.model, loaded.tokenizer
        context = request.context or model.config.context
        loss = TokenLoss()
        with _tokenized(corpus, tokenizer, request.recipe.data.pack) as tokens:
            windows = self.windows_for_eval(tokens, tokenizer, context, request)
            task, examples = self.scoring(windows, tokenizer, model.config)
            lengths = self.lengths(windows.widest)
            size = SequenceCost(model.config, lengths, loaded.backend.hardware()).most_that_fit()
            for batch, _ in SeekableBatches(examples, size).whole(size):
                loss.add(*sequence_losses(model, *batch))
        total.merge(loss)
        metrics = task.metrics(Totals({"targets": loss.nats}, {}, {"targets": loss.tokens}))
        counts = {
            "tokens": loss.tokens,
            "bytes": tokens.bytes,
            "documents": tokens.documents,
            "unknown_tokens": tokens.unknown,
            "context": context,
        }
        return metrics | loss.result() | counts


def _pooled(parts: list[dict[str, Any]], loss: TokenLoss) -> dict[str, Any]:
    """Data that came as ids has no bytes, and then nor has the whole."""
    sizes = [part["bytes"] for part in parts]
    means = loss.result()
    if all("bits_per_byte" in part for part in parts):
        means["bits_per_byte"] = statistics.fmean([x["bits_per_byte"] for x in parts], sizes)
    counted = "tokens", "bytes", "documents", "unknown_tokens"
    sums = {name: sum(part[name] for part in parts) for name in counted}
    return means | sums | {"bytes": sums["bytes"] * all(sizes), "context": parts[0]["context"]}


@dataclass(frozen=True)
class _TextSize(EstimatedSize):
    objective: TextObjective[Any]

    def lengths(self, context: int) -> Lengths:
        return self.objective.lengths(context)


@dataclass(frozen=True)
class _TrainedSize(_TextSize):
    store: TokenStore
    _sequences: dict[int, int] = field(default_factory=dict)  # By context.

    def sequences(self, context: int) -> int:
        if context not in self._sequences:
            self._sequences[context] = self.store.in_an_epoch(lambda x: x.rows(context))
        return self._sequences[context]


@dataclass(frozen=True)
class _ScoredSize(_TextSize):
    """Each document alone."""

    text: Tokens
    tokenizer: Tokenizer
    _windows: dict[int, DocumentWindows] = field(default_factory=dict)  # By context.

    def tokens(self, context: int | None = None) -> float:
        return self._all(context).targets if context else self.count

    def sequences(self, context: int) -> int:
        return len(self._all(context))

    def sequence_tokens(self, context: int) -> float:
        return self.tokens(context) / max(1, self.sequences(context))

    def _all(self, context: int) -> DocumentWindows:
        if context not in self._windows:
            windows = self.objective.scored_windows(self.text, self.tokenizer, context)
            self._windows[context] = windows
        return self._windows[context]


@contextmanager
def _tokenized(corpus: Corpus, tokenizer: Tokenizer, packs: bool) -> Iterator[Tokens]:
    counts = Counts()
    for _ in counts.count(corpus):
        pass
    for notice in counts.notices:
        warn(notice)
    check_ids(counts, len(tokenizer))
    packed = packs and tokenizer.eos_id is not None  # Or documents would run into each other.
    with tempfile.TemporaryDirectory(prefix="lmkiln-", ignore_cleanup_errors=True) as name:
        with store_writer(Path(name), tokenizer) as store:
            write_documents(store, ["all"], [((Route("all"), x) for x in corpus)], packed)
        if not (tokens := open_split(Path(name), store.splits["all"], damaged=None)):
            raise UserError(f"{corpus}: has no token to predict.")
        if tokens.unknown:
            warn(
                f"{tokens.unknown:,} character(s) or word(s) are not in the vocabulary. The loss "
                "takes each as one unknown token, and bits per byte charges its spelling."
            )
        yield tokens
