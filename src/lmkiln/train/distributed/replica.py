"""One rank's copy or shard of a model. Parallelism is applied here, from outside the model."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lmkiln.ops import accumulation
from lmkiln.ops.shards import is_sharded, local, shard_count
from lmkiln.train.backend import Backend
from lmkiln.train.distributed.sharding import recompute_activations, shard
from lmkiln.train.distributed.watchdog import pulse
from lmkiln.train.optim.parameters import stored_parameters
from lmkiln.train.optim.sparse import SparseEmbeddings
from lmkiln.train.replayed import ReplayedPasses

Sums = Mapping[str, Tensor]

# A collective in the forward pass would keep a rank from repeating one that ran out of memory.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}


class Replica:
    """By default every rank has the whole model (DDP). With several `shards`, it has one of each
    weight, gradient and optimizer state (FSDP2). The model may have been sharded already.

    `recomputed` is the fraction of the blocks whose activations are not kept. One that `replays`
    does so where its passes are plain calls of the CPU's kernels.
    """

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        shards: int = 1,
        recomputed: float = 0.0,
        trains: bool = True,
        replays: bool = False,
    ) -> None:
        self.model = model
        self.backend = backend
        self.ranks = backend.ranks
        self.exchanging = False  # Whether other ranks may be part-way through a collective.
        if not any(map(is_sharded, model.parameters())):
            model.to(backend.device)
            for tensor in (*model.parameters(), *model.buffers()):
                self.ranks.broadcast(tensor)
            if shards > 1:
                shard(model, backend, shards)
        # A rank that scores a sharded model by itself leaves the sharding to the run's replica.
        shards = min(self.ranks.size, max(map(shard_count, model.parameters()), default=1))
        self.sharded = shards > 1
        self.shards = self.ranks.shard_group(backend.device, shards)
        self.sparse = SparseEmbeddings(model, self.ranks)
        if recomputed:
            recompute_activations(model, recomputed)
        is_plain = self.ranks.size == 1 and not (recomputed or self.sparse.records)
        self.replayed: ReplayedPasses[Sequence[Any]] | None = None
        if replays and is_plain and backend.has_kernels:
            self.replayed = ReplayedPasses()
        self._call: nn.Module = _Call(model)
        if trains and self.ranks.size > 1 and not self.sharded:
            self._call = _replicated(model, backend)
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
        pulse.advance()
        with call.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
            with self.backend.autocast():
                sums: Sums = call(forward)
            self.exchanging = self.sharded or (last and self.ranks.size > 1)
            pulse.advance()
            # DDP and FSDP2 divide by the number of ranks.
            terms = [sums[name] * (scales[name] * self.ranks.size) for name in sums]
            loss = torch.stack(terms).sum()
            # The factor is 1, or NaN if the loss is not finite, which then shows in every gradient.
            # As the argument of `backward`, it would have PyTorch import SymPy, for half a second.
            is_alone = self.ranks.size == 1 and self.backend.device.type == "cpu"
            with accumulation.in_place() if is_alone else nullcontext():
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
        gradients = []
        for weight in self.weights.values():
            if (gradient := weight.grad) is None:
                continue
            if gradient.is_sparse:
                weight.grad = gradient = gradient.to_dense()
            gradients.append(local(gradient) if self.sharded else gradient)
        return gradients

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


class _Call(nn.Module):
    """Puts all of a task's forward pass inside DDP's, so that the task sees the plain model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, forward: Callable[[nn.Module], Any]) -> Any:
        return forward(self.model)


def _replicated(model: nn.Module, backend: Backend) -> nn.Module:
    """DDP, with buckets that are the same from the first step. They decide the order of sums, so
    a resumed run would otherwise differ.
    """
    call = _Call(model)
    idle = getattr(model, "idle_parameters", None)
    if idle is None:  # A user's module may leave any unused. DDP warns if it then finds none.
        call.unused = nn.Parameter(next(model.parameters()).new_zeros(1))
    left_out = [weight.requires_grad_(False) for weight in idle or () if weight.requires_grad]
    used = [weight for weight in call.parameters() if weight.requires_grad]
    replicated = DistributedDataParallel(
        call,
        process_group=backend.ranks.tensor_group(backend.device),
        init_sync=False,
        find_unused_parameters=idle is None,  # It fixes the buckets, but waits for the device.
        gradient_as_bucket_view=True,
        **_NO_BUFFER_SYNC,
    )
    for weight in left_out:
        weight.requires_grad_()
    if idle is not None:  # DDP takes the order of the first backward pass for good.
        replicated(lambda _: sum(0 * weight.sum() for weight in used)).backward()
        model.zero_grad()
    return replicated
