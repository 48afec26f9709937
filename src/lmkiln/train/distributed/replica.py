"""One rank's copy or shard of a model. Parallelism is applied here, from outside the model."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lmkiln.train.backend import Backend
from lmkiln.train.optim.parameters import base_weights, stored_parameters
from lmkiln.train.optim.sparse import SparseEmbeddings

Sums = Mapping[str, Tensor]

# A collective in the forward pass would keep a rank from repeating one that ran out of memory.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or a plain tensor itself, detached."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


class Replica:
    """By default every rank has the whole model (DDP). With `shard`, it has a shard of each
    weight, gradient and optimizer state (FSDP2, after ZeRO: Rajbhandari et al., 2020).
    """

    def __init__(
        self, model: nn.Module, backend: Backend, shard: bool = False, recompute: bool = False
    ) -> None:
        self.model = model.to(backend.device)
        self.backend = backend
        self.ranks = backend.ranks
        self.sharded = shard and self.ranks.size > 1
        self.exchanging = False  # Whether other ranks may be part-way through a collective.
        for tensor in (*model.parameters(), *model.buffers()):
            self.ranks.broadcast(tensor)
        self.sparse = SparseEmbeddings(model, self.ranks)
        if recompute:
            _recompute_activations(model)
        self._call: nn.Module = _Call(model)
        if self.sharded:
            self._shard()
        elif self.ranks.size > 1:
            # Looking for unused parameters also fixes the buckets from the first step. Otherwise
            # they change after it, and with them the order of sums: a resumed run would differ.
            self._call = DistributedDataParallel(
                self._call,
                process_group=self.ranks.tensor_group(backend.device),
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                **_NO_BUFFER_SYNC,
            )
        self.weights = {name: p for name, p in stored_parameters(model).items() if p.requires_grad}
        self._statistics = [
            buffer
            for part in model.modules()
            if getattr(part, "track_running_stats", False)
            for buffer in part.buffers()
        ]

    def backward(
        self, forward: Callable[[nn.Module], Sums], scales: Mapping[str, float], last: bool
    ) -> Sums:
        """Adds the gradient of Σ sum · scale. The `last` micro-batch all-reduces gradients."""
        call = self._call
        skips_sync = isinstance(call, DistributedDataParallel) and not last
        self.exchanging = self.sharded
        with call.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
            with self.backend.autocast():
                sums: Sums = call(forward)
            self.exchanging = self.sharded or (last and self.ranks.size > 1)
            # DDP and FSDP2 divide by the number of ranks.
            terms = [sums[name] * (scales[name] * self.ranks.size) for name in sums]
            loss = torch.stack(terms).sum()
            # The factor is 1, or NaN if the loss is not finite, which then shows in every gradient.
            # As the argument of `backward`, it would have PyTorch import SymPy, for half a second.
            (loss * (1 + 0 * loss.detach())).backward()
        return sums

    @contextmanager
    def evaluating(self, reads_alone: bool = False) -> Iterator[None]:
        """`reads_alone` says that batches need no collective. A stream's ranks agree on each."""
        modes = [(part, part.training) for part in self.model.modules()]
        for buffer in self._statistics:
            self.ranks.broadcast(buffer)
        can_repeat_alone = reads_alone and not (self.sharded or self._statistics)
        self.exchanging = self.ranks.size > 1 and not can_repeat_alone
        self.model.eval()
        try:
            with torch.no_grad(), self.backend.autocast():
                yield
        finally:
            for part, training in modes:
                part.training = training
        if self.sharded:
            self.model.reshard()  # type: ignore[operator]

    def gradients(self) -> list[Tensor]:
        """This rank's, made dense."""
        for weight in self.weights.values():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        return [local(weight.grad) for weight in self.weights.values() if weight.grad is not None]

    def clear_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None
        self.sparse.clear()

    def undo_point(self) -> Callable[[], None]:
        """A function that undoes the micro-batches from now on, down to BatchNorm's statistics."""
        saved = [buffer.clone() for buffer in self._statistics]

        def undo() -> None:
            self.clear_gradients()
            for buffer, old in zip(self._statistics, saved, strict=True):
                buffer.copy_(old)

        return undo

    def _shard(self) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard  # Takes a second to import.

        device = self.backend.device
        mesh = DeviceMesh.from_group(self.ranks.tensor_group(device), device.type)
        whole: set[Any] = {record.weight for record in self.sparse.records.values()}
        whole |= base_weights(self.model)
        for part in (*_blocks(self.model), self.model):
            fully_shard(part, mesh=mesh, ignored_params=whole)


class _Call(nn.Module):
    """Puts all of a task's forward pass inside DDP's, so that the task sees the plain model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DDP prints a warning if it looks for unused parameters and there are none.
        self.unused = nn.Parameter(next(model.parameters()).new_zeros(1))

    def forward(self, forward: Callable[[nn.Module], Sums]) -> Sums:
        return forward(self.model)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers that have weights."""
    for child in model.children():
        if not isinstance(model, nn.ModuleList | nn.Sequential) or isinstance(child, nn.ModuleList):
            yield from _blocks(child)
        elif any(True for _ in child.parameters()):
            yield child


def _recompute_activations(model: nn.Module) -> None:
    """Activation checkpointing (Chen et al., 2016) of each block."""
    from torch.utils.checkpoint import checkpoint

    def run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        return checkpoint(forward, *arguments, use_reentrant=False, **keywords)

    for block in _blocks(model):
        block.forward = functools.partial(run, block.forward)
