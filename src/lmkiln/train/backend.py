"""The device, the precision and the ranks that a model computes with."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from lmkiln.config.plan import Hardware
from lmkiln.errors import UserError, explaining_memory
from lmkiln.ops.machine import compilation, hardware, host, memory, native
from lmkiln.train.distributed.ranks import Ranks

T = TypeVar("T")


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
        """Whether it uses lmkiln's CPU kernels, beside which `torch.compile` gains nothing."""
        return self.device.type == "cpu" and self.precision != "fp16" and not native.obstacle()

    def hardware(self, measured: bool = False) -> Hardware:
        """As a value, for planning. `measured` times a matmul."""
        device = self.device
        size = 768 if device.type == "cpu" else 4096  # Of the matrices that are timed.
        return Hardware(
            device=device.type,
            precision=self.precision,
            ranks=self.ranks.size,
            threads=torch.get_num_threads(),
            has_kernels=self.has_kernels,
            memory_bytes=memory.total_bytes(device),
            process_limit=host.process_limit() if device.type == "cpu" else None,
            nominal_flops=hardware.nominal_flops(device, self.precision),
            measured_flops=hardware.measure_flops(device, self.precision, size) if measured else 0,
            compiler_obstacle=compilation.obstacle(device),
        )

    def autocast(self) -> AbstractContextManager[object]:
        return hardware.autocast(self.device, self.precision)

    def computed(self, results: Iterator[T]) -> Iterator[T]:
        """Computes each result under autocast, which is off while the caller's code runs."""
        while True:
            with explaining_memory(), self.autocast():
                found = list(itertools.islice(results, 1))
            if not found:
                return
            yield found[0]

    def __str__(self) -> str:
        count = f"{self.ranks.size} ranks of " if self.ranks.size > 1 else ""
        return f"{count}{hardware.describe(self.device)}, {self.precision}"
