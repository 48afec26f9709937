"""The device, the precision and the ranks that a model computes with."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from lmkiln.config.gpus import GPUS_A_HOST, Gpu
from lmkiln.config.plan import Hardware
from lmkiln.errors import UserError, explaining_memory
from lmkiln.ops import matmul_speed
from lmkiln.ops.machine import compilation, hardware, host, memory, native
from lmkiln.train.distributed.ranks import Ranks

T = TypeVar("T")

_OF_PEAK = 0.65  # What a large matmul is taken to reach, of a data sheet's FLOP/s.


@dataclass(frozen=True)
class Backend:
    device: torch.device
    precision: str  # Of the matmuls. Weights, gradients and optimizer state keep their own.
    ranks: Ranks = field(default_factory=Ranks)
    described: Gpu | None = None  # Where it is of a machine that is not here, and only planned for.

    @classmethod
    def describing(cls, gpu: Gpu, count: int, precision: str) -> "Backend":
        best = "bf16" if gpu.has_bf16 else "fp16"
        if precision == "bf16" != best:
            raise UserError(f"--precision bf16: the {gpu.label} has none. Leave it out, for fp16.")
        ranks = Ranks(size=count, local_size=min(count, GPUS_A_HOST))
        return cls(torch.device("cuda"), best if precision == "auto" else precision, ranks, gpu)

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
        device, precision = self.device, self.precision
        known = Hardware(
            device=device.type,
            precision=precision,
            ranks=self.ranks.size,
            ranks_a_host=self.ranks.local_size,
            nominal_flops=hardware.nominal_flops(device, precision),
        )
        if gpu := self.described or hardware.known_gpu(device):
            known = replace(
                known,
                memory_bytes=int(gpu.memory_bytes),
                nominal_flops=_OF_PEAK * gpu.flops(precision),
                measured_flops=_OF_PEAK * gpu.flops(precision),
                link_bytes=gpu.link_bytes,
                network_bytes=gpu.network_bytes,
            )
        if self.described:
            return known
        return replace(
            known,
            threads=torch.get_num_threads(),
            has_kernels=self.has_kernels,
            memory_bytes=memory.total_bytes(device),
            host_memory_bytes=host.total_bytes() if device.type == "cuda" else None,
            process_limit=host.process_limit() if device.type == "cpu" else None,
            measured_flops=matmul_speed.usual_flops(device, precision) if measured else 0,
            compiler_obstacle=compilation.obstacle(device),
        )

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with hardware.within_cpu_quota(), hardware.autocast(self.device, self.precision):
            yield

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
        name = self.described.label if self.described else hardware.describe(self.device)
        return f"{count}{name}, {self.precision}"
