"""Tells, at the end of a run, whether it diverged."""

import math
import statistics
from collections import deque
from typing import Any

import torch

from lmkiln.errors import UserError
from lmkiln.ops.shards import local
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.progress import Progress, Stateful

_FIRST_STEPS, _LAST_STEPS = 10, 20


class DivergedError(UserError):
    """Training made the weights useless, or could not change them."""


class DivergenceCheck(Stateful):
    """A run diverged if most of its steps were not finite, or its loss ends far above its start.

    For a cross-entropy, far is 1.5 times `chance_loss`, that of a uniform guess. Any other loss
    may be negative, near zero or noisy, and its data may come in order of difficulty. So it must
    rise by ten times its size, and by 10 at least, while the weights double.
    """

    def __init__(self, replica: Replica, chance_loss: float | None = None) -> None:
        self._replica, self._chance_loss = replica, chance_loss
        self._first_losses: list[float] = []
        self._last_losses: deque[float] = deque(maxlen=_LAST_STEPS)
        self._lr_sum = 0.0
        self._first_rms: float | None = None

    def start(self) -> None:
        if self._first_rms is None:
            self._first_rms = self._weight_rms()

    def add_step(self, loss: float, lr: float) -> None:
        """A step moves a weight by about `lr` at most, so their sum bounds how far it has come."""
        if not math.isfinite(loss):
            return
        if len(self._first_losses) < _FIRST_STEPS and self._lr_sum < 1:
            self._first_losses.append(loss)
        self._last_losses.append(loss)
        self._lr_sum += lr

    def verdict(self, progress: Progress, failed_steps: int) -> str:
        """How the run diverged, or nothing. Every rank calls it, and gets the same answer."""
        rms = self._weight_rms()
        if 2 * failed_steps > progress.step:
            return f"{failed_steps:,} of its {progress.step:,} steps were NaN or infinite"
        if not self._first_losses or self._first_rms is None:
            return ""
        if math.isfinite(self._first_rms) and not math.isfinite(rms):
            return "its weights are NaN or infinite"
        first = self._first_losses[0]
        last = statistics.median(list(self._last_losses)[-math.ceil(progress.step / 4) :])
        has_grown = rms > 2 * self._first_rms
        if self._is_far_above(last, self._first_losses, has_grown):
            return f"its loss rose from {first:.4g} to {last:.4g}"
        # At a learning rate over 1, weight decay can wipe the weights out, and the loss with them.
        is_no_better = self._chance_loss and last > 0.99 * max(first, self._chance_loss)
        if is_no_better and self._lr_sum > progress.step:
            return f"its loss ends at {last:.4g}, no better than a uniform guess"
        # Only validation sees the last update. Where training loss fell, a rise is overfitting.
        if progress.validation and last >= first:
            val_loss = progress.validation["loss"]
            before = progress.val_loss_before
            starts = self._first_losses if before is None else [before, *self._first_losses]
            if self._is_far_above(val_loss, starts, has_grown):
                return f"its validation loss ended at {val_loss:.4g}"
        return ""

    def _is_far_above(self, loss: float, starts: list[float], has_grown: bool) -> bool:
        """NaN is above any number."""
        if self._chance_loss is not None:
            return not loss <= 1.5 * max(starts[0], self._chance_loss)
        start = max(starts)
        return has_grown and not loss <= start + 10 * max(abs(start), 1)

    def _weight_rms(self) -> float:
        """The root mean square of the trainable weights."""
        weights = [local(weight) for weight in self._replica.weights.values()]
        norms = [
            torch.linalg.vector_norm(x.float() if x.dtype == torch.float16 else x).item()
            for x in weights
        ]
        own = {"squares": sum(x * x for x in norms), "count": sum(x.numel() for x in weights)}
        totals = self._replica.ranks.sum(own)
        return math.sqrt(totals["squares"] / max(1, totals["count"]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_losses": self._first_losses,
            "last_losses": list(self._last_losses),
            "lr_sum": self._lr_sum,
            "first_size": self._first_rms,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first_losses = state["first_losses"]
        self._last_losses = deque(state["last_losses"], maxlen=_LAST_STEPS)
        self._lr_sum, self._first_rms = state["lr_sum"], state["first_size"]
