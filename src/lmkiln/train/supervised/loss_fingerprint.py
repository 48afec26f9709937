"""A hash of a user's loss function: its code, and the settings that the code reads.

PyTorch's own are known by name and settings, so that an upgrade changes nothing.
"""

import dis
import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lmkiln.train.supervised.fingerprints import hash_of

_LIBRARIES = {"torch", "numpy", "lmkiln", *sys.stdlib_module_names} - {"__main__"}
_STORES = "STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"
_DEEPEST = 8


def loss_fingerprint(loss: Any, model: nn.Module) -> str:
    trained = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
    return hash_of(_describe(loss, _Code(), trained, _DEEPEST))


def factory_fingerprint(factory: Any) -> str:
    """Of what makes a network, and so also of the user's classes that it names."""
    return hash_of(_describe(factory, _Code(follows_classes=True), set(), _DEEPEST))


@dataclass
class _Code:
    """What some code refers to."""

    names: set[str] = field(default_factory=set)  # Of globals, attributes and keys.
    assigned: set[str] = field(default_factory=set)  # Counters and the like: state, not settings.
    follows_classes: bool = False

    def read(self, function: FunctionType) -> "_Code":
        names, assigned = set(self.names), set(self.assigned)
        for code in _nested(function.__code__):
            names |= {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
            stores = (step for step in dis.get_instructions(code) if step.opname in _STORES)
            assigned |= {step.argval for step in stores if step.argval not in code.co_cellvars}
        return _Code(names, assigned, self.follows_classes)


def _describe(value: Any, code: _Code, trained: set[int], depth: int) -> Any:
    """`value` as nested plain data, as far as `code` reads it."""

    def inner(item: Any, reader: _Code = code) -> Any:
        return _describe(item, reader, trained, depth - 1)

    def settings(values: Mapping[Any, Any], reader: _Code) -> dict[str, Any]:
        read = reader.names - reader.assigned
        return {name: inner(item, reader) for name, item in values.items() if name in read}

    if not depth or id(value) in trained or isinstance(value, ModuleType):
        return None
    if value is None or isinstance(value, str | int | float | Tensor | np.ndarray | np.generic):
        return value
    if isinstance(value, list) and code.names & {"append", "extend"}:  # A log.
        return None
    if isinstance(value, tuple | list):
        return [inner(item) for item in value]
    if isinstance(value, Mapping):
        return settings(value, code)
    if isinstance(value, functools.partial):
        return (
            inner(value.func),
            inner(value.args),
            {k: inner(x) for k, x in value.keywords.items()},
        )
    if isinstance(value, MethodType):
        reader = code.read(value.__func__) if isinstance(value.__func__, FunctionType) else code
        return inner(value.__func__), inner(value.__self__, reader)
    if isinstance(value, FunctionType) and not _is_from_library(value):
        reader = code.read(value)
        cells = _closure(value)
        reader.names |= cells.keys()
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        outside = settings(value.__globals__ | cells, reader)
        return _bytecode(value.__code__), inner(defaults), outside
    if isinstance(value, type) and code.follows_classes and _is_users(value):
        functions = {k: x for k, x in vars(value).items() if isinstance(x, FunctionType)}
        return value.__name__, {name: inner(function) for name, function in functions.items()}
    if isinstance(value, FunctionType | BuiltinFunctionType | type):
        return value.__name__

    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        attributes = {k: x for k, x in attributes.items() if k[0] != "_" and k != "training"}
        attributes |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
    call = getattr(type(value), "forward" if isinstance(value, nn.Module) else "__call__", None)
    if not isinstance(call, FunctionType):
        return type(value).__name__, settings(attributes, code)
    reader = code.read(call)
    members = {name: getattr(type(value), name, None) for name in reader.names}
    methods = {name: method for name, method in members.items() if isinstance(method, FunctionType)}
    for method in methods.values():
        reader = reader.read(method) if method.__name__ != "__init__" else reader
    return type(value).__name__, inner(call), settings(methods | attributes, reader)


def _is_from_library(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in _LIBRARIES


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and kind.__module__.partition(".")[0] not in _LIBRARIES


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            values[name] = cell.cell_contents
    return values


def _bytecode(function_code: CodeType) -> list[Any]:
    """Without file names or line numbers, so that comments and moves change nothing."""
    return [
        (code.co_code, code.co_names, [x for x in code.co_consts if not isinstance(x, CodeType)])
        for code in _nested(function_code)
    ]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
