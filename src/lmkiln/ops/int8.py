"""A matrix that is held in int8, with a scale for each group of values along a row."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

GROUP = 64  # As in the kernels. A matrix takes as many bytes as in llama.cpp's q8_0.
_LARGEST = 127


@dataclass(frozen=True, eq=False)
class Int8Matrix:
    """It has what inference asks of a weight: its size, its device, and its rows."""

    values: Tensor  # [out, in]
    scales: Tensor  # [out, groups]: a group's largest magnitude, over 127.

    dtype = torch.int8

    @classmethod
    def empty_like(cls, weight: Tensor) -> "Int8Matrix":
        groups = -(-weight.size(1) // GROUP)
        scales = weight.new_empty(len(weight), groups, dtype=torch.float32)
        return cls(torch.empty_like(weight, dtype=torch.int8), scales)

    def fill(self, weight: Tensor) -> None:
        groups = F.pad(weight.float(), (0, -weight.size(1) % GROUP)).unflatten(1, (-1, GROUP))
        self.scales.copy_(groups.abs().amax(2).clamp(min=1e-30) / _LARGEST)
        self.values.copy_(
            (groups / self.scales[..., None]).round_().flatten(1)[:, : weight.size(1)]
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | Tensor) -> "Int8Matrix":
        return Int8Matrix(self.values[rows], self.scales[rows])

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, dtype: torch.dtype) -> Tensor:
        scales = self.scales[..., None].expand(*self.scales.shape, GROUP).flatten(-2)
        return (self.values * scales[..., : self.shape[-1]]).to(dtype)


Matrix = Tensor | Int8Matrix
