"""UniASM's losses: InfoNCE (van den Oord et al., 2018) over a step's functions, and generation."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lmkiln.objectives.similarity.batches import FunctionBatch
from lmkiln.ops.machine.hardware import moved
from lmkiln.train.batches import MicroBatch
from lmkiln.train.distributed.replica import Replica, Sums
from lmkiln.train.seeding import reseed
from lmkiln.train.task import Counts, Outputs, Tally, Task, Totals

_RECALLS = {"recall@1": 1, "recall@5": 5}  # Among the functions of a step.
_Parts = Sequence[MicroBatch[FunctionBatch]]


@dataclass(frozen=True)
class SimilarityTask(Task[FunctionBatch]):
    metric_names = ("loss", "seq2seq_loss", "similarity_loss", *_RECALLS)

    masks_duplicates: bool  # Whether identical functions are left out of each other's negatives.
    cosine_scale: float = 30.0  # From cosines to logits.

    def counts(self, batch: FunctionBatch) -> Counts:
        targets = 0 if batch.targets is None else len(batch.targets)
        rows = dict.fromkeys(["rows", *_RECALLS], len(batch.contents))
        return rows | {"targets": targets, "tokens": len(batch.inputs.ids)}

    def forward(self, model: nn.Module, batch: FunctionBatch, device: torch.device) -> Outputs:
        """For a batch that is a whole step."""
        vectors, written = _run(model, batch, device)
        contrast = self._contrast(vectors, moved(batch.contents, device))
        return Outputs({**written, **contrast.losses}, contrast.metrics)

    def metrics(self, totals: Totals) -> dict[str, float]:
        means = totals.means(totals.losses)
        written = {"seq2seq_loss": means["targets"]} if "targets" in means else {}
        terms = written | {"similarity_loss": means["rows"]}
        return {"loss": sum(terms.values()), **terms, **totals.means(totals.metrics)}

    def accumulate(
        self, replica: Replica, parts: _Parts, counts: Counts, scale: float
    ) -> Sequence[Outputs]:
        """The similarity loss needs every vector of the step before any backward pass. So all
        micro-batches but the first run twice: for their vectors, and again for their gradients.
        This is gradient caching (Gao et al., 2021).
        """
        if len(parts) == replica.ranks.size == 1:
            return super().accumulate(replica, parts, counts, scale)
        device = replica.backend.device
        seeds = torch.randint(2**62, (len(parts),)).tolist()

        def run(model: nn.Module, number: int) -> tuple[Tensor, dict[str, Tensor]]:
            reseed(seeds[number], device=device)  # The same dropout both times.
            return _run(model, parts[number].batch, device)

        replica.exchanging = replica.sharded
        with torch.no_grad(), replica.backend.autocast():
            later = [run(replica.model, number)[0] for number in range(1, len(parts))]
        outputs: list[Outputs] = []
        gradients: list[Tensor] = []

        def forward(model: nn.Module, number: int) -> Sums:
            vectors, written = run(model, number)
            if not number:
                rows = int(counts["rows"])
                outputs.append(self._whole_step(replica, parts, [vectors, *later], rows, gradients))
            return written | {"rows": (vectors * gradients[number]).sum()}

        for number, (_, real) in enumerate(parts):
            scales = {name: real * scale / max(1, count) for name, count in counts.items()}
            last = number == len(parts) - 1
            found = replica.backward(functools.partial(forward, number=number), scales, last)
            written = {name: total for name, total in found.items() if name != "rows"}
            outputs.append(Outputs(written).counted(real))
        return outputs

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[FunctionBatch]]) -> Totals:
        tally, counts = Tally(), Counter[str]()
        step, vectors = [], []  # The micro-batches of the current step, and their vectors.
        with replica.evaluating():
            for part in parts:
                found, written = _run(replica.model, part.batch, replica.backend.device)
                tally.add([Outputs(written).counted(part.real)])
                counts.update(self.count([part]))
                step.append(part)
                vectors.append(found)
                if part.batch.ends_step:
                    rows = int(replica.ranks.sum(self.count(step))["rows"])
                    tally.add([self._whole_step(replica, step, vectors, rows)])
                    step, vectors = [], []
        return tally.over(replica.ranks, replica.ranks.sum(counts))

    def _whole_step(
        self,
        replica: Replica,
        parts: _Parts,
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
        outputs = self._contrast(whole.requires_grad_(), contents)
        if gradients is not None:
            (gradient,) = torch.autograd.grad(outputs.losses["rows"], whole)
            shard = ranks.shard(len(whole))
            pieces = gradient[shard.start : shard.stop].split(sizes)
            gradients += [piece if len(piece) else piece.new_zeros(()) for piece in pieces]
        return outputs.counted(ranks.is_first)

    def _contrast(self, vectors: Tensor, contents: Tensor) -> Outputs:
        rows = torch.arange(len(vectors), device=vectors.device)
        partners = rows ^ 1  # 2k and 2k + 1 are a pair.
        barred = rows == rows[:, None]  # [B, B]
        if self.masks_duplicates:
            barred |= (contents == contents[:, None]) | (contents == contents[partners, None])
            barred &= rows != partners[:, None]
        with torch.autocast(vectors.device.type, enabled=False):  # bf16 is too coarse for cosines.
            unit = F.normalize(vectors)
            logits = (self.cosine_scale * unit @ unit.T).masked_fill(barred, -torch.inf)
        ranks = (logits >= logits[rows, partners, None]).sum(1)
        loss = F.cross_entropy(logits, partners, reduction="sum")
        recalls = {name: (ranks <= k).sum().float() for name, k in _RECALLS.items()}
        return Outputs({"rows": loss}, recalls)


def _run(
    model: nn.Module, batch: FunctionBatch, device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    """The vectors, and the loss of writing the second functions where there are any."""
    targets = None if batch.targets is None else moved(batch.targets, device)
    vectors, loss = model(batch.inputs.to(device), targets)
    return vectors, {} if loss is None else {"targets": loss}
