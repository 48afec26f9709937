"""Batches of pairs, laid end to end.

They are not grouped by length. A step of long pairs would give each of its tokens less weight than
one of short pairs, and so teach the model to stop early.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from lmkiln.data.schemas.pairs import INPUTS
from lmkiln.data.store.store import Tokens
from lmkiln.models.encoder_decoder import EncoderDecoderConfig
from lmkiln.models.packed import Packed
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.ops.order import noise, ranges, shuffled_sources
from lmkiln.train.batches import MicroBatch, SeekableBatches

Numbers = NDArray[np.int64]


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
    indices = ranges(starts, lengths)
    indices[lengths.cumsum() - 1] = ends - 1
    return Packed.of_lengths(tokens.ids[indices], lengths)


def packed_outputs(tokens: Tokens, rows: Numbers, context: int) -> Packed:
    """An output that is truncated keeps its beginning and has no EOS: it does not end there."""
    starts, ends = tokens.spans(rows)
    lengths = np.minimum(ends - starts, context)
    return Packed.of_lengths(tokens.ids[ranges(starts, lengths)], lengths)


def teacher_forced(inputs: Packed, outputs: Packed, start_id: int) -> TokenBatch:
    """The decoder reads each output one token behind, after the start id."""
    shifted = outputs.ids.roll(1).masked_fill(outputs.positions == 0, start_id)
    return TokenBatch(outputs._replace(ids=shifted, source=inputs), outputs.ids)


@dataclass(frozen=True)
class _Rows:
    pairs: TokenPairs
    config: EncoderDecoderConfig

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
    """For training."""

    seed: int
    weights: Sequence[float] = ()
    word_dropout: float = 0.0

    def __len__(self) -> int:
        return len(self.pairs)

    def rows_at(self, positions: Sequence[int]) -> Numbers:
        ends = self.pairs.source_ends().tolist() if self.weights else [len(self)]
        return shuffled_sources(positions, ends, self.weights, self.seed)

    def batch(self, positions: Sequence[int]) -> TokenBatch:
        batch = super().batch(positions)
        if not (self.word_dropout and (source := batch.inputs.source)):
            return batch
        keys = noise(np.array(positions, dtype=np.int64), self.seed).view(np.int64)
        hidden = self._hidden(batch.inputs, keys)._replace(source=self._hidden(source, ~keys))
        return batch._replace(inputs=hidden)

    def _hidden(self, packed: Packed, keys: Numbers) -> Packed:
        """Word dropout (Sennrich et al., 2016), by a hash of each pair's key and token's position.
        The start id, which is padding, stands in for a token.
        """
        hashes = noise(keys.repeat(packed.lengths.numpy()) + packed.positions.numpy(), self.seed)
        is_hidden = torch.from_numpy(hashes < self.word_dropout * 2.0**64)
        return packed._replace(ids=packed.ids.masked_fill(is_hidden, self.config.start_id))


@dataclass(frozen=True)
class OrderedRows(_Rows):
    """For scoring: every pair once. A `limit` keeps evenly spaced ones."""

    limit: int = 0

    def __len__(self) -> int:
        return min(len(self.pairs), self.limit or len(self.pairs))

    def rows_at(self, positions: Sequence[int]) -> Numbers:
        return np.array(positions, dtype=np.int64) * len(self.pairs) // len(self)


@dataclass
class PairBatches(SeekableBatches[TokenBatch]):
    """Micro-batches are sized for pairs of up to `usual` tokens on average. A step with longer
    pairs takes more of them, alike on every rank.
    """

    examples: ShuffledRows | OrderedRows
    usual: float = field(default=np.inf, kw_only=True)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[TokenBatch]]:
        everything = range(len(self.examples))
        for start in everything[:: self.batch_size]:
            yield from self._parts(everything[start : start + self.batch_size], micro_batch)

    def _parts(self, positions: range, micro_batch: int) -> Iterator[MicroBatch[TokenBatch]]:
        lengths = self.examples.lengths(self.examples.rows_at(positions)).sum(0)
        totals, size = np.append(0, lengths.cumsum()), min(micro_batch, len(positions))
        while size > 1 and (totals[size:] - totals[:-size]).max() > micro_batch * self.usual:
            size = -(-size // 2)
        return super()._parts(positions, size)
