"""The training loop."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Generic

from torch import nn

from lmkiln.errors import UserError
from lmkiln.ops.updates import gradient_norm
from lmkiln.train import schedules
from lmkiln.train.backend import Backend
from lmkiln.train.batches import Batches
from lmkiln.train.clock import Clock, Span
from lmkiln.train.config import ScheduleSettings
from lmkiln.train.optimizers import Optimizer, gradients
from lmkiln.train.progress import Callback, Progress
from lmkiln.train.task import Batch, Task


@dataclass(frozen=True)
class Validation(Generic[Batch]):
    task: Task[Batch]
    batches: Iterable[Batch]
    passes: int  # Spread evenly over the run; the last is at its end.

    def is_due(self, span: Span) -> bool:
        return int(span.start * self.passes) < int(span.end * self.passes)


@dataclass(kw_only=True)
class Loop(Generic[Batch]):
    model: nn.Module
    task: Task[Batch]
    batches: Batches[Batch]
    validation: Validation[Batch] | None
    optimizers: Sequence[Optimizer]
    lr: float  # The peak rate, as it is logged.
    clip: float
    schedule: ScheduleSettings
    clock: Clock
    backend: Backend
    callbacks: Sequence[Callback] = ()
    progress: Progress = field(default_factory=Progress)

    def fit(self) -> Progress:
        progress = self.progress
        self.model.train()
        with ExitStack() as stack:
            for callback in self.callbacks:
                stack.callback(callback.close)
                callback.start(progress)
            while progress.done < 1:
                began = time.perf_counter()
                span = self.clock.next_span(progress)
                self._step(span)
                if self.validation and self.validation.is_due(span):
                    self._validate(self.validation)
                    began += progress.validation_seconds
                for callback in self.callbacks:
                    callback.after_step(progress)
                progress.step_seconds.append(time.perf_counter() - began)
        return progress

    def _step(self, span: Span) -> None:
        progress = self.progress
        loss = self.task.accumulate(self.model, self.batches.at(progress.step), self.backend)
        multiplier = schedules.multiplier(self.schedule, span)
        norm = self._update(multiplier)
        progress.step += 1
        progress.done = span.end
        progress.epoch = self.batches.epochs_after(progress.step)
        progress.tokens += self.task.tokens(loss)
        progress.lr = self.lr * multiplier
        progress.metrics = self.task.metrics(loss) | {"gradient_norm": norm}
        progress.validation = {}

    def _update(self, multiplier: float) -> float:
        weights = list(self.model.parameters())
        norm = gradient_norm(gradients(weights)).item()
        if not math.isfinite(norm):
            raise UserError(
                f"Step {self.progress.step + 1}: the gradient is not finite, so training stopped. "
                "Lower --lr, or try --precision fp32."
            )
        clip_scale = self.clip / norm if 0 < self.clip < norm else 1.0
        for optimizer in self.optimizers:
            optimizer.step(multiplier, clip_scale)
        for weight in weights:
            weight.grad = None
        return norm

    def _validate(self, validation: Validation[Batch]) -> None:
        progress, began = self.progress, time.perf_counter()
        self.model.eval()
        loss = validation.task.evaluate(self.model, validation.batches, self.backend)
        self.model.train()
        progress.validation = validation.task.metrics(loss)
        progress.validation_seconds = time.perf_counter() - began
        if progress.validation["loss"] < progress.best.get("loss", math.inf):
            progress.best, progress.best_step = progress.validation, progress.step
