"""Batches for UniASM (Gu et al., 2022). Sequences 2k and 2k + 1 are two forms of one function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.asm.features import is_linked
from lmkiln.data.store.store import Tokens
from lmkiln.models.packed import Packed
from lmkiln.ops.order import epoch_cuts, noise, shuffled
from lmkiln.readers.passages import Ids
from lmkiln.tokenizer.instructions import marks_of
from lmkiln.tokenizer.tokenizer import Tokenizer
from lmkiln.train.batches import MicroBatch, SeekableBatches

Numbers = NDArray[np.int64]


class FunctionBatch(NamedTuple):
    inputs: Packed  # It wants each sequence's [CLS], and then the tokens that have a target.
    targets: Tensor | None  # [M]
    contents: Tensor  # [B]: equal where the model is given the same first function.
    ends_step: bool = True


def longest_function(context: int, generates: bool) -> int:
    """A sequence is [CLS] A [SEP]; or where B is generated, [CLS] A [SEP] B [SEP]."""
    return (context - 3) // 2 if generates else context - 2


def function_batch(
    tokenizer: Tokenizer, firsts: Sequence[Ids], seconds: Sequence[Ids] | None = None
) -> FunctionBatch:
    """With `seconds`, under UniLM's mask (Dong et al., 2019): the first segment sees all of itself,
    and the second sees the first and its own past. The last [SEP] is then only a target.
    """
    cls, sep = ([token] for token in marks_of(tokenizer))
    sequences = [np.concatenate([cls, first, sep]) for first in firsts]
    if not seconds:
        inputs = Packed.of_sequences(sequences)
        inputs = inputs._replace(wanted=inputs.starts, wants_firsts=True)
        return FunctionBatch(inputs, None, _contents(firsts))
    inputs = Packed.of_sequences([np.concatenate(x) for x in zip(sequences, seconds, strict=True)])
    prefixes = torch.tensor(list(map(len, sequences))).repeat_interleave(inputs.lengths)  # [N]
    predicting = (inputs.positions >= prefixes - 1).nonzero().flatten()
    inputs = inputs._replace(
        wanted=torch.cat([inputs.starts, predicting]),
        token_types=(inputs.positions >= prefixes).long(),
        visible=prefixes.maximum(inputs.positions + 1),
    )
    targets = np.concatenate([part for second in seconds for part in (second, sep)])
    return FunctionBatch(inputs, torch.from_numpy(targets.astype(np.int64)), _contents(firsts))


def _contents(functions: Sequence[Ids]) -> Tensor:
    return torch.tensor([xxhash.xxh3_64_intdigest(ids.tobytes()) >> 1 for ids in functions])


@dataclass(frozen=True)
class FunctionRows:
    """An epoch draws one pair of forms from each group, so no step holds a function twice. The
    groups that would not fill a step are left out of it, as in the original.
    """

    tokens: Tokens
    tokenizer: Tokenizer
    context: int
    generates: bool
    batch_size: int  # Even, and at most twice the groups.
    seed: int | None  # None is for scoring: in order, and the same forms each time.
    limit: int = 0  # The most sequences to score, in evenly spaced steps.
    neighbours: int = 1  # Groups that follow each other are shuffled in runs of so many.
    token_dropout: float = 0.0  # The fraction of the first function's tokens that is left out.
    link_dropout: float = 0.0  # The fraction of pairs that have no strings and imports.

    @property
    def _ends(self) -> Numbers:
        assert self.tokens.groups is not None
        return self.tokens.groups

    @property
    def _steps(self) -> int:
        return 2 * len(self._ends) // self.batch_size

    def __len__(self) -> int:
        return min(self._steps, -(-self.limit // self.batch_size) or self._steps) * self.batch_size

    def batch(self, positions: Sequence[int]) -> FunctionBatch:
        numbers = np.array(positions, dtype=np.int64)
        firsts, seconds = self._forms(numbers)
        whole = self._ids(firsts)
        if self.link_dropout:
            draws = noise(numbers // 2, (self.seed or 0) + 2) / 2**64
            for row in np.flatnonzero(draws < self.link_dropout):
                whole[row] = whole[row][~self._is_linked[whole[row]]]
        partners = self._ids(seconds) if self.generates else None
        seeds = noise(numbers, (self.seed or 0) + 1).tolist()
        kept = list(map(self._after_dropout, whole, seeds))
        return function_batch(self.tokenizer, kept, partners)._replace(contents=_contents(whole))

    @cached_property
    def _is_linked(self) -> NDArray[np.bool_]:
        """By id."""
        return np.array([is_linked(self.tokenizer.decode([n])) for n in range(len(self.tokenizer))])

    def _after_dropout(self, ids: Ids, seed: int) -> Ids:
        if not self.token_dropout:
            return ids
        kept: Ids = ids[noise(np.arange(len(ids)), seed) / 2**64 >= self.token_dropout]
        return kept

    def _forms(self, positions: Numbers) -> tuple[Numbers, Numbers]:
        """For each sequence, its own form and its partner's."""
        groups = self._groups(positions)
        starts = np.where(groups > 0, self._ends[groups - 1], 0)
        sizes = self._ends[groups] - starts
        bits = noise(positions // 2, self.seed or 0)
        one = (bits >> np.uint64(32)).astype(np.int64) % sizes
        other = (one + 1 + (bits % np.uint64(2**32)).astype(np.int64) % (sizes - 1)) % sizes
        low, high = np.minimum(one, other), np.maximum(one, other)
        is_odd = positions % 2 == 1
        return starts + np.where(is_odd, high, low), starts + np.where(is_odd, low, high)

    def _groups(self, positions: Numbers) -> Numbers:
        if self.seed is None:
            steps, rows = np.divmod(positions, self.batch_size)
            steps = steps * self._steps // (len(self) // self.batch_size)
            return np.asarray((steps * self.batch_size + rows) // 2)
        epochs, rows = np.divmod(positions, len(self))
        count = len(self._ends)
        size = min(self.neighbours, count)
        runs = count // size
        numbers, offsets = np.divmod(rows // 2, size)
        order = shuffled((epochs * runs + numbers % runs).tolist(), runs, self.seed)[1]
        cuts = epoch_cuts(epochs, count, self.seed)  # New runs each epoch.
        return np.asarray((cuts + np.where(numbers < runs, order, runs) * size + offsets) % count)

    def _ids(self, forms: Numbers) -> list[Ids]:
        most = longest_function(self.context, self.generates)
        return [
            self.tokens.ids[start : min(end, start + most)].astype(np.uint32)
            for start, end in zip(*self.tokens.spans(forms), strict=True)
        ]


class FunctionBatches(SeekableBatches[FunctionBatch]):
    def whole(self, micro_batch: int) -> Iterator[MicroBatch[FunctionBatch]]:
        """Step by step, because a sequence's loss depends on the others of its step."""
        for step in range(len(self.examples) // self.batch_size):
            *earlier, last = self.at(step, micro_batch)
            yield from (MicroBatch(x._replace(ends_step=False), real) for x, real in earlier)
            yield last
