"""A user's callbacks: checked, and named as a checkpoint knows them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lmkiln.errors import UserError
from lmkiln.train.progress import Callback, Progress
from lmkiln.train.supervised.signatures import mismatch

AfterStep = Callable[[Progress], object]

_METHODS = "start", "after_step", "close"


@dataclass
class _Function(Callback):
    function: AfterStep

    def after_step(self, progress: Progress) -> None:
        self.function(progress)


def as_callbacks(given: Any) -> list[Callback]:
    """From one callback, several or None."""
    if given is None:
        return []
    return [_as_callback(item) for item in (given if isinstance(given, Iterable) else [given])]


def named(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """A checkpoint knows a user's callback by its class, and by its number within that class."""
    kinds = [type(callback).__name__ for callback in callbacks]
    return {
        f"callback {kind} {kinds[: n + 1].count(kind)}": callbacks[n]
        for n, kind in enumerate(kinds)
    }


def _as_callback(given: Any) -> Callback:
    if isinstance(given, type):
        raise UserError(f"callbacks: {given.__name__} is a class. Pass {given.__name__}().")
    if all(hasattr(given, method) for method in _METHODS):
        callback: Callback = given
        return callback
    if callable(given) and not mismatch(given, Progress()):
        return _Function(given)
    name = getattr(given, "__name__", type(given).__name__)
    raise UserError(
        f"callbacks: {name} is no callback. Pass a function of one argument, the "
        "lmkiln.Progress, or an instance of a subclass of lmkiln.Callback."
    )
