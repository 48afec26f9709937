"""Whether a user's function or module can be called with some arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from lmkiln.train.supervised.wrappers import unwrapped


def mismatch(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> str | None:
    """Why the call cannot be made, if that is sure."""
    if isinstance(function, nn.Module):
        function = unwrapped(function).forward
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # It is written in C.
        return None
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        return str(error)
    return None
