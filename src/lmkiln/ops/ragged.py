"""Rows of unequal length, laid end to end so that next to no padding is computed."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from lmkiln.ops.attention import masked_attention

_HIDDEN = -3e4  # A bias that no query sees past. It is in the range of fp16.


class Ragged:
    """Rows of like length form a group, and are padded only to its length. The N places of all
    groups follow each other. Attention goes group by group, and all else over [N, ...] at once.
    """

    def __init__(self, levels: Tensor, lengths: Sequence[int], dtype: torch.dtype) -> None:
        """A query sees those keys of its row whose [B, L] `levels` are at most its own."""
        device, widest = levels.device, levels.size(1)
        unit = 16 if device.type == "cpu" else 64  # A GPU gains more from fewer kernels.
        padded = [min(widest, -(-length // unit) * unit) for length in lengths]
        order = sorted(range(len(lengths)), key=padded.__getitem__)
        groups = itertools.groupby(order, padded.__getitem__)
        self._shapes = [(len(list(rows)), length) for length, rows in groups]
        self._order = torch.tensor(order).to(device)
        sizes = torch.tensor(sorted(padded))
        starts = sizes.cumsum(0) - sizes
        self.firsts = starts.to(device)  # [B]: where each row begins, in the groups' order.
        self.rows = torch.tensor(order).repeat_interleave(sizes).to(device)  # [N]
        self.places = (torch.arange(len(self.rows)) - starts.repeat_interleave(sizes)).to(device)
        is_padding = self.places >= torch.tensor(lengths).to(device)[self.rows]
        self._biases = [
            torch.where(x[:, None, None, :] > x[:, None, :, None], _HIDDEN, 0.0).to(dtype)
            for x in self._grouped(self.take(levels).masked_fill(is_padding, widest + 1))
        ]

    def take(self, values: Tensor) -> Tensor:
        """[B, L] as [N]."""
        return values[self.rows, self.places]

    def in_row_order(self, values: Tensor) -> Tensor:
        """For [B, ...] values in the order of `firsts`."""
        return values[self._order.argsort()]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """For [N, H, D] keys and values. The queries are of all places, or of the `firsts`."""
        shapes = self._shapes if len(q) == len(k) else [(rows, 1) for rows, _ in self._shapes]
        groups = self._grouped(q, shapes), self._grouped(k), self._grouped(v)
        attended = []
        for *parts, bias in zip(*groups, self._biases, strict=True):
            q, k, v = (x.transpose(1, 2) for x in parts)  # [rows, H, length, D]
            mixed = masked_attention(q, k, v, bias[:, :, : q.size(2)], dropout)
            attended.append(mixed.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(attended)

    def _grouped(self, x: Tensor, shapes: Sequence[tuple[int, int]] = ()) -> list[Tensor]:
        shapes = shapes or self._shapes
        parts = x.split([rows * length for rows, length in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]
