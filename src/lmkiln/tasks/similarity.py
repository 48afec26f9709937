"""UniASM's two losses: finding a function's other form among a step's rows, and writing it."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.ops.loss import IGNORED
from lmkiln.tasks.function_rows import FunctionBatch
from lmkiln.train.batches import MicroBatch
from lmkiln.train.replica import Replica, Sums
from lmkiln.train.seeding import reseed
from lmkiln.train.task import Counts, Loss, Task, add_up

SCALE = 30  # From cosines to logits.

_RECALLS = {"recall@1": 1, "recall@5": 5}  # Among the rows of a step.
_Parts = Sequence[MicroBatch[FunctionBatch]]


@dataclass(frozen=True)
class SimilarityTask(Task[FunctionBatch]):
    metric_names = ("loss", "seq2seq_loss", "similarity_loss", *_RECALLS)

    spares_twins: bool  # Whether a row is kept from having to tell identical functions apart.

    def counts(self, batch: FunctionBatch) -> Counts:
        targets = 0 if batch.targets is None else int((batch.targets != IGNORED).sum())
        rows = dict.fromkeys(["rows", *_RECALLS], len(batch.lengths))
        return rows | {"targets": targets, "tokens": sum(batch.lengths)}

    def sums(self, model: nn.Module, batch: FunctionBatch, device: torch.device) -> Sums:
        """For a batch that is a whole step."""
        vectors, written = _run(model, batch, device)
        return written | self._contrast(vectors, batch.contents.to(device))

    def metrics(self, loss: Loss) -> dict[str, float]:
        means = {name: total / max(1, loss.counts[name]) for name, total in loss.sums.items()}
        written = {"seq2seq_loss": means["targets"]} if "targets" in means else {}
        terms = written | {"similarity_loss": means["rows"]}
        return {"loss": sum(terms.values()), **terms, **{name: means[name] for name in _RECALLS}}

    def accumulate(
        self, replica: Replica, parts: _Parts, counts: Counts, scale: float
    ) -> Sequence[Sums]:
        """The similarity loss needs every vector of the step before any pass can go backward. So
        all passes but the first are made twice: for their vectors, and again for their gradients.
        """
        if len(parts) == replica.ranks.size == 1:
            return super().accumulate(replica, parts, counts, scale)
        device, seeds = replica.backend.device, torch.randint(2**62, (len(parts),)).tolist()

        def run(model: nn.Module, number: int) -> tuple[Tensor, dict[str, Tensor]]:
            reseed(seeds[number], device=device)  # The same dropout both times.
            return _run(model, parts[number].batch, device)

        replica.exchanging = replica.sharded
        with torch.no_grad(), replica.backend.autocast():
            later = [run(replica.model, number)[0] for number in range(1, len(parts))]
        sums, gradients = list[Sums](), list[Tensor]()

        def forward(model: nn.Module, number: int) -> Sums:
            vectors, written = run(model, number)
            if not number:
                sums.append(self._whole_step(replica, parts, [vectors, *later], gradients))
            return written | {"rows": (vectors * gradients[number]).sum()}

        for number, (_, real) in enumerate(parts):
            scales = {name: real * scale / max(1, count) for name, count in counts.items()}
            last = number == len(parts) - 1
            found = replica.backward(functools.partial(forward, number=number), scales, last)
            sums.append({name: real * x.detach() for name, x in found.items() if name != "rows"})
        return sums

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[FunctionBatch]]) -> Loss:
        sums, counts, step, vectors = Counter[str](), Counter[str](), [], []
        with replica.evaluating():
            for part in parts:
                found, written = _run(replica.model, part.batch, replica.backend.device)
                sums.update(add_up([{name: part.real * x for name, x in written.items()}]))
                counts.update(self.count([part]))
                step.append(part)
                vectors.append(found)
                if part.batch.ends_step:
                    sums.update(add_up([self._whole_step(replica, step, vectors)]))
                    step, vectors = [], []
        return Loss(replica.ranks.sum(sums), replica.ranks.sum(counts))

    def _whole_step(
        self,
        replica: Replica,
        parts: _Parts,
        vectors: Sequence[Tensor],
        gradients: list[Tensor] | None = None,
    ) -> Sums:
        """Gathers all ranks' vectors. The sums count on the first rank, and `gradients` gets that
        of the loss for each of this rank's parts.
        """
        ranks, sizes = replica.ranks, [len(batch.lengths) * real for batch, real in parts]
        own = torch.cat(list(vectors))[: sum(sizes)].detach()
        contents = torch.cat([batch.contents for batch, _ in parts])[: len(own)].to(own.device)
        whole, contents = ranks.concatenate(own, contents)
        replica.exchanging = ranks.size > 1  # A rank can no longer repeat the step by itself.
        sums = self._contrast(whole.requires_grad_(), contents)
        if gradients is not None:
            (gradient,), share = torch.autograd.grad(sums["rows"], whole), ranks.share(len(whole))
            pieces = gradient[share.start : share.stop].split(sizes)
            gradients += [piece if len(piece) else piece.new_zeros(()) for piece in pieces]
        return {name: ranks.is_first * total.detach() for name, total in sums.items()}

    def _contrast(self, vectors: Tensor, contents: Tensor) -> dict[str, Tensor]:
        rows = torch.arange(len(vectors), device=vectors.device)
        partners, barred = rows ^ 1, rows == rows[:, None]
        if self.spares_twins:
            barred |= (contents == contents[:, None]) | (contents == contents[partners, None])
            barred &= rows != partners[:, None]
        with torch.autocast(vectors.device.type, enabled=False):  # bf16 is too coarse for cosines.
            unit = F.normalize(vectors)
            logits = (SCALE * unit @ unit.T).masked_fill(barred, -torch.inf)
        rivals = (logits >= logits[rows, partners, None]).sum(1)
        loss = F.cross_entropy(logits, partners, reduction="sum")
        return {"rows": loss} | {name: (rivals <= k).sum().float() for name, k in _RECALLS.items()}


def _run(
    model: nn.Module, batch: FunctionBatch, device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    """The vectors, and the loss of writing the second functions where there are any."""
    targets = None if batch.targets is None else batch.targets.to(device)
    vectors, loss = model(batch.ids.to(device), batch.segments.to(device), batch.lengths, targets)
    return vectors, {} if loss is None else {"targets": loss}
