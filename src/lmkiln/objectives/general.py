"""Replay against forgetting: each step also predicts some windows of general text.

The step's loss is the objective's own, plus `general.weight` times the mean over that text. Only
the objective's own is reported as "loss", so only it decides the best model.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from lmkiln.config.plan import Plan
from lmkiln.data.store.store import TokenStore
from lmkiln.objectives.causal import NextTokens
from lmkiln.objectives.cross_entropy import CrossEntropy, TokenBatch
from lmkiln.objectives.objective import Training
from lmkiln.objectives.text.documents import DocumentWindows
from lmkiln.objectives.text.windows import training_windows
from lmkiln.train.batches import Batches, MicroBatch, SeekableBatches
from lmkiln.train.distributed.ranks import Ranks
from lmkiln.train.task import Counts, Outputs, Task, Totals

_TERM, _METRIC = "general", "general_loss"
_SHORTEST_WINDOW = 32
_FEWEST_SCORED = 8  # Windows.


class _General(NamedTuple):
    tokens: TokenBatch


def with_general_text(
    training: Training, plan: Plan, general: TokenStore, length: float, context: int, ranks: Ranks
) -> Training:
    """A window is as long as the objective's mean sequence, which is `length`, so a micro-batch
    takes the memory that was planned.
    """
    weight = plan.general.weight
    window = min(context, max(_SHORTEST_WINDOW, round(length)))
    size = math.ceil(weight * plan.train.batch_size)
    batches = training.batches
    if size:
        windows = NextTokens(training_windows(general, window, plan.train.seed))
        batches = _MixedBatches(batches, SeekableBatches(windows, size, ranks))
    validation = training.validation
    if validation:
        scored = max(_FEWEST_SCORED, plan.validation_rows // 4)
        held = DocumentWindows(general.splits["validation"], general.tokenizer, window, scored)
        validation = _MixedBatches(validation, SeekableBatches(NextTokens(held), scored, ranks))
    return replace(
        training,
        task=_MixedTask(training.task, weight),
        batches=batches,
        validation=validation,
        validation_task=_MixedTask(training.validation_task or training.task, weight),
    )


@dataclass
class _MixedBatches(Batches[Any]):
    own: Batches[Any]
    general: Batches[TokenBatch]

    def at(self, step: int, micro_batch: int) -> Sequence[MicroBatch[Any]]:
        return [*self.own.at(step, micro_batch), *map(_tagged, self.general.at(step, micro_batch))]

    def prefetch(
        self, step: int, micro_batch: int, pins: bool = False
    ) -> Sequence[MicroBatch[Any]] | None:
        own, general = (x.prefetch(step, micro_batch, pins) for x in (self.own, self.general))
        return own and general and [*own, *map(_tagged, general)]

    def epochs_after(self, steps: int) -> float:
        return self.own.epochs_after(steps)

    def whole(self, micro_batch: int) -> Iterator[MicroBatch[Any]]:
        yield from self.own.whole(micro_batch)
        yield from map(_tagged, self.general.whole(micro_batch))


def _tagged(part: MicroBatch[TokenBatch]) -> MicroBatch[_General]:
    return MicroBatch(_General(part.batch), part.real)


class _MixedTask(Task[Any]):
    def __init__(self, own: Task[Any], weight: float) -> None:
        self._own = own
        self._weight = weight
        self.metric_names = (*own.metric_names, _METRIC)

    def counts(self, batch: Any) -> Counts:
        """A run's "tokens" are those of its own data."""
        if not isinstance(batch, _General):
            return self._own.counts(batch)
        return dict.fromkeys([_TERM, _METRIC], CrossEntropy().counts(batch.tokens)["targets"])

    def forward(self, model: nn.Module, batch: Any, device: torch.device) -> Outputs:
        if not isinstance(batch, _General):
            return self._own.forward(model, batch, device)
        total = CrossEntropy().forward(model, batch.tokens, device).losses["targets"]
        return Outputs({_TERM: self._weight * total}, {_METRIC: total})

    def metrics(self, totals: Totals) -> dict[str, float]:
        """The objective's task reports the general loss as it does any metric."""
        own_losses = {name: total for name, total in totals.losses.items() if name != _TERM}
        return self._own.metrics(totals._replace(losses=own_losses))
