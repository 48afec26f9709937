"""A classifier's step, and its validation, whose scores need all rows at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lmkiln.config.reading import LabelKind
from lmkiln.objectives.classify.batches import LabelledBatch
from lmkiln.objectives.classify.scoring import METRICS, Predictions, row_losses
from lmkiln.ops.machine.hardware import moved
from lmkiln.train.batches import MicroBatch
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.task import Counts, Outputs, Task, Totals, gathered


@dataclass
class ClassifyTask(Task[LabelledBatch]):
    kind: LabelKind
    spread: float
    label_smoothing: float = field(default=0.0, kw_only=True)

    def counts(self, batch: LabelledBatch) -> Counts:
        return {"rows": len(batch.numbers), "tokens": len(batch.inputs.ids)}

    def forward(self, model: nn.Module, batch: LabelledBatch, device: torch.device) -> Outputs:
        logits, targets = model(batch.inputs.to(device)), moved(batch.targets, device)
        losses = row_losses(logits, targets, self.kind, self.spread, self.label_smoothing)
        return Outputs({"rows": losses.sum()})


@dataclass
class ValidationTask(ClassifyTask):
    names: Sequence[str]
    latest: tuple[Predictions, Tensor] | None = None  # With the numbers of their examples.

    def __post_init__(self) -> None:
        self.metric_names = METRICS[self.kind]

    def evaluate(self, replica: Replica, parts: Iterable[MicroBatch[LabelledBatch]]) -> Totals:
        def run(batch: LabelledBatch) -> tuple[Tensor, ...]:
            logits = replica.model(batch.inputs.to(replica.backend.device))
            return batch.numbers, logits, batch.targets, batch.inputs.lengths

        numbers, logits, targets, lengths = gathered(replica, parts, run)
        predictions = Predictions(logits, targets, self.kind, self.names, self.spread)
        self.latest = predictions, numbers
        return Totals({}, predictions.scores(), {"tokens": int(lengths.sum())})

    def metrics(self, totals: Totals) -> dict[str, float]:
        return dict(totals.metrics)
