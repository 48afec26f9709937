"""Writing an output for an input, over rows that are grouped by their lengths."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lmkiln.models.t5 import T5Config
from lmkiln.ops.loss import IGNORED
from lmkiln.store.grouping import grouped
from lmkiln.store.order import mixed, shuffled
from lmkiln.store.pairs import Pairs, spans
from lmkiln.store.tokens import Tokens
from lmkiln.train.batches import MicroBatch, SeekableBatches
from lmkiln.train.task import Task

Numbers = NDArray[np.int64]

_WINDOW_STEPS, _WINDOW_ROWS = 2048, 2**19  # The most that are grouped among each other.


class PairBatch(NamedTuple):
    inputs: Tensor  # [B, S]
    real: Tensor  # [B, S]: false for padding.
    targets: Tensor  # [B, T]


def padded_inputs(tokens: Tokens, rows: Numbers, config: T5Config) -> tuple[Tensor, Tensor]:
    """[B, S] ids, and which are real. An input that is cut to the context keeps its EOS."""
    starts, ends = spans(tokens, rows)
    if config.truncation == "keep_last":
        starts = np.maximum(starts, ends - config.context)
    lengths = np.minimum(ends - starts, config.context)[:, None]
    columns = np.arange(lengths.max())
    places = np.where(columns < lengths - 1, starts[:, None] + columns, ends[:, None] - 1)
    ids = tokens.ids[places].astype(np.int64)
    return torch.from_numpy(ids), torch.from_numpy(columns < lengths)


def padded_targets(tokens: Tokens, rows: Numbers, context: int) -> Tensor:
    """[B, T]. An output that is cut keeps its beginning and has no EOS: it does not end there."""
    starts, ends = spans(tokens, rows)
    places = starts[:, None] + np.arange(min(context, (ends - starts).max()))
    ids = tokens.ids.take(places, mode="clip").astype(np.int64)
    return torch.from_numpy(np.where(places < ends[:, None], ids, IGNORED))


@dataclass(frozen=True)
class _Rows:
    pairs: Pairs
    config: T5Config
    batch_size: int

    def rows_at(self, positions: Sequence[int]) -> Numbers:
        raise NotImplementedError

    def lengths(self, rows: Numbers) -> Numbers:
        """[2, N]"""
        return self.pairs.lengths(rows).clip(max=self.config.context)

    def batch(self, positions: Sequence[int]) -> PairBatch:
        rows = self.rows_at(positions)
        inputs, real = padded_inputs(self.pairs.inputs, rows, self.config)
        targets = padded_targets(self.pairs.outputs, rows, self.config.context)
        return PairBatch(inputs, real, targets)


@dataclass(frozen=True)
class ShuffledRows(_Rows):
    """For training. The steps that begin in an epoch are cut into windows. A window's shuffled
    rows are grouped into steps, and its steps are shuffled. So a step costs one window to find.
    """

    seed: int
    weights: Sequence[float] = ()
    _last: dict[range, Numbers] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pairs)

    def rows_at(self, positions: Sequence[int]) -> Numbers:
        """They are all of one step."""
        window = self.window(positions[0] // self.batch_size)
        if window not in self._last:
            self._last.clear()
            self._last[window] = self.ordered(window)
        places = np.array(positions, dtype=np.int64) - window.start * self.batch_size
        return np.asarray(self._last[window][places])

    def window(self, step: int) -> range:
        epoch = step * self.batch_size // len(self)
        first, stop = (-(-n * len(self) // self.batch_size) for n in (epoch, epoch + 1))
        count = -(-(stop - first) // max(1, min(_WINDOW_STEPS, _WINDOW_ROWS // self.batch_size)))
        size = -(-(stop - first) // count)
        start = first + (step - first) // size * size
        return range(start, min(stop, start + size))

    def ordered(self, window: range) -> Numbers:
        rows = self._shuffled(range(window.start * self.batch_size, window.stop * self.batch_size))
        steps = rows[grouped(self.lengths(rows), self.batch_size)].reshape(len(window), -1)
        _, order = shuffled(range(len(window)), len(window), (self.seed + window.start) % 2**63)
        return np.asarray(steps[order].flatten())

    def _shuffled(self, positions: range) -> Numbers:
        if not self.weights:
            return shuffled(positions, len(self), self.seed)[1]
        sources, rows = mixed(positions, self.weights)
        ends = self.pairs.source_ends().tolist()
        for source, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            own = sources == source
            rows[own] = start + shuffled(rows[own].tolist(), stop - start, self.seed)[1]
        return rows


@dataclass(frozen=True)
class OrderedRows(_Rows):
    """For scoring: every row once. A `limit` keeps evenly spaced rows."""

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
class PairBatches(SeekableBatches[PairBatch]):
    """A micro-batch is for rows of `usual` length. A step of longer ones takes more passes."""

    examples: ShuffledRows | OrderedRows
    usual: float = field(default=np.inf, kw_only=True)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[PairBatch]]:
        everything = range(len(self.examples))
        for start in everything[:: self.batch_size]:
            yield from self._parts(everything[start : start + self.batch_size], micro_batch)

    def padding_share(self, micro_batch: int) -> float:
        """Of all the places in the first steps."""
        steps = range(min(_WINDOW_STEPS, -(-len(self.examples) // self.batch_size)))
        real = places = 0
        for lengths in (self._lengths(self.positions(step)) for step in steps):
            rows = self._rows_a_pass(lengths, micro_batch)
            for part in np.split(lengths, range(rows, self.batch_size, rows), axis=1):
                real, places = real + part.sum(), places + part.max(1).sum() * part.shape[1]
        return 1 - real / places

    def _parts(self, positions: range, micro_batch: int) -> Iterator[MicroBatch[PairBatch]]:
        return super()._parts(positions, self._rows_a_pass(self._lengths(positions), micro_batch))

    def _lengths(self, positions: range) -> Numbers:
        return self.examples.lengths(self.examples.rows_at(positions))

    def _rows_a_pass(self, lengths: Numbers, micro_batch: int) -> int:
        return max(1, int(micro_batch * min(1, self.usual / lengths.max(1).sum())))


class Seq2SeqTask(Task[PairBatch]):
    def __init__(self, config: T5Config) -> None:
        self._start_id = config.start_id

    def counts(self, batch: PairBatch) -> Mapping[str, int]:
        targets = int((batch.targets != IGNORED).sum())
        return {"targets": targets, "tokens": targets + int(batch.real.sum())}

    def sums(self, model: nn.Module, batch: PairBatch, device: torch.device) -> Mapping[str, Any]:
        outputs = batch.targets.clamp(min=0).roll(1, 1)
        outputs[:, 0] = self._start_id
        parts = batch.inputs, batch.real, outputs, batch.targets
        return {"targets": model(*(part.to(device, non_blocking=True) for part in parts))}
