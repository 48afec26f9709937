"""T5's attention: unscaled, and with a bias for the distance between a query and a key."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmkiln.ops.attention import KeyRanges, plain_attention, ranged_attention
from lmkiln.ops.machine import native
from lmkiln.ops.machine.hardware import matmul_dtype, moved
from lmkiln.ops.segments import gathered, length_classes, padded_groups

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


class PackedView:
    """The same for sequences that lie end to end in one row, so that no padding is computed.

    Without lmkiln's kernels, those of like length are padded into a batch for attention alone.
    """

    def __init__(
        self,
        x: Tensor,
        query_ends: NDArray[np.int64],
        key_ends: NDArray[np.int64],
        by_distance: Tensor | None = None,
        is_causal: bool = False,
    ) -> None:
        """`by_distance` is as in `View`, for the longest sequence."""
        queries, keys = (np.diff(ends, prepend=0) for ends in (query_ends, key_ends))
        self._groups: list[tuple[Tensor, Tensor, View]] = []
        if native.takes(x):
            starts = np.repeat(query_ends - queries, queries)
            stops = np.arange(len(starts)) - starts + 1 if is_causal else keys.repeat(queries)
            parts = np.append(0, query_ends), key_ends - keys, key_ends, 0 * stops, stops
            ranges = KeyRanges(*(torch.from_numpy(part).int() for part in parts))
            self._whole = View(by_distance, ranges)
            return
        classes = length_classes(np.maximum(queries, keys))
        query_groups, self._slots = padded_groups(query_ends, classes, x.device)
        key_groups, _ = padded_groups(key_ends, classes, x.device)
        for own, query_tokens, key_tokens in zip(classes, query_groups, key_groups, strict=True):
            longest, bias = key_tokens.size(1), by_distance
            if bias is not None:
                bias = bias.narrow(1, bias.size(1) // 2 + 1 - longest, 2 * longest - 1)
            seen = np.arange(1, longest + 1)[None] if is_causal else keys[own, None]
            shaped = x[:, :1].expand(*query_tokens.shape, -1)
            view = View.of(shaped, longest, moved(torch.from_numpy(seen), x.device), bias)
            self._groups.append((query_tokens, key_tokens, view))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """For [1, N, H, D]. It is never compiled, since its shapes change with each batch."""
        is_compiling = torch.compiler.is_compiling()
        attend = torch.compiler.disable(self._attend) if is_compiling else self._attend
        attended: Tensor = attend(q, k, v, dropout)
        return attended

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        if not self._groups:
            return self._whole.attend(q, k, v, dropout)
        attended = []
        for queries, keys, view in self._groups:
            rows = view.attend(gathered(q, queries), gathered(k, keys), gathered(v, keys), dropout)
            attended.append(rows.flatten(0, 1))
        return torch.cat(attended).index_select(0, self._slots)[None]
