"""A user's own optimizers from `torch.optim`, under lmkiln's schedule, clipping and checkpoints."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lmkiln.train.progress import Stateful

Closure = Callable[[], float]  # Computes the step's gradients anew, and returns its loss.


class TorchOptimizers(Stateful):
    """Each group's own learning rate is its peak."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self.closure: Closure | None = None
        self.load_state_dict(self.state_dict())  # The weights may have moved to another device.

    def step(self, multiplier: float, divisor: Tensor) -> None:
        if divisor.isfinite():
            for optimizer in self._optimizers:
                self._step(optimizer, multiplier, divisor)

    def _step(self, optimizer: Any, multiplier: float, divisor: Tensor) -> None:
        groups = optimizer.param_groups
        for weight in (x for group in groups for x in group["params"] if x.grad is not None):
            weight.grad /= divisor
            if isinstance(optimizer, torch.optim.SparseAdam):
                weight.grad = weight.grad.to_sparse(1)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = closure and closure.default is closure.empty  # As L-BFGS does.
        peaks = [group.get("lr") for group in groups]
        try:
            for group, peak in zip(groups, peaks, strict=True):
                group["lr"] = peak and peak * multiplier
            optimizer.step(*[self.closure] if needs_closure else ())
        finally:
            for group, peak in zip(groups, peaks, strict=True):
                group["lr"] = peak

    def state(self) -> dict[str, Tensor]:
        """None is live: they make their state at their first step, in any shape."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self._optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)
