"""Batches of conversations. A micro-batch is one row with no padding, where none sees another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.data.schemas.conversations import Columns
from lmkiln.data.store.index import MAIN
from lmkiln.data.store.store import Tokens
from lmkiln.data.truncation import truncated
from lmkiln.models.family import Lengths
from lmkiln.models.packed import Packed
from lmkiln.ops.order import shuffled_sources
from lmkiln.planning.dataset_size import DatasetSize
from lmkiln.tokenizer.chat import Example
from lmkiln.train.batches import MicroBatch, SeekableBatches

Numbers = NDArray[np.int64]

_SAMPLE = 2**16  # Examples whose lengths stand for those of all.
_SLACK = 1.5  # A micro-batch may have this many times its usual tokens.


class ReplyBatch(NamedTuple):
    inputs: Packed  # Its wanted tokens are those that come before a learnt one.
    targets: Tensor  # [M]: the learnt tokens.
    owners: Tensor  # [M]: the sequence that each is in.
    numbers: Tensor  # [B]: the examples, in their split. A preference is two sequences.


def reply_batch(sequences: Sequence[Example], numbers: Numbers) -> ReplyBatch:
    inputs = Packed.of_sequences([sequence.ids[:-1] for sequence in sequences]).sharing_prefixes()
    following = np.concatenate([sequence.ids[1:] for sequence in sequences]).astype(np.int64)
    wanted = np.flatnonzero(np.concatenate([sequence.learnt[1:] for sequence in sequences]))
    return ReplyBatch(
        inputs=inputs._replace(wanted=torch.from_numpy(wanted)),
        targets=torch.from_numpy(following[wanted]),
        owners=torch.from_numpy(inputs.host_ends.searchsorted(wanted, side="right")),
        numbers=torch.from_numpy(numbers),
    )


@dataclass(frozen=True)
class StoredConversations:
    """A split. An example has a sequence for each of `sides`."""

    split: Tokens
    sides: Sequence[Columns]

    def __len__(self) -> int:
        return self.split.documents

    def examples(self, numbers: Numbers) -> list[Sequence[Example]]:
        def side(columns: Columns) -> Iterator[Example]:
            return map(Example, *(self._column(name).sequences(numbers) for name in columns))

        return list(zip(*map(side, self.sides), strict=True))

    def batch(self, numbers: Numbers, context: int) -> ReplyBatch:
        examples = (truncated(sides, context) for sides in self.examples(numbers))
        return reply_batch([side for sides in examples for side in sides], numbers)

    def lengths(self, numbers: Numbers) -> Numbers:
        """[sides, N]: the tokens that the model would read, without truncation."""
        spans = (self._column(columns.ids).spans(numbers) for columns in self.sides)
        return np.array([ends - starts - 1 for starts, ends in spans])

    def longest(self) -> int:
        return max(self._column(columns.ids).longest() - 1 for columns in self.sides)

    def spaced(self, limit: int) -> Numbers:
        """Up to so many examples, evenly spaced. 0 is all."""
        count = min(len(self), limit or len(self))
        return np.arange(count) * len(self) // max(1, count)

    def source_ends(self) -> list[int]:
        """Where each weighted source ends, counted in examples."""
        assert self.split.ends is not None
        return self.split.ends.searchsorted(self.split.sources, side="right").tolist()  # type: ignore[no-any-return]

    def _column(self, name: str) -> Tokens:
        return self.split if name == MAIN else self.split.columns[name]


class ConversationSize(DatasetSize):
    def __init__(self, stored: StoredConversations) -> None:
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
class Ordered:
    """The examples of a split, in the order that `numbers_at` gives."""

    stored: StoredConversations
    context: int
    count: int  # In an epoch.
    numbers_at: Callable[[Sequence[int]], Numbers]

    @classmethod
    def for_training(
        cls, stored: StoredConversations, context: int, seed: int, weights: Sequence[float]
    ) -> "Ordered":
        ends = stored.source_ends()
        return cls(stored, context, len(stored), lambda x: shuffled_sources(x, ends, weights, seed))

    @classmethod
    def for_scoring(cls, stored: StoredConversations, context: int, limit: int = 0) -> "Ordered":
        numbers = stored.spaced(limit)
        return cls(stored, context, len(numbers), lambda positions: numbers[list(positions)])

    def __len__(self) -> int:
        return self.count

    def batch(self, positions: Sequence[int]) -> ReplyBatch:
        return self.stored.batch(self.numbers_at(positions), self.context)

    def lengths(self, positions: Sequence[int]) -> Numbers:
        lengths: Numbers = self.stored.lengths(self.numbers_at(positions))
        return lengths.clip(max=self.context).sum(0)  # type: ignore[no-any-return]


@dataclass
class ReplyBatches(SeekableBatches[ReplyBatch]):
    """Micro-batches are sized for examples of `usual` length. Longer ones take more of them."""

    examples: Ordered
    usual: float = field(kw_only=True)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[ReplyBatch]]:
        everything = range(len(self.examples))
        for start in everything[:: self.batch_size]:
            yield from self._parts(everything[start : start + self.batch_size], micro_batch)

    def _parts(self, positions: range, micro_batch: int) -> Iterator[MicroBatch[ReplyBatch]]:
        """All ranks find the same size, since it follows from the whole step."""
        totals = np.concatenate([[0], self.examples.lengths(positions).cumsum()])
        size = min(micro_batch, len(positions))
        room = _SLACK * self.usual * micro_batch
        while size > 1 and (totals[size:] - totals[:-size]).max() > room:
            size = -(-size // 2)
        return super()._parts(positions, size)
