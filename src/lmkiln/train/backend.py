"""Where a model computes, in which precision, and beside which other ranks."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from lmkiln.errors import UserError
from lmkiln.ops import hardware, native
from lmkiln.train.ranks import Ranks


@dataclass(frozen=True)
class Backend:
    device: torch.device
    precision: str  # Of the matmuls. Weights, gradients and optimizer state keep their own.
    ranks: Ranks = field(default_factory=Ranks)

    @classmethod
    def choose(
        cls, device: str = "auto", precision: str = "auto", ranks: Ranks | None = None
    ) -> "Backend":
        ranks = ranks or Ranks()
        found = hardware.choose_device(device)
        if ranks.size > 1 and found.type == "mps":  # It has no collectives.
            found = torch.device("cpu")
        elif ranks.size > 1 and found.type == "cuda":
            if ranks.local_rank >= (gpus := torch.cuda.device_count()):
                raise UserError(f"This machine has {gpus} GPU(s). Start one process for each.")
            found = torch.device("cuda", ranks.local_rank)
            torch.cuda.set_device(found)
        return cls(
            found, hardware.best_precision(found) if precision == "auto" else precision, ranks
        )

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]

    @property
    def has_kernels(self) -> bool:
        """Whether it computes with lmkiln's own, which leave nothing for the compiler to gain."""
        return self.device.type == "cpu" and self.precision != "fp16" and not native.obstacle()

    @property
    def nominal_devices(self) -> float:
        """How many of the devices that `hardware.nominal_flops` is for."""
        return self.ranks.size * (torch.get_num_threads() / 2 if self.device.type == "cpu" else 1)

    def autocast(self) -> AbstractContextManager[object]:
        return hardware.autocast(self.device, self.precision)

    def __str__(self) -> str:
        count = f"{self.ranks.size} ranks of " if self.ranks.size > 1 else ""
        return f"{count}{hardware.describe(self.device)}, {self.precision}"
