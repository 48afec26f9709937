"""T5's attention: unscaled, and with a bias for the distance between a query and a key."""

from typing import NamedTuple

import torch
from torch import Tensor

from lmkiln.ops.attention import KeyRanges, plain_attention, ranged_attention
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype

_HIDDEN = -3e4  # A bias that no query sees past. It is in the range of fp16.


class View(NamedTuple):
    """What [B, T] queries see of [B, S] keys. It is worked out once for all layers."""

    bias: Tensor | None  # With a `sight`, by distance. Otherwise a whole mask.
    ranges: KeyRanges | None = None

    @classmethod
    def of(cls, x: Tensor, keys: int, stops: Tensor, by_distance: Tensor | None = None) -> "View":
        """The queries of [B, T, W] `x` see the keys before [B or 1, T or 1] `stops`.

        With an [H, 2·S − 1] bias `by_distance`, by S − 1 + query − key, they are the last T keys.
        """
        queries, places = x.size(1), torch.arange(keys, device=x.device)
        if queries > 1 and (by_distance is None or queries == keys) and native.takes(x):
            return cls(by_distance, KeyRanges.of_batch(keys, torch.zeros(x.shape[:2]), stops))
        mask = torch.where(places < stops[:, None, :, None], 0.0, _HIDDEN)
        if by_distance is not None:
            mask = mask + by_distance[:, keys - queries :].unfold(1, keys, 1).flip(2)
        return cls(mask.to(matmul_dtype(x)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """For [B, T, H, D]."""
        if self.ranges is None:
            return plain_attention(q, k, v, self.bias, 1.0, dropout)
        laid = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return ranged_attention(*laid, self.ranges, 1.0, dropout, self.bias).view(q.shape)
