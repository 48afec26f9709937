"""UniASM's losses: InfoNCE (van den Oord et al., 2018) over a step's functions, and generation."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lmkiln.objectives.contrastive import ContrastiveTask, cosines, info_nce
from lmkiln.objectives.similarity.batches import FunctionBatch
from lmkiln.ops.machine.hardware import moved
from lmkiln.train.batches import MicroBatch
from lmkiln.train.distributed.replica import Replica, Sums
from lmkiln.train.task import Counts, Outputs, Tally, Totals

_RECALLS = {"recall@1": 1, "recall@5": 5}  # Among the functions of a step.


@dataclass(frozen=True)
class SimilarityTask(ContrastiveTask[FunctionBatch]):
    metric_names = ("loss", "seq2seq_loss", "similarity_loss", *_RECALLS)

    masks_duplicates: bool  # Whether identical functions are left out of each other's negatives.
    cosine_scale: float = 30.0  # From cosines to logits.

    def counts(self, batch: FunctionBatch) -> Counts:
        targets = 0 if batch.targets is None else len(batch.targets)
        rows = dict.fromkeys(["rows", *_RECALLS], len(batch.contents))
        return rows | {"targets": targets, "tokens": len(batch.inputs.ids)}

    def vectors(
        self, model: nn.Module, batch: FunctionBatch, device: torch.device
    ) -> tuple[Tensor, Sums]:
        """With the loss of writing the second functions, where there are any."""
        targets = None if batch.targets is None else moved(batch.targets, device)
        vectors, loss = model(batch.inputs.to(device), targets)
        return vectors, {} if loss is None else {"targets": loss}

    def metrics(self, totals: Totals) -> dict[str, float]:
        means = totals.means(totals.losses)
        written = {"seq2seq_loss": means["targets"]} if "targets" in means else {}
        terms = written | {"similarity_loss": means["rows"]}
        return {"loss": sum(terms.values()), **terms, **totals.means(totals.metrics)}

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[FunctionBatch]]) -> Totals:
        tally, counts = Tally(), Counter[str]()
        step, vectors = [], []  # The micro-batches of the current step, and their vectors.
        with replica.evaluating():
            for part in parts:
                found, written = self.vectors(replica.model, part.batch, replica.backend.device)
                tally.add([Outputs(written).counted(part.real)])
                counts.update(self.count([part]))
                step.append(part)
                vectors.append(found)
                if part.batch.ends_step:
                    rows = int(replica.ranks.sum(self.count(step))["rows"])
                    tally.add([self.whole_step(replica, step, vectors, rows)])
                    step, vectors = [], []
        return tally.over(replica.ranks, replica.ranks.sum(counts))

    def contrast(self, vectors: Tensor, contents: Tensor) -> Outputs:
        rows = torch.arange(len(vectors), device=vectors.device)
        partners = rows ^ 1  # 2k and 2k + 1 are a pair.
        barred = rows == rows[:, None]  # [B, B]
        if self.masks_duplicates:
            barred |= (contents == contents[:, None]) | (contents == contents[partners, None])
            barred &= rows != partners[:, None]
        loss, ranks = info_nce(self.cosine_scale * cosines(vectors, vectors), partners, barred)
        recalls = {name: (ranks <= k).sum().float() for name, k in _RECALLS.items()}
        return Outputs({"rows": loss}, recalls)
