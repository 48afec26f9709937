"""A fixed sparse matrix that composes each token's embedding from shared feature vectors."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from lmkiln.ops.machine.hardware import moved


class Mixing:
    """Each row is a weighted sum of named parts. Its weights are scaled to a length of 1."""

    def __init__(self, rows: Iterable[Mapping[str, float]]) -> None:
        numbers: dict[str, int] = {}
        entries = [
            (row, numbers.setdefault(name, len(numbers)), weight)
            for row, parts in enumerate(rows)
            for name, weight in parts.items()
        ]
        owners, parts, weights = map(torch.tensor, zip(*entries, strict=True))
        weights = weights / owners.bincount(weights.square()).sqrt()[owners]
        self.parts = len(numbers)
        self._by_row, self._by_part = _bags(owners, parts, weights), _bags(parts, owners, weights)

    def mix(self, parts: Tensor) -> Tensor:
        """From [parts, W] to [rows, W]."""
        return _sums(parts, *self._by_row)

    def collect(self, rows: Tensor) -> Tensor:
        """The transpose: from the gradient of the rows to that of the parts."""
        return _sums(rows, *self._by_part)


def _bags(bags: Tensor, members: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    order, sizes = bags.argsort(stable=True), bags.bincount()
    return members[order], sizes.cumsum(0) - sizes, weights[order]


def _sums(vectors: Tensor, *bags: Tensor) -> Tensor:
    """Unlike a sparse matmul on a GPU, this adds in a fixed order."""
    members, starts, weights = (moved(x, vectors.device) for x in bags)
    return F.embedding_bag(members, vectors, starts, mode="sum", per_sample_weights=weights)
