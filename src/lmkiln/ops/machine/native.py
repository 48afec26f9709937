"""Calls lmkiln's C++ kernels for the CPU. Each has a fallback in plain PyTorch beside its call."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln.ops.machine import building, cores

Draw = tuple[float, Tensor | int]

_TYPES = torch.float32, torch.bfloat16
_NARROWING = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}  # Of an Array.
_WITH_MEMORY = Tensor, torch.nn.Parameter  # A fake or a sharded tensor has no address.

# While a recording is made, it is told of each call: the kernel's name, its struct, its tensors.
listener: ContextVar[Callable[[str, bytes, list[Tensor]], None] | None] = ContextVar(
    "listener", default=None
)


@functools.cache
def _library() -> ctypes.CDLL | str:
    if not isinstance(library := building.load(), str):
        name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
        stable = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name))
        library.set_parallel_for(stable.torch_parallel_for)
    return library


def obstacle() -> str | None:
    """Why there are no kernels here, if that is so."""
    return library if isinstance(library := _library(), str) else None


def notice() -> str | None:
    return obstacle() and f"Running without lmkiln's kernels, which is slower: {obstacle()}."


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
    """Whether our matmul is the one to use. It goes by the processor's features, not its maker.

    PyTorch's reaches matrix units that ours does not: AMX, through oneDNN, and those of Arm.
    """
    library: Any = _library()
    features = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16:
        has_pairs = features.get("avx512_bf16") and library.has_pairs()
        return bool(has_pairs and not features.get("amx_bf16"))
    return bool(features.get("avx2"))


def call(name: str, *fields: Any) -> None:
    """The fields of the kernel's struct. A tuple is a struct, and None or a tensor of values is an
    Array. A tensor of indices is a pointer.
    """
    library: Any = _library()
    cores.watch.check()
    tensors: list[Tensor] = []
    values = flattened(fields, [], tensors)
    given = struct.pack(f"{len(values)}q", *values)
    if listen := listener.get():
        listen(name, given, tensors)
    getattr(library, name)(given, torch.get_num_threads())


class Calls:
    """Kernels with their structs, which one call from Python runs in turn."""

    def __init__(self, calls: Sequence[tuple[str, bytes]]) -> None:
        library: Any = _library()
        self._call_each = library.call_each
        self._structs = [ctypes.create_string_buffer(given) for _, given in calls]
        addresses: list[Any] = []
        for (name, _), given in zip(calls, self._structs, strict=True):
            addresses += ctypes.cast(library[name], ctypes.c_void_p), ctypes.addressof(given)
        self._table = (ctypes.c_void_p * (len(addresses) + 1))(*addresses)

    def __call__(self) -> None:
        self._call_each(self._table, torch.get_num_threads())


def flattened(fields: Sequence[Any], values: list[int], tensors: list[Tensor]) -> list[int]:
    """Every field takes 64 bits. The commonest kinds are asked for first."""
    for field in fields:
        kind = type(field)
        if kind is int or kind is bool:
            values.append(field)
        elif kind is tuple:
            flattened(field, values, tensors)
        elif field is None:
            values += 0, 0
        elif kind is float:
            values += struct.unpack("q", struct.pack("d", field))
        elif isinstance(field, Tensor):
            tensors.append(field)
            values.append(field.data_ptr())
            if (narrowing := _NARROWING.get(field.dtype)) is not None:
                values.append(narrowing)
            elif field.is_floating_point():
                raise TypeError(f"lmkiln's kernels take no {field.dtype}.")
        else:
            values.append(field)
    return values


def dropout_draw(dropout_p: float) -> Draw:
    """A Dropout struct. Its seed comes from torch's generator, so that it repeats as that does."""
    return float(dropout_p), torch.randint(2**62, ()) if dropout_p else 0
