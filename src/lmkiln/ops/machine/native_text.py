"""Calls lmkiln's C++ kernels for text. They need no torch, and change no result."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.ops.machine import building

WORTHWHILE = 2**19  # Characters. Fewer would not repay compiling the kernels, or their tables.


def begin() -> None:
    """Has them compiled meanwhile."""
    building.begin("text")


@functools.cache
def _library() -> ctypes.CDLL | str:
    return building.load("text")


def is_available() -> bool:
    return not isinstance(_library(), str)


def call(name: str, *arguments: bytes | int | NDArray[Any]) -> int:
    """It releases the GIL."""
    function = getattr(_library(), name)
    function.restype = ctypes.c_int64
    numbers = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments)
    return int(function(*(ctypes.c_int64(x) if isinstance(x, int) else x for x in numbers)))
