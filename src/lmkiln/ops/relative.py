"""T5's attention: unscaled, and with a bias for the distance between a query and a key."""

from typing import NamedTuple

import torch
from torch import Tensor

from lmkiln.ops.attention import KeyRanges, plain_attention, ranged_attention
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype

_MASKED = -3e4  # The bias of a masked key. It is in the range of fp16.


class View(NamedTuple):
    """The attention mask and bias for [B, T] queries and [B, S] keys, shared by all layers."""

    bias: Tensor | None  # With `ranges`, by distance. Otherwise a whole mask.
    ranges: KeyRanges | None = None

    @classmethod
    def of(cls, x: Tensor, keys: int, stops: Tensor, by_distance: Tensor | None = None) -> "View":
        """The queries of [B, T, W] `x` see the keys before [B or 1, T or 1] `stops`.

        With an [H, 2·S − 1] bias `by_distance`, by S − 1 + query − key, they are the last T keys.
        """
        queries = x.size(1)
        positions = torch.arange(keys, device=x.device)
        if queries > 1 and (by_distance is None or queries == keys) and native.takes(x):
            return cls(by_distance, KeyRanges.of_batch(keys, torch.zeros(x.shape[:2]), stops))
        mask = torch.where(positions < stops[:, None, :, None], 0.0, _MASKED)
        if by_distance is not None:
            mask = mask + by_distance[:, keys - queries :].unfold(1, keys, 1).flip(2)
        return cls(mask.to(matmul_dtype(x)).contiguous())  # Or a GPU's fused kernels refuse it.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """For [B, T, H, D]."""
        if self.ranges is None:
            return plain_attention(q, k, v, self.bias, 1.0, dropout)
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return ranged_attention(*packed, self.ranges, 1.0, dropout, self.bias).view(q.shape)
