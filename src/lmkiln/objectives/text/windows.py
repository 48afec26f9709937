"""Windows over documents, in the order that training takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.data.store.store import Tokens, TokenStore
from lmkiln.ops.loss import IGNORED
from lmkiln.ops.order import epoch_cuts, mixed, noise, shuffled
from lmkiln.train.batches import Examples

Indices = NDArray[np.int64]

_AHEAD = 1024


class Windows(NamedTuple):
    ids: Tensor  # [B, T]
    targets: Tensor  # [B, T]: the ids one further on.
    begins: Tensor | None = None  # [B, T]: where a row has several windows, true at their starts.


@dataclass(frozen=True)
class ShuffledWindows:
    """For training. Packed tokens form a ring, in which the first input follows the last target.

    Each epoch cuts the ring at a new offset, so every token is a target in every epoch, in a new
    window, and no window is padded. The last window wraps round and repeats a few tokens.
    """

    tokens: Tokens
    context: int
    seed: int
    _ahead: dict[int, Indices] = field(default_factory=dict, init=False, compare=False)

    def __len__(self) -> int:
        return self._count

    def batch(self, positions: Sequence[int]) -> Windows:
        if self.tokens.ends is not None:
            return self._padded(shuffled(positions, len(self), self.seed)[1], self.tokens.ends)
        indices = (self._starts(positions)[:, None] + np.arange(self.context)) % len(self.tokens)
        return Windows(self._ids_at(indices), self._ids_at(indices + 1))

    def _starts(self, positions: Sequence[int]) -> Indices:
        """A small step's are computed with those of the steps after it, which costs no more."""
        if not (isinstance(positions, range) and positions.step == 1 and len(positions) < _AHEAD):
            return self._computed_starts(positions)
        first = positions.start - positions.start % _AHEAD
        if first not in self._ahead:
            self._ahead.clear()
            self._ahead[first] = self._computed_starts(range(first, first + 2 * _AHEAD))
        return self._ahead[first][positions.start - first : positions.stop - first]

    def _computed_starts(self, positions: Sequence[int]) -> Indices:
        epochs, windows = shuffled(positions, len(self), self.seed)
        return epoch_cuts(epochs, len(self.tokens), self.seed) + windows * self.context

    def _padded(self, windows: Indices, ends: Indices) -> Windows:
        """Documents that are not packed each begin a new window."""
        documents = self._first_windows.searchsorted(windows, side="right") - 1
        starts = np.where(documents > 0, ends[documents - 1], 0)
        starts += (windows - self._first_windows[documents]) * self.context
        indices = starts[:, None] + np.arange(self.context)
        past_end = torch.from_numpy(indices + 1 >= ends[documents, None])
        targets = self._ids_at(indices + 1).masked_fill(past_end, IGNORED)
        return Windows(self._ids_at(indices), targets)

    def _ids_at(self, indices: Indices) -> Tensor:
        return torch.from_numpy(self.tokens.ids.take(indices, mode="clip").astype(np.int64))

    @cached_property
    def _count(self) -> int:
        return self.tokens.rows(self.context)

    @cached_property
    def _first_windows(self) -> Indices:
        return np.concatenate([[0], self.tokens.rows_by_document(self.context).cumsum()])


@dataclass(frozen=True)
class MixedWindows:
    """Each source has its weight's fraction of the windows, and goes through epochs of its own."""

    sources: Sequence[ShuffledWindows]
    weights: Sequence[float]
    count: int  # In an epoch.

    def __len__(self) -> int:
        return self.count

    def batch(self, positions: Sequence[int]) -> Windows:
        sources, indices = mixed(positions, self.weights)
        parts = [self.sources[n].batch(indices[sources == n].tolist()) for n in np.unique(sources)]
        order = torch.from_numpy(sources.argsort(kind="stable").argsort())
        ids, targets = torch.cat([x.ids for x in parts]), torch.cat([x.targets for x in parts])
        return Windows(ids[order], targets[order])


def seeded_windows(
    windows: Examples[Windows], positions: Sequence[int], seed: int | None
) -> list[tuple[Indices, int]]:
    """The ids of each, with a seed for its noise. Without a `seed`, that follows from its ids."""
    rows = [ids[ids != IGNORED] for ids in windows.batch(positions).targets.numpy()]
    if seed is None:
        return [(ids, xxhash.xxh3_64_intdigest(ids.astype("<i8").tobytes())) for ids in rows]
    return list(zip(rows, noise(np.array(positions), seed).tolist(), strict=True))


def training_windows(store: TokenStore, context: int, seed: int) -> ShuffledWindows | MixedWindows:
    tokens = store.splits["train"]
    context = tokens.row_length(context)
    if not store.weights:
        return ShuffledWindows(tokens, context, seed)
    sources = [ShuffledWindows(source, context, seed) for source in tokens.by_source()]
    count = (
        store.in_an_epoch(lambda x: x.rows(context)) if store.is_grown else sum(map(len, sources))
    )
    return MixedWindows(sources, store.weights, count)
