"""Batches of conversations. A micro-batch is one row with no padding, where none sees another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmkiln.data.schemas.conversations import Columns
from lmkiln.data.store.index import MAIN
from lmkiln.data.store.store import Tokens
from lmkiln.data.truncation import truncated
from lmkiln.models.packed import Packed
from lmkiln.objectives.ordered import Numbers, Stored
from lmkiln.tokenizer.chat import Example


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
class StoredConversations(Stored[ReplyBatch]):
    """A split. An example has a sequence for each of `sides`."""

    sides: Sequence[Columns]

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

    def _column(self, name: str) -> Tokens:
        return self.split if name == MAIN else self.split.columns[name]
