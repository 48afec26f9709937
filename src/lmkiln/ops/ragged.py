"""Attention over sequences that lie end to end, so that no padding is computed outside it."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.attention import KeyRanges, plain_attention, ranged_attention
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import moved


class Ragged:
    def __init__(self, positions: Tensor, ends: Tensor, visible: Tensor | None = None) -> None:
        """For [N] position ids and [B] `ends` on the host. Each token sees the first [N] `visible`
        of its sequence, and by default all.
        """
        self._ends = F.pad(ends, (1, 0))
        lengths = self._ends.diff()
        device = positions.device
        sequences = torch.arange(len(lengths)).repeat_interleave(lengths)
        self._slots = moved(sequences, device), positions  # In a padded batch.
        self._shape = len(lengths), int(lengths.max())
        self._visible = moved(lengths[sequences], device) if visible is None else visible
        self.firsts = moved(self._ends[:-1], device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """For [N, H, D] keys and values. The queries are of all positions, or of the `firsts`."""
        scale = q.size(-1) ** -0.5
        are_all = len(q) == len(k)
        if native.takes(q):
            return ranged_attention(q, k, v, self._ranges[are_all], scale, dropout)
        q, mask = (self._padded(q), self._mask) if are_all else (q[:, None], self._mask[:, :, :1])
        attended = plain_attention(q, self._padded(k), self._padded(v), mask, scale, dropout)
        return attended[self._slots] if are_all else attended[:, 0]

    @cached_property
    def _ranges(self) -> list[KeyRanges]:
        """For the queries of the first positions, and for all queries."""
        ends = self._ends.int()
        queries = (torch.arange(len(ends)), self._visible[self.firsts]), (ends, self._visible)
        keys = ends[:-1], ends[1:]
        return [KeyRanges(x.int(), *keys, torch.zeros(len(y)).int(), y.int()) for x, y in queries]

    @cached_property
    def _mask(self) -> Tensor:
        visible = self._padded(self._visible).clamp(min=1)  # Padding must see something too.
        return torch.arange(self._shape[1], device=visible.device) < visible[:, None, :, None]

    def _padded(self, x: Tensor) -> Tensor:
        return x.new_zeros(*self._shape, *x.shape[1:]).index_put(self._slots, x)
