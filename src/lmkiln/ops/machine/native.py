"""Calls lmkiln's C++ kernels for the CPU. Each has a fallback in plain PyTorch beside its call."""

import ctypes
import functools
import struct
from typing import Any

import torch
from torch import Tensor

from lmkiln.ops.machine import building, cores

_TYPES = torch.float32, torch.bfloat16
_WITH_MEMORY = Tensor, torch.nn.Parameter  # A fake or a sharded tensor has no address.


@functools.cache
def _library() -> ctypes.CDLL | str:
    return building.load()


def obstacle() -> str | None:
    """Why there are no kernels here, if that is so."""
    return library if isinstance(library := _library(), str) else None


def takes(*tensors: Tensor) -> bool:
    """Whether the kernels can be used on these tensors."""
    if torch.compiler.is_compiling():
        return False
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") not in _TYPES:
        return False
    for x in tensors:
        if not (type(x) in _WITH_MEMORY and x.is_cpu and x.dtype in _TYPES and x.numel()):
            return False
    return not obstacle()


@functools.cache
def multiplies(dtype: torch.dtype) -> bool:
    """Whether our matmul is the one to use. PyTorch's is better with AMX, and as good on Intel and
    without AVX-512. On AMD it leaves AVX-512 unused in fp32, and converts every operand in bf16.
    """
    library: Any = _library()
    return bool(library.multiplies(int(dtype == torch.bfloat16)))


def call(name: str, *fields: Any) -> None:
    """The fields of the kernel's struct. A tensor or None is an Array, and a tuple is a struct."""
    library: Any = _library()
    cores.watch.check()
    values = _flattened(fields, [])
    getattr(library, name)(struct.pack(f"{len(values)}q", *values), torch.get_num_threads())


def _flattened(fields: tuple[Any, ...], values: list[int]) -> list[int]:
    """Every field takes 64 bits. The commonest kinds are asked for first."""
    for field in fields:
        kind = type(field)
        if kind is int or kind is bool:
            values.append(field)
        elif kind is tuple:
            _flattened(field, values)
        elif field is None:
            values += 0, 0
        elif kind is float:
            values += struct.unpack("q", struct.pack("d", field))
        elif isinstance(field, Tensor):
            values += field.data_ptr(), field.dtype is torch.bfloat16
        else:
            values.append(field)
    return values


def dropout_draw(dropout_p: float) -> tuple[float, int]:
    """A Dropout struct. Its seed comes from torch's generator, so that it repeats as that does."""
    return float(dropout_p), int(torch.randint(2**62, ())) if dropout_p else 0
