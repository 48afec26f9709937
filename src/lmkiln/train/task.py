"""What the loop asks of an objective. It never looks inside a batch."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple

import torch
from torch import nn

from lmkiln.train.batches import Batch, MicroBatch
from lmkiln.train.replica import Replica, Sums

Counts = Mapping[str, float]


class Loss(NamedTuple):
    """Named terms. Sums and counts add up over any split of a batch; means do not."""

    sums: Mapping[str, float]
    counts: Counts  # For each term, and "tokens".


class Task(ABC, Generic[Batch]):
    metric_names: ClassVar[tuple[str, ...]] = ("loss",)

    @abstractmethod
    def counts(self, batch: Batch) -> Counts:
        """How many items each term of the loss sums over, and how many "tokens" there are."""

    @abstractmethod
    def sums(self, model: nn.Module, batch: Batch, device: torch.device) -> Sums:
        """Each term of the loss, summed over the batch."""

    def metrics(self, loss: Loss) -> dict[str, float]:
        return {"loss": sum(total / max(1, loss.counts[name]) for name, total in loss.sums.items())}

    def count(self, parts: Iterable[MicroBatch[Batch]]) -> Counts:
        """This rank's counts."""
        totals: dict[str, float] = {}
        for batch, real in parts:
            for name, count in self.counts(batch).items():
                totals[name] = totals.get(name, 0) + real * count
        return totals

    def accumulate(
        self, replica: Replica, parts: Sequence[MicroBatch[Batch]], counts: Counts, scale: float
    ) -> Sequence[Sums]:
        """Leaves the gradient of `scale` times the step's loss, and returns this rank's sums, in
        parts that are still on the device.

        `counts` are those of all ranks. A task whose terms span micro-batches overrides this.
        If no rank has a target, all may return nothing, and the step then makes no update.
        """
        sums = []
        for number, (batch, real) in enumerate(parts, start=1):
            forward = functools.partial(self.sums, batch=batch, device=replica.backend.device)
            scales = {name: real * scale / max(1, count) for name, count in counts.items()}
            found = replica.backward(forward, scales, last=number == len(parts))
            sums.append({name: real * value.detach() for name, value in found.items()})
        return sums

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[Batch]]) -> Loss:
        """Over all ranks. No tensor outlives its pass: small ones would fragment the heap."""
        sums, counts = Counter[str](), Counter[str]()
        with replica.evaluating():
            for part in parts:
                found = self.sums(replica.model, part.batch, replica.backend.device)
                sums.update(add_up([{name: part.real * x for name, x in found.items()}]))
                counts.update(self.count([part]))
        return Loss(replica.ranks.sum(sums), replica.ranks.sum(counts))


def add_up(sums: Sequence[Sums]) -> dict[str, float]:
    """Reads each term from the device once, and adds in double precision."""
    names = dict.fromkeys(name for part in sums for name in part)
    return {name: sum(torch.stack([x[name] for x in sums if name in x]).tolist()) for name in names}
