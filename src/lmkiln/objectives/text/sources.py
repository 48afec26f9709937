"""The validation loss of each source, so that forgetting one can be told from learning another."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmkiln.data.store.store import TokenStore
from lmkiln.objectives.cross_entropy import TokenBatch
from lmkiln.objectives.text.documents import DocumentWindows
from lmkiln.ops.machine.hardware import moved
from lmkiln.train.batches import Examples
from lmkiln.train.progress import Criterion
from lmkiln.train.task import Counts, Outputs, Task, Totals

_OLD, _NEW, _MIXED = "old_loss", "new_loss", "mixed_loss"  # The last weighs them as training does.


def source_metrics(store: TokenStore) -> dict[str, int]:
    """The number of each source that has validation text, by its metric. A file's name would
    reach the model card, so there is none.
    """
    ends = store.splits["validation"].sources
    numbers = [n for n, (start, end) in enumerate(itertools.pairwise([0, *ends])) if end > start]
    if store.is_grown and not store.given_validation:
        return {(_OLD, _NEW)[n]: n for n in numbers}
    return {f"source_{n + 1}_loss": n for n in numbers} if numbers[1:] else {}


class SourcedBatch(NamedTuple):
    tokens: TokenBatch
    sources: Tensor  # [N]: that of each target, or -1.


@dataclass(frozen=True)
class SourcedExamples:
    examples: Examples[TokenBatch]
    windows: DocumentWindows

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, positions: Sequence[int]) -> SourcedBatch:
        return SourcedBatch(self.examples.batch(positions), self.windows.sources(positions))


class SourceTask(Task[SourcedBatch]):
    def __init__(self, pooled: Task[TokenBatch], sources: Mapping[str, int], replay: float) -> None:
        self._pooled, self._sources, self._replay = pooled, sources, replay
        self._is_mixed = {_OLD, _NEW} <= sources.keys()
        self.metric_names = (*pooled.metric_names, *sources, *[_MIXED] * self._is_mixed)

    @property
    def criterion(self) -> Criterion:
        """In a grown corpus, the old text would outweigh the new, and keep the starting weights."""
        return Criterion(_MIXED if self._is_mixed else None if _OLD in self._sources else "loss")

    def counts(self, batch: SourcedBatch) -> Counts:
        found = batch.sources.numpy()
        own = {name: int(np.count_nonzero(found == n)) for name, n in self._sources.items()}
        return {**self._pooled.counts(batch.tokens), **own}

    def forward(self, model: nn.Module, batch: SourcedBatch, device: torch.device) -> Outputs:
        (inputs, targets), sources = batch.tokens, moved(batch.sources, device)
        losses = -model(inputs.to(device), moved(targets, device), by_token=True)
        own = {name: (losses * (sources == n)).sum() for name, n in self._sources.items()}
        return Outputs({"targets": losses.sum()}, own)

    def metrics(self, totals: Totals) -> dict[str, float]:
        """A sample of the validation text may miss a small source."""
        scored = {name: x for name, x in totals.metrics.items() if totals.counts[name]}
        metrics = self._pooled.metrics(totals._replace(metrics=scored))
        if self._is_mixed:
            old, new = (metrics.get(name, metrics["loss"]) for name in (_OLD, _NEW))
            metrics[_MIXED] = self._replay * old + (1 - self._replay) * new
        return metrics
