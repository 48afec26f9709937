"""What the loop asks of an objective. It never looks inside a batch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lmkiln.train.backend import Backend

Batch = TypeVar("Batch")


class Term(NamedTuple):
    """One part of a loss. Sums and counts add up over any split of a batch; means do not."""

    total: float
    items: int


Loss = Mapping[str, Term]


class Task(ABC, Generic[Batch]):
    @abstractmethod
    def counts(self, batch: Batch) -> Mapping[str, int]:
        """How many items each term of the loss sums over."""

    @abstractmethod
    def sums(self, model: nn.Module, batch: Batch, device: torch.device) -> Mapping[str, Tensor]:
        """Each term of the loss, summed over the batch."""

    @abstractmethod
    def tokens(self, loss: Loss) -> int:
        """How many tokens went into a loss."""

    def metrics(self, loss: Loss) -> dict[str, float]:
        return {"loss": sum(term.total / term.items for term in loss.values() if term.items)}

    def accumulate(
        self, model: nn.Module, micro_batches: Sequence[Batch], backend: Backend
    ) -> Loss:
        """Leaves in `model` the gradient of the step's loss, each term divided by its whole count.

        A task whose terms span micro-batches overrides this.
        """
        counts, totals = Counter[str](), _Totals()
        for batch in micro_batches:
            counts.update(self.counts(batch))
        for batch in micro_batches:
            with backend.autocast():
                sums = self.sums(model, batch, backend.device)
            torch.stack([sums[name] / max(1, counts[name]) for name in sums]).sum().backward()
            totals.add(sums)
        return totals.over(counts)

    @torch.no_grad()
    def evaluate(self, model: nn.Module, batches: Iterable[Batch], backend: Backend) -> Loss:
        counts, totals = Counter[str](), _Totals()
        for batch in batches:
            counts.update(self.counts(batch))
            with backend.autocast():
                totals.add(self.sums(model, batch, backend.device))
        return totals.over(counts)


class _Totals:
    """Sums that stay on the device until they are read, then add up in double precision."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = {}

    def add(self, sums: Mapping[str, Tensor]) -> None:
        for name, value in sums.items():
            self._parts.setdefault(name, []).append(value.detach())

    def over(self, counts: Mapping[str, int]) -> Loss:
        return {
            name: Term(sum(torch.stack(parts).tolist()), counts[name])
            for name, parts in self._parts.items()
        }
