"""The keys and values of the tokens that a decoder has already seen."""

from torch import Tensor


class KVCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._buffers: list[Tensor] = []

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Appends [B, T, H, D] keys and values, and returns all so far."""
        if not self._buffers:
            shape = len(k), k.size(2), self.capacity, k.size(3)  # A head's keys lie together.
            self._buffers = [x.new_empty(shape).transpose(1, 2) for x in (k, v)]
        keys, values = self._buffers
        start = self.length
        self.length += k.size(1)
        keys[:, start : self.length] = k
        values[:, start : self.length] = v
        return self.held()

    def held(self) -> tuple[Tensor, Tensor]:
        keys, values = self._buffers
        return keys[:, : self.length], values[:, : self.length]

    def select(self, rows: Tensor) -> None:
        """Keeps only those `rows` of the batch, in that order."""
        k, v = (x[rows] for x in self.held())
        self._buffers = []
        self.length = 0
        self.extend(k, v)
