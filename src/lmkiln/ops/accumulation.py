"""Lets a backward pass add to a weight's gradient where it is.

Autograd would make a second gradient for each micro-batch, and add the two in a further pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_is_allowed: ContextVar[bool] = ContextVar("is_allowed", default=False)


@contextmanager
def in_place() -> Iterator[None]:
    """For a `backward` on a CPU that no hook waits for, as DDP's and FSDP2's do."""
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def held_gradient(weight: Tensor) -> Tensor | None:
    """The one to add to, if there is any. The backward pass then returns none for the weight."""
    held = weight.grad if _is_allowed.get() and weight.is_leaf else None
    return held if held is not None and held.is_contiguous() else None
