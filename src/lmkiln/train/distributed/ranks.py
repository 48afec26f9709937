"""The processes of a run, and their collectives. With one process, every method is a plain call."""

import atexit
import functools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lmkiln.config.training import TIMEOUT
from lmkiln.errors import UserError, explaining_memory
from lmkiln.ops.shards import chunk
from lmkiln.train.distributed.network import choose_interface
from lmkiln.train.distributed.watchdog import Watchdog, pulse

T = TypeVar("T")

# Tokenizing or saving may take any time, and it is the watchdog that ends a hang.
_HOST_TIMEOUT = timedelta(days=30)
_EXIT_SECONDS = 0.25


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 0  # How many are on this machine. 0 is all.
    timeout: float = TIMEOUT  # For how many seconds one may hang.
    # Collectives must come in one order within a group, so the saving thread has its own.
    _host: Any = None
    _saves: Any = None
    _tensors: Any = None  # Only where these are some of the ranks.

    @staticmethod
    def join(timeout: float = TIMEOUT) -> "Ranks":
        """Meets the other processes that `torchrun` or `--devices` started, if there are any."""
        if not (dist.is_available() and dist.is_initialized()):
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return Ranks()
            choose_interface()
            dist.init_process_group(
                "gloo",
                init_method=os.environ.get("LMKILN_RENDEZVOUS", "env://"),
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
                timeout=_HOST_TIMEOUT,
            )
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        rank, size = dist.get_rank(), dist.get_world_size()
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        return Ranks(rank, size, local_rank, local_size, timeout, *_host_groups())

    def watched(self) -> AbstractContextManager[None]:
        """Within it, a rank that dies or hangs for `timeout` ends the job."""
        if self.size == 1:
            return nullcontext()
        store = self._host.get_group_store().clone()  # A connection serves one thread at a time.
        watchdog = Watchdog(store, self.rank, self.size, self.timeout)
        self.max(0)
        return watchdog.watching()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> range:
        """This rank's part of `count` things, as `torch.chunk` and FSDP2 cut them."""
        return chunk(count, self.rank, self.size)

    def sum(self, values: Mapping[str, float]) -> dict[str, float]:
        """Every rank passes the same keys."""
        names = sorted(values)
        columns = self.exchange([values[name] for name in names])
        return dict(zip(names, map(sum, columns), strict=True))

    def max(self, *values: float) -> Sequence[float]:
        return list(map(max, self.exchange(values)))

    def exchange(self, values: Sequence[float]) -> list[list[float]]:
        """For each value, those of all ranks. It is one collective, on the host."""
        if self.size == 1:
            return [[value] for value in values]
        pulse.meet()
        table = torch.zeros(len(values), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(table, group=self._host)
        return table.tolist()

    def gather(self, work: Callable[[], T], saving: bool = False, blames: bool = True) -> list[T]:
        """Runs `work` on every rank and returns all results. If one fails, all raise; if it
        `blames` and not all failed, with that rank's number.
        """
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        with pulse.taking_long():
            outcome: tuple[T | None, Exception | None]
            try:
                with explaining_memory(), pulse.saving() if saving else nullcontext():
                    outcome = work(), None
            except (UserError, OSError) as error:
                outcome = None, error
            dist.all_gather_object(outcomes, outcome, self._saves if saving else self._host)
        failures = {rank: failure for rank, (_, failure) in enumerate(outcomes) if failure}
        if failures:
            rank, failure = min(failures.items())
            raise _of_rank(failure, rank) if blames and len(failures) < self.size else failure
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T], saving: bool = False) -> T:
        """Runs `work` on the first rank alone, and gives all ranks its result or its error."""
        own = work if self.is_first else lambda: None
        results: list[Any] = self.gather(own, saving, blames=False)
        result: T = results[0]
        return result

    def tensor_group(self, device: torch.device) -> Any:
        """The group that carries weights and gradients."""
        return self._tensors or _tensor_groups(device.type, self.size, self.timeout)[0]

    def shard_group(self, device: torch.device, shards: int) -> "Ranks":
        """The `shards` successive ranks, this one among them, that hold one copy of a model.

        It serves for collectives of tensors alone.
        """
        if shards == 1:
            return Ranks()
        within, _ = _tensor_groups(device.type, shards, self.timeout)
        return Ranks(self.rank % shards, shards, _tensors=within)

    def mesh(self, device: torch.device, shards: int) -> Any:
        """[copies, shards], or [shards] if there is one copy."""
        from torch.distributed.device_mesh import DeviceMesh

        within, across = _tensor_groups(device.type, shards, self.timeout)
        if shards == self.size:
            return DeviceMesh.from_group(within, device.type)
        places, names = torch.arange(self.size).view(-1, shards), ("replicate", "shard")
        return DeviceMesh.from_group([across, within], device.type, places, mesh_dim_names=names)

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

    def gather_shards(self, part: Tensor, count: int) -> Tensor:
        """The whole of a tensor of which each rank holds the rows `shard(count)`."""
        if self.size == 1:
            return part
        return self._gather_padded(part, -(-count // self.size)).flatten(0, 1)[:count]

    def _gather_padded(self, part: Tensor, rows: int) -> Tensor:
        """[ranks, rows, ...]"""
        padded = part.new_zeros(rows, *part.shape[1:])
        padded[: len(part)] = part
        whole = padded.new_empty(self.size, *padded.shape)
        dist.all_gather(list(whole.unbind()), padded, self.tensor_group(part.device))
        return whole

    def all_to_all(self, sent: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Sends a tensor to each rank, and receives one of each of `shapes` in turn."""
        sizes = list(map(math.prod, shapes))
        flat = torch.cat([x.flatten() for x in sent])
        received = flat.new_empty(sum(sizes))
        group = self.tensor_group(flat.device)
        dist.all_to_all_single(received, flat, sizes, [x.numel() for x in sent], group)
        return [x.view(*shape) for x, shape in zip(received.split(sizes), shapes, strict=True)]

    def concatenate(self, *parts: Tensor) -> list[Tensor]:
        """All ranks' rows of each tensor. The number of rows may differ between ranks."""
        if self.size == 1:
            return list(parts)
        lengths = list(map(int, self.exchange([len(parts[0])])[0]))
        gathered = (self._gather_padded(part, max(lengths)) for part in parts)
        return [torch.cat([x[:n] for x, n in zip(xs, lengths, strict=True)]) for xs in gathered]


def _of_rank(failure: Exception, rank: int) -> UserError:
    cause = str(failure)
    if isinstance(failure, OSError):
        place = f"{failure.filename}: " if failure.filename else ""
        cause = f"{place}{failure.strerror}. Mend that, and run it again to resume."
    return UserError(f"Rank {rank}: {cause}")


@functools.cache
def _host_groups() -> list[Any]:
    # Gloo's threads take the GIL to free the last collective's tensors. One that asks for it
    # after Python has begun to shut down aborts the process, so the exit waits for them.
    atexit.register(time.sleep, _EXIT_SECONDS)
    return [dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT) for _ in range(2)]


@functools.cache
def _tensor_groups(device_type: str, size: int, timeout: float) -> tuple[Any, Any]:
    """That of `size` successive ranks, and that of the ranks at the same place in the others."""
    options: dict[str, Any] = {"backend": "gloo", "timeout": _HOST_TIMEOUT}
    if device_type == "cuda":  # A hung GPU looks the same from every host, so NCCL must time out.
        options = {"backend": "nccl", "timeout": timedelta(seconds=1.1 * timeout)}
    places = torch.arange(dist.get_world_size()).view(-1, size)
    within, _ = dist.new_subgroups_by_enumeration(places.tolist(), **options)
    if len(places) == 1:
        return within, None
    return within, dist.new_subgroups_by_enumeration(places.T.tolist(), **options)[0]
