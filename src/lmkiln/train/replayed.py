"""Replays the forward and backward passes of a small model, where Python is half of a step."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

from lmkiln.ops.machine.replay import Recording

T = TypeVar("T")


class ReplayedPasses(Generic[T]):
    """A replay gives the same bits as the passes themselves, so it changes no result."""

    def __init__(self) -> None:
        self._key: Hashable = None
        self._recording: Recording[T] | None = None
        self._inputs: list[Tensor] = []
        self._gradients: list[tuple[Tensor, Any]] = []

    def run(
        self, passes: Callable[[], T], key: Hashable, inputs: list[Tensor], weights: list[Tensor]
    ) -> T:
        """`passes` leave gradients on `weights`, which have none. `key` is all that they depend on,
        apart from the values of the `inputs`. They are recorded once it repeats.
        """
        if key != self._key:
            self._key, self._recording, self._gradients = key, None, []
            return passes()
        if self._recording is None:
            self._recording, self._inputs = Recording(passes), inputs
            self._gradients = [(weight, weight.grad) for weight in weights]
            return self._recording.result
        for recorded, tensor in zip(self._inputs, inputs, strict=True):
            recorded.copy_(tensor)
        for weight, gradient in self._gradients:
            weight.grad = gradient
        return self._recording.replay()
