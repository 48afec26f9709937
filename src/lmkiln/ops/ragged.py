"""Rows of unequal length, laid end to end so that no padding is computed outside attention."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops import native
from lmkiln.ops.attention import Sight, plain_attention, ranged_attention


class Ragged:
    """The N real places of [B, L] rows, in order."""

    def __init__(self, levels: Tensor, lengths: Sequence[int]) -> None:
        """A query sees its row's keys up to its own level. The [B, L] `levels` never fall."""
        sizes, device = torch.tensor(lengths), levels.device
        self._ends = F.pad(sizes.cumsum(0), (1, 0))
        rows = torch.arange(len(sizes)).repeat_interleave(sizes)
        places = torch.arange(len(rows)) - self._ends[rows]
        self.rows, self.places = rows.to(device), places.to(device)
        self.firsts = self._ends[:-1].to(device)
        level_ends = torch.searchsorted(levels, levels, right=True)
        self._stops = level_ends.minimum(sizes.to(device)[:, None])

    def take(self, values: Tensor) -> Tensor:
        """[B, L] as [N]."""
        return values[self.rows, self.places]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """For [N, H, D] keys and values. The queries are of all places, or of the `firsts`."""
        scale, are_all = q.size(-1) ** -0.5, len(q) == len(k)
        if native.takes(q):
            return ranged_attention(q, k, v, self._sights[are_all], scale, dropout)
        q, mask = (self._padded(q), self._mask) if are_all else (q[:, None], self._mask[:, :, :1])
        attended = plain_attention(q, self._padded(k), self._padded(v), mask, scale, dropout)
        return self.take(attended) if are_all else attended[:, 0]

    @cached_property
    def _sights(self) -> list[Sight]:
        """Of the first places, and of all."""
        ends = self._ends.int()
        queries = (torch.arange(len(ends)), self._stops[:, 0]), (ends, self.take(self._stops))
        return [Sight(x.int(), ends, torch.zeros(len(y)).int(), y.int()) for x, y in queries]

    @cached_property
    def _mask(self) -> Tensor:
        stops = self._stops
        return torch.arange(stops.size(1), device=stops.device) < stops[:, None, :, None]

    def _padded(self, x: Tensor) -> Tensor:
        return x.new_zeros(*self._stops.shape, *x.shape[1:]).index_put((self.rows, self.places), x)
