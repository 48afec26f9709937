"""Losses over all the vectors of a step, whatever its micro-batches and ranks."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.ops.machine.hardware import moved
from lmkiln.train.batches import MicroBatch
from lmkiln.train.distributed.replica import Replica, Sums
from lmkiln.train.seeding import reseed
from lmkiln.train.task import Counts, Outputs, Task


class HasContents(Protocol):
    @property
    def contents(self) -> Tensor:
        """[B, ...]: what the loss must know of each example, besides its vectors."""


Batch = TypeVar("Batch", bound=HasContents)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    """[A, B], of [A, W] and [B, W]."""
    with torch.autocast(first.device.type, enabled=False):  # bf16 is too coarse for them.
        return F.normalize(first) @ F.normalize(second).T


def info_nce(logits: Tensor, partners: Tensor, barred: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss of picking each row's partner among the columns that are not `barred` (van
    den Oord et al., 2018); and the partners' ranks, from 1.
    """
    logits = logits.masked_fill(barred, -torch.inf)
    ranks = (logits >= logits.gather(1, partners[:, None])).sum(1)
    return F.cross_entropy(logits, partners, reduction="sum"), ranks


class ContrastiveTask(Task[Batch]):
    """Its loss over the vectors is named "rows"."""

    @abstractmethod
    def vectors(self, model: nn.Module, batch: Batch, device: torch.device) -> tuple[Tensor, Sums]:
        """[B, ...], and any losses that need no other example."""

    @abstractmethod
    def contrast(self, vectors: Tensor, contents: Tensor) -> Outputs:
        """Of a whole step."""

    def forward(self, model: nn.Module, batch: Batch, device: torch.device) -> Outputs:
        """For a batch that is a whole step."""
        vectors, own = self.vectors(model, batch, device)
        contrast = self.contrast(vectors, moved(batch.contents, device))
        return Outputs({**own, **contrast.losses}, contrast.metrics)

    def accumulate(
        self, replica: Replica, parts: Sequence[MicroBatch[Batch]], counts: Counts, scale: float
    ) -> Sequence[Outputs]:
        """The loss needs every vector of the step before any backward pass. So all
        micro-batches but the first run twice: for their vectors, and again for their gradients.
        This is gradient caching (Gao et al., 2021).
        """
        if len(parts) == replica.ranks.size == 1:
            return super().accumulate(replica, parts, counts, scale)
        device = replica.backend.device
        seeds = torch.randint(2**62, (len(parts),)).tolist()

        def run(model: nn.Module, number: int) -> tuple[Tensor, Sums]:
            reseed(seeds[number], device=device)  # The same dropout both times.
            return self.vectors(model, parts[number].batch, device)

        replica.exchanging = replica.sharded
        with torch.no_grad(), replica.backend.autocast():
            later = [run(replica.model, number)[0] for number in range(1, len(parts))]
        outputs: list[Outputs] = []
        gradients: list[Tensor] = []

        def forward(model: nn.Module, number: int) -> Sums:
            vectors, own = run(model, number)
            if not number:
                rows = int(counts["rows"])
                outputs.append(self.whole_step(replica, parts, [vectors, *later], rows, gradients))
            return {**own, "rows": (vectors * gradients[number]).sum()}

        for number, (_, real) in enumerate(parts):
            scales = {name: real * scale / max(1, count) for name, count in counts.items()}
            last = number == len(parts) - 1
            found = replica.backward(functools.partial(forward, number=number), scales, last)
            own = {name: total for name, total in found.items() if name != "rows"}
            outputs.append(Outputs(own).counted(real))
        return outputs

    def whole_step(
        self,
        replica: Replica,
        parts: Sequence[MicroBatch[Batch]],
        vectors: Sequence[Tensor],
        rows: int,
        gradients: list[Tensor] | None = None,
    ) -> Outputs:
        """Gathers all ranks' `rows` vectors. The sums count on the first rank, and `gradients`
        gets that of the loss for each of this rank's parts.
        """
        ranks = replica.ranks
        sizes = [len(batch.contents) * real for batch, real in parts]
        own = torch.cat(list(vectors))[: sum(sizes)].detach()
        contents = torch.cat([batch.contents for batch, _ in parts])[: len(own)]
        whole, contents = (ranks.gather_shards(x, rows) for x in (own, moved(contents, own.device)))
        replica.exchanging = ranks.size > 1  # A rank can no longer repeat the step by itself.
        outputs = self.contrast(whole.requires_grad_(), contents)
        if gradients is not None:
            (gradient,) = torch.autograd.grad(outputs.losses["rows"], whole)
            shard = ranks.shard(len(whole))
            pieces = gradient[shard.start : shard.stop].split(sizes)
            gradients += [piece if len(piece) else piece.new_zeros(()) for piece in pieces]
        return outputs.counted(ranks.is_first)
