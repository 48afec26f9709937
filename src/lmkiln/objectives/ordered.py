"""Examples of any lengths, in the order of training or of scoring, and their micro-batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from lmkiln.config.plan import Plan
from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.models.family import Lengths
from lmkiln.ops.order import shuffled_sources
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.train.batches import Batch, MicroBatch, SeekableBatches
from lmkiln.train.distributed.ranks import Ranks

Numbers = NDArray[np.int64]

_SAMPLE = 2**16  # Examples whose lengths stand for those of all.
_SLACK = 1.5  # A micro-batch may have this many times its usual tokens.


@dataclass(frozen=True)
class Stored(ABC, Generic[Batch]):
    """A split, whose examples each become one sequence or several."""

    split: Tokens

    def __len__(self) -> int:
        return self.split.documents

    @abstractmethod
    def batch(self, numbers: Numbers, context: int) -> Batch: ...

    @abstractmethod
    def lengths(self, numbers: Numbers) -> Numbers:
        """[sequences, N]: the tokens that the model would read, without truncation."""

    def spaced(self, limit: int) -> Numbers:
        """Up to so many examples, evenly spaced. 0 is all."""
        count = min(len(self), limit or len(self))
        return np.arange(count) * len(self) // max(1, count)

    def source_ends(self) -> list[int]:
        """Where each weighted source ends, counted in examples."""
        assert self.split.ends is not None
        return self.split.ends.searchsorted(self.split.sources, side="right").tolist()  # type: ignore[no-any-return]

    def source_epochs(self, plan: Plan) -> list[tuple[str, float]]:
        sizes = np.diff(self.source_ends(), prepend=0).tolist()
        return [(f"{size:,} examples", plan.steps * plan.train.batch_size / size) for size in sizes]


class StoredSize(DatasetSize):
    def __init__(self, stored: Stored[Batch]) -> None:
        self._count = len(stored)
        self._sample = stored.lengths(stored.spaced(_SAMPLE))
        self._means: dict[int | None, float] = {}  # By context.

    def tokens(self, context: int | None = None) -> float:
        if context not in self._means:
            self._means[context] = float(self._sample.clip(max=context or 2**62).sum(0).mean())
        return self._count * self._means[context]

    def sequences(self, context: int) -> int:
        return self._count

    def lengths(self, context: int) -> Lengths:
        return Lengths(0, self.tokens(context) / self._count)

    def longest_output(self, context: int) -> int:
        return min(context, int(self._sample.max()))


@dataclass(frozen=True)
class Ordered(Generic[Batch]):
    """The examples of a split, in the order that `numbers_at` gives."""

    stored: Stored[Batch]
    context: int
    count: int  # In an epoch.
    numbers_at: Callable[[Sequence[int]], Numbers]

    @classmethod
    def for_training(
        cls, stored: Stored[Batch], context: int, seed: int, weights: Sequence[float]
    ) -> "Ordered[Batch]":
        ends = stored.source_ends()
        return cls(stored, context, len(stored), lambda x: shuffled_sources(x, ends, weights, seed))

    @classmethod
    def for_scoring(cls, stored: Stored[Batch], context: int, limit: int = 0) -> "Ordered[Batch]":
        numbers = stored.spaced(limit)
        return cls(stored, context, len(numbers), lambda positions: numbers[list(positions)])

    def __len__(self) -> int:
        return self.count

    def batch(self, positions: Sequence[int]) -> Batch:
        return self.stored.batch(self.numbers_at(positions), self.context)

    def lengths(self, positions: Sequence[int]) -> Numbers:
        lengths: Numbers = self.stored.lengths(self.numbers_at(positions))
        return lengths.clip(max=self.context).sum(0)  # type: ignore[no-any-return]


@dataclass
class RaggedBatches(SeekableBatches[Batch]):
    """Micro-batches are sized for examples of `usual` length. Longer ones take more of them."""

    examples: Ordered[Batch]
    usual: float = field(kw_only=True)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[Batch]]:
        everything = range(len(self.examples))
        for start in everything[:: self.batch_size]:
            yield from self._parts(everything[start : start + self.batch_size], micro_batch)

    def _parts(self, positions: range, micro_batch: int) -> Iterator[MicroBatch[Batch]]:
        """All ranks find the same size, since it follows from the whole step."""
        totals = np.concatenate([[0], self.examples.lengths(positions).cumsum()])
        size = min(micro_batch, len(positions))
        room = _SLACK * self.usual * micro_batch
        while size > 1 and (totals[size:] - totals[:-size]).max() > room:
            size = -(-size // 2)
        return super()._parts(positions, size)


def ragged_batches(
    plan: Plan,
    store: TokenStore,
    stored: Callable[[str], Stored[Batch]],
    context: int,
    ranks: Ranks,
) -> tuple[RaggedBatches[Batch], RaggedBatches[Batch] | None]:
    """For training, and for validation. `stored` gives the split of a name."""
    size, train = plan.train.batch_size, stored("train")
    usual = StoredSize(train).sequence_tokens(context)
    shuffled = Ordered.for_training(train, context, plan.train.seed, store.weights)
    batches = RaggedBatches(shuffled, size, ranks, usual=usual)
    if "validation" not in store.splits:
        return batches, None
    held = Ordered.for_scoring(stored("validation"), context, plan.validation_rows)
    return batches, RaggedBatches(held, size, ranks, usual=usual)
