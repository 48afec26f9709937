"""The keys and values of the tokens that an encoder-decoder has already seen."""

import torch
from torch import Tensor

_LEAST_ROOM = 256  # Tokens.


class KVCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._buffers: list[Tensor] = []

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Appends [B, T, H, D] keys and values, and returns all so far."""
        start = self.length
        if not self._buffers or start + k.size(1) > self._buffers[0].size(1):
            self._grow(k, v, start + k.size(1))
        keys, values = self._buffers
        self.length += k.size(1)
        keys[:, start : self.length] = k
        values[:, start : self.length] = v
        return self.held()

    def held(self) -> tuple[Tensor, Tensor]:
        keys, values = self._buffers
        return keys[:, : self.length], values[:, : self.length]

    def select(self, rows: Tensor) -> None:
        """Keeps only those `rows` of the batch, in that order. Rows that stay are not copied."""
        if len(rows) > len(self._buffers[0]):
            k, v = (x[rows] for x in self.held())
            self._buffers, self.length = [], 0
            self.extend(k, v)
            return
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero().flatten()
        for x in self.held():
            x[moved] = x[rows[moved]]
        self._buffers = [x[: len(rows)] for x in self._buffers]

    def _grow(self, k: Tensor, v: Tensor, length: int) -> None:
        """Memory follows the text, and not a limit that it may never reach."""
        room = min(self.capacity, max(_LEAST_ROOM, 2 * length))
        shape = len(k), k.size(2), room, k.size(3)  # A head's keys lie together.
        grown = [x.new_empty(shape).transpose(1, 2) for x in (k, v)]
        for new, old in zip(grown, self._buffers, strict=False):
            new[:, : self.length] = old[:, : self.length]
        self._buffers = grown
