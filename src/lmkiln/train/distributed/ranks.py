"""The processes of a run, and their collectives. With one process, every method is a plain call."""

import atexit
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.errors import UserError, explaining_memory

T = TypeVar("T")

# A rank that dies closes its sockets, which the others notice at once. These bound a silent hang.
_SETUP_TIMEOUT = timedelta(days=30)  # Tokenizing, or writing a checkpoint, may take any time.
_STEP_TIMEOUT = timedelta(hours=1)
_EXIT_SECONDS = 0.25


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    # Collectives must come in one order within a group, so the saving thread has its own.
    _steps: Any = None
    _setup: Any = None
    _saves: Any = None

    @staticmethod
    @functools.cache
    def join() -> "Ranks":
        """Meets the other processes that `torchrun` or `--devices` started, if there are any."""
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return Ranks()
            dist.init_process_group(
                "gloo",
                init_method=os.environ.get("LMKILN_RENDEZVOUS", "env://"),
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
                timeout=_SETUP_TIMEOUT,
            )
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        # Gloo's threads take the GIL to free the last collective's tensors. One that asks for it
        # after Python has begun to shut down aborts the process, so the exit waits for them.
        atexit.register(time.sleep, _EXIT_SECONDS)
        timeouts = _STEP_TIMEOUT, _SETUP_TIMEOUT, _SETUP_TIMEOUT
        groups = [dist.new_group(backend="gloo", timeout=timeout) for timeout in timeouts]
        local_rank = int(os.environ.get("LOCAL_RANK", dist.get_rank()))
        return Ranks(dist.get_rank(), dist.get_world_size(), local_rank, *groups)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> range:
        """This rank's part of `count` things, as `torch.chunk` and FSDP2 cut them."""
        each = -(-count // self.size)
        return range(count)[self.rank * each : (self.rank + 1) * each]

    def sum(self, values: Mapping[str, float]) -> dict[str, float]:
        """Every rank passes the same keys."""
        names = sorted(values)
        totals = self._reduce([values[name] for name in names], "SUM")
        return dict(zip(names, totals, strict=True))

    def max(self, *values: float) -> Sequence[float]:
        return self._reduce(values, "MAX")

    def gather(self, work: Callable[[], T], saving: bool = False) -> list[T]:
        """Runs `work` on every rank and returns all results. If one fails, all raise."""
        if self.size == 1:
            return [work()]
        outcome: tuple[T | None, Exception | None]
        try:
            with explaining_memory():
                outcome = work(), None
        except (UserError, OSError) as error:
            outcome = None, error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, self._saves if saving else self._setup)
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T], saving: bool = False) -> T:
        """Runs `work` on the first rank alone, and gives all ranks its result or its error."""
        results: list[Any] = self.gather(lambda: work() if self.is_first else None, saving)
        result: T = results[0]
        return result

    def tensor_group(self, device: torch.device) -> Any:
        """The group that carries weights and gradients."""
        return _nccl_group() if device.type == "cuda" else self._steps

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with the first rank's."""
        if self.size > 1:
            whole = tensor.detach().contiguous()
            dist.broadcast(whole, 0, self.tensor_group(tensor.device))
            tensor.detach().copy_(whole)

    def add(self, tensor: Tensor) -> Tensor:
        """Overwrites `tensor` with the sum of all ranks', on its device."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.tensor_group(tensor.device))
        return tensor

    def gather_shards(self, part: Tensor, count: int, dim: int = 0) -> Tensor:
        """The whole of a tensor of which each rank holds its `shard(count)` along `dim`."""
        if self.size == 1:
            return part
        shape = list(part.shape)
        shape[dim] = -(-count // self.size)
        padded = part.new_zeros(shape)
        padded.narrow(dim, 0, part.size(dim)).copy_(part)
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(parts, padded, self.tensor_group(part.device))
        return torch.cat(parts, dim).narrow(dim, 0, count)

    def concatenate(self, *parts: Tensor) -> list[Tensor]:
        """All ranks' rows of each tensor. The number of rows may differ between ranks."""
        if self.size == 1:
            return list(parts)
        lengths = self.max(*(len(parts[0]) * (n == self.rank) for n in range(self.size)))
        wholes = []
        for part in parts:
            padded = part.new_zeros(int(max(lengths)), *part.shape[1:])
            padded[: len(part)] = part
            pieces = [torch.empty_like(padded) for _ in range(self.size)]
            dist.all_gather(pieces, padded, self.tensor_group(part.device))
            wholes.append(torch.cat([x[: int(n)] for x, n in zip(pieces, lengths, strict=True)]))
        return wholes

    def _reduce(self, values: Sequence[float], operation: str) -> Sequence[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), self._steps)
        return tensor.tolist()


@functools.cache
def _nccl_group() -> Any:
    return dist.new_group(backend="nccl", timeout=_STEP_TIMEOUT)
