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
        self._share, self._loss, self._steps = 0.0, 0.0, 0

    def start(self, progress: Progress) -> None:
        self._apply(self._share)

    def after_step(self, progress: Progress) -> None:
        if math.isfinite(loss := progress.metrics["loss"]):
            self._loss, self._steps = self._loss + loss, self._steps + 1
        if not (progress.validation and self._steps):
            return
        training, held = self._loss / self._steps, progress.validation["loss"]
        change = _CHANGE * ((held > 1.05 * training + 0.02) - (held < training))
        self._share = min(self._most, max(0.0, round(self._share + change, 4)))
        self._loss, self._steps = 0.0, 0
        self._apply(self._share)

    def state_dict(self) -> dict[str, Any]:
        return {"share": self._share, "loss": self._loss, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._share, self._loss, self._steps = state["share"], state["loss"], state["steps"]
