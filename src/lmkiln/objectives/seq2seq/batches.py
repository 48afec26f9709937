"""Batches of pairs, grouped by their lengths so that little is padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.grouping import grouped
from lmkiln.data.schemas.pairs import INPUTS
from lmkiln.data.store.store import Tokens
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.packed import Packed
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.ops.order import shuffled, shuffled_sources
from lmkiln.train.batches import MicroBatch, SeekableBatches

Numbers = NDArray[np.int64]

_WINDOW_STEPS, _WINDOW_PAIRS = 2048, 2**19  # The most that are bucketed by length together.


@dataclass(frozen=True)
class TokenPairs:
    inputs: Tokens
    outputs: Tokens

    @classmethod
    def of(cls, split: Tokens) -> "TokenPairs":
        return cls(split.columns[INPUTS], split)

    def __len__(self) -> int:
        return self.outputs.documents

    def sides(self) -> tuple[Tokens, Tokens]:
        return self.inputs, self.outputs

    def lengths(self, rows: Numbers) -> Numbers:
        """[2, N]"""
        return np.array([end - start for start, end in (x.spans(rows) for x in self.sides())])

    def source_ends(self) -> Numbers:
        """Where each weighted source ends, counted in pairs."""
        assert self.outputs.ends is not None
        return self.outputs.ends.searchsorted(self.outputs.sources, side="right")


def packed_inputs(tokens: Tokens, rows: Numbers, config: EncoderDecoderConfig) -> Packed:
    """An input that is truncated to the context keeps its EOS."""
    starts, ends = tokens.spans(rows)
    if config.truncation == "keep_last":
        starts = np.maximum(starts, ends - config.context)
    lengths = np.minimum(ends - starts, config.context)
    indices = _ranges(starts, lengths)
    indices[lengths.cumsum() - 1] = ends - 1
    return Packed.of_lengths(tokens.ids[indices], lengths)


def packed_outputs(tokens: Tokens, rows: Numbers, context: int) -> Packed:
    """An output that is truncated keeps its beginning and has no EOS: it does not end there."""
    starts, ends = tokens.spans(rows)
    lengths = np.minimum(ends - starts, context)
    return Packed.of_lengths(tokens.ids[_ranges(starts, lengths)], lengths)


def teacher_forced(inputs: Packed, outputs: Packed, start_id: int) -> TokenBatch:
    """The decoder reads each output one token behind, after the start id."""
    shifted = outputs.ids.roll(1).masked_fill(outputs.positions == 0, start_id)
    return TokenBatch(outputs._replace(ids=shifted, source=inputs), outputs.ids)


def _ranges(starts: Numbers, lengths: Numbers) -> Numbers:
    offsets = np.repeat(starts + lengths - lengths.cumsum(), lengths)
    return np.asarray(offsets + np.arange(len(offsets)))


@dataclass(frozen=True)
class _Rows:
    pairs: TokenPairs
    config: EncoderDecoderConfig
    batch_size: int

    def rows_at(self, positions: Sequence[int]) -> Numbers:
        raise NotImplementedError

    def lengths(self, rows: Numbers) -> Numbers:
        """[2, N]"""
        return self.pairs.lengths(rows).clip(max=self.config.context)

    def batch(self, positions: Sequence[int]) -> TokenBatch:
        rows = self.rows_at(positions)
        inputs = packed_inputs(self.pairs.inputs, rows, self.config)
        outputs = packed_outputs(self.pairs.outputs, rows, self.config.context)
        return teacher_forced(inputs, outputs, self.config.start_id)


@dataclass(frozen=True)
class ShuffledRows(_Rows):
    """For training. The steps that begin in an epoch are cut into windows. A window's shuffled
    pairs are bucketed into steps, and its steps are shuffled. So a step costs one window to find.
    """

    seed: int
    weights: Sequence[float] = ()
    _last: dict[range, Numbers] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pairs)

    def rows_at(self, positions: Sequence[int]) -> Numbers:
        """The pairs' numbers, for `positions` that are all in one step."""
        window = self.window(positions[0] // self.batch_size)
        if window not in self._last:
            self._last.clear()
            self._last[window] = self.ordered(window)
        offsets = np.array(positions, dtype=np.int64) - window.start * self.batch_size
        return np.asarray(self._last[window][offsets])

    def window(self, step: int) -> range:
        epoch = step * self.batch_size // len(self)
        first, stop = (-(-n * len(self) // self.batch_size) for n in (epoch, epoch + 1))
        count = -(-(stop - first) // max(1, min(_WINDOW_STEPS, _WINDOW_PAIRS // self.batch_size)))
        size = -(-(stop - first) // count)
        start = first + (step - first) // size * size
        return range(start, min(stop, start + size))

    def ordered(self, window: range) -> Numbers:
        rows = self._shuffled(range(window.start * self.batch_size, window.stop * self.batch_size))
        steps = rows[grouped(self.lengths(rows), self.batch_size)].reshape(len(window), -1)
        _, order = shuffled(range(len(window)), len(window), (self.seed + window.start) % 2**63)
        return np.asarray(steps[order].flatten())

    def _shuffled(self, positions: range) -> Numbers:
        ends = self.pairs.source_ends().tolist() if self.weights else [len(self)]
        return shuffled_sources(positions, ends, self.weights, self.seed)


@dataclass(frozen=True)
class OrderedRows(_Rows):
    """For scoring: every pair once. A `limit` keeps evenly spaced ones."""

    limit: int = 0

    def __len__(self) -> int:
        return min(len(self.pairs), self.limit or len(self.pairs))

    def rows_at(self, positions: Sequence[int]) -> Numbers:
        return self._order[list(positions)]

    @cached_property
    def _order(self) -> Numbers:
        rows = np.arange(len(self)) * len(self.pairs) // len(self)
        return rows[grouped(self.lengths(rows), self.batch_size)]


@dataclass
class PairBatches(SeekableBatches[TokenBatch]):
    """Micro-batches are sized for pairs of `usual` length. Longer pairs take more of them."""

    examples: ShuffledRows | OrderedRows
    usual: float = field(default=np.inf, kw_only=True)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[TokenBatch]]:
        everything = range(len(self.examples))
        for start in everything[:: self.batch_size]:
            yield from self._parts(everything[start : start + self.batch_size], micro_batch)

    def padding_fraction(self, micro_batch: int) -> float:
        """Of the tokens in the first steps, once each micro-batch is padded to its longest."""
        steps = range(min(_WINDOW_STEPS, -(-len(self.examples) // self.batch_size)))
        real = padded = 0
        for lengths in (self._lengths(self.positions(step)) for step in steps):
            size = self._pairs_that_fit(lengths, micro_batch)
            for part in np.split(lengths, range(size, self.batch_size, size), axis=1):
                real += part.sum()
                padded += part.max(1).sum() * part.shape[1]
        return 1 - real / padded

    def _parts(self, positions: range, micro_batch: int) -> Iterator[MicroBatch[TokenBatch]]:
        size = self._pairs_that_fit(self._lengths(positions), micro_batch)
        return super()._parts(positions, size)

    def _lengths(self, positions: range) -> Numbers:
        return self.examples.lengths(self.examples.rows_at(positions))

    def _pairs_that_fit(self, lengths: Numbers, micro_batch: int) -> int:
        return max(1, int(micro_batch * min(1, self.usual / lengths.max(1).sum())))
