"""Where a model computes, and in which precision."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from lmkiln.ops import hardware


@dataclass(frozen=True)
class Backend:
    device: torch.device
    precision: str  # Of the matmuls. Weights, gradients and optimizer state are always fp32.

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Backend":
        found = hardware.choose_device(device)
        if precision == "auto":
            precision = "bf16" if hardware.has_bf16(found) else "fp32"
        return cls(found, precision)

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[object]:
        return hardware.autocast(self.device, self.precision)

    def __str__(self) -> str:
        return f"{hardware.describe(self.device)}, {self.precision}"
