"""Turns a step's gradients into new weights, unless they are not finite."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.ops.updates import gradient_norm
from lmkiln.terminal import warn
from lmkiln.train.distributed.replica import Replica
from lmkiln.train.divergence import DivergedError
from lmkiln.train.optim.optimizers import Optimizer, RectifiedAdam
from lmkiln.train.optim.wrapped import Closure, TorchOptimizers
from lmkiln.train.progress import Stateful

_MOST_BAD_STEPS = 5
_FIRST_LOSS_SCALE, _GROWTH_STEPS = 2.0**16, 2000  # Those of PyTorch's GradScaler.


class Updater(Stateful):
    """In fp16 the loss is scaled (Micikevicius et al., 2018), so that small gradients do not
    vanish. The scale is halved when they overflow, and doubled after many steps without overflow.
    """

    def __init__(self, replica: Replica, optimizers: Sequence[Optimizer], clip: float) -> None:
        self.replica, self.optimizers, self._clip = replica, optimizers, clip
        self._scales_loss = replica.backend.precision == "fp16"
        self.loss_scale = _FIRST_LOSS_SCALE if self._scales_loss else 1.0
        self._good_steps = self._bad_steps = 0  # In a row.
        self.failed_steps = 0  # Those skipped for any other reason than the loss scale.

    def update(self, multiplier: float, closure: Closure | None = None) -> Tensor:
        """Returns the gradient's norm. The device itself clips by it, or skips the step, so the
        host waits for nothing.
        """
        gradients = self.replica.gradients()
        if not gradients:
            raise UserError("The loss depends on no trainable parameter.")
        norm = gradient_norm(gradients)
        if self.replica.sharded:
            norm = self.replica.shards.add(norm.square()).sqrt()
        if rows := self.replica.sparse.exchange():
            norm = norm.hypot(gradient_norm(rows))
        if self.loss_scale != 1:
            norm = norm / self.loss_scale
        divisor = (norm / self._clip).clamp_(min=1) if self._clip else 1 + 0 * norm
        divisor = (divisor if self.loss_scale == 1 else divisor * self.loss_scale).float()
        for optimizer in self.optimizers:
            if isinstance(optimizer, TorchOptimizers):
                optimizer.closure = closure and functools.partial(self._unscaled, closure)
            optimizer.step(multiplier, divisor)
        return norm

    def _unscaled(self, closure: Closure) -> float:
        """Nor clipped: an optimizer that evaluates the loss needs its true gradient."""
        loss = closure()
        for gradient in self.replica.gradients():
            gradient /= self.loss_scale
        return loss

    def review(self, step: int, loss: float, norm: float) -> bool:
        """Whether the last update changed the weights."""
        if not math.isfinite(norm):
            self._skip(step, loss)
            return False
        self.replica.clear_gradients()
        self._good_steps, self._bad_steps = self._good_steps + 1, 0
        if self._scales_loss and self._good_steps % _GROWTH_STEPS == 0:
            self.loss_scale *= 2
        return True

    def _skip(self, step: int, loss: float) -> None:
        for optimizer in self.optimizers:
            if isinstance(optimizer, RectifiedAdam):
                optimizer.recount()
        self._good_steps = 0
        if math.isfinite(loss) and self.loss_scale > 1:
            self.loss_scale /= 2
            return
        self._bad_steps += 1
        self.failed_steps += 1
        if self._bad_steps >= _MOST_BAD_STEPS:
            raise DivergedError(
                f"Step {step:,}: {self._bad_steps} steps in a row were NaN or infinite, so "
                "training stopped. None of them changed a weight. Check the data, or start a new "
                "run with a lower learning rate or in fp32."
            )
        if self.replica.ranks.is_first:
            warn(f"Step {step:,}: the loss or gradient is NaN or infinite, so it was skipped.")

    def state_dict(self) -> dict[str, Any]:
        steps = {"good": self._good_steps, "bad": self._bad_steps, "failed": self.failed_steps}
        return {"loss_scale": self.loss_scale, **steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss_scale = state["loss_scale"] if self._scales_loss else 1.0
        self._good_steps, self._bad_steps = state["good"], state["bad"]
        self.failed_steps = state.get("failed", 0)  # Version 1 did not count them.
