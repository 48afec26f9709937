"""Dropout for a model that overfits, and none for one that does not."""

import math
from collections.abc import Callable
from typing import Any

from lmkiln.train.progress import Callback, Progress

_CHANGE = 0.05


class AdaptiveDropout(Callback):
    """Begins at 0. A validation that is clearly worse than the training before it raises the
    dropout, up to `most`; one that is better lowers it.
    """

    def __init__(self, apply: Callable[[float], None], most: float) -> None:
        self._apply, self._most = apply, most
        self._dropout = 0.0
        self._loss = 0.0  # The sum of the training losses since the last validation.
        self._steps = 0

    def start(self, progress: Progress) -> None:
        self._apply(self._dropout)

    def after_step(self, progress: Progress) -> None:
        if math.isfinite(loss := progress.metrics["loss"]):
            self._loss, self._steps = self._loss + loss, self._steps + 1
        if not (progress.validation and self._steps):
            return
        train_loss = self._loss / self._steps
        val_loss = progress.validation["loss"]
        is_overfitting = val_loss > 1.05 * train_loss + 0.02
        is_underfitting = val_loss < train_loss
        change = _CHANGE * (is_overfitting - is_underfitting)
        self._dropout = min(self._most, max(0.0, round(self._dropout + change, 4)))
        self._loss, self._steps = 0.0, 0
        self._apply(self._dropout)

    def state_dict(self) -> dict[str, Any]:
        return {"share": self._dropout, "loss": self._loss, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dropout, self._loss, self._steps = state["share"], state["loss"], state["steps"]
