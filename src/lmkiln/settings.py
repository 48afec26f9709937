"""Turns the tables of a TOML or JSON file into frozen dataclasses, and back."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
import numpy as np

from lmkiln.errors import UserError, suggest

T = TypeVar("T")

_LARGEST = 2**63 - 1  # TOML's largest integer.
Count = Annotated[int, msgspec.Meta(ge=1, le=_LARGEST)]
Natural = Annotated[int, msgspec.Meta(ge=0, le=_LARGEST)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
BelowOne = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Word = Annotated[str, msgspec.Meta(min_length=1)]
Betas = tuple[BelowOne, BelowOne]

_MEANINGS: dict[object, str] = {
    Count: "a whole number of 1 or more",
    Natural: "a whole number of 0 or more",
    Positive: "a number above 0",
    NonNegative: "a number of 0 or more",
    Share: "a number from 0 to 1",
    BelowOne: "a number from 0 to below 1",
    Betas: "two numbers from 0 to below 1, as in [0.9, 0.95]",
    bool: "true or false",
    str: "text",
    Word: "text that is not empty",
}


def flag(key: str) -> str:
    """The command line's spelling of a keyword argument."""
    return "--" + key.rstrip("_").replace("_", "-")


def decode(kind: type[T], table: Mapping[str, Any], where: Callable[[str], str] = flag) -> T:
    """Checks every value. `where` says, for an error, where a dotted key was set."""
    return kind(**check(kind, table, where))


def check(kind: type, table: Mapping[str, Any], where: Callable[[str], str]) -> dict[str, Any]:
    """As `decode`, for a table that may lack required keys: returns the converted values."""
    types, values = _types(kind), {}
    for name, value in table.items():
        if dataclasses.is_dataclass(types[name]):
            values[name] = _decode_section(name, types[name], value, where)
            continue
        try:
            values[name] = msgspec.convert(_plain(value, types[name]), types[name])
        except msgspec.ValidationError as error:
            expected = meaning(types[name])
            raise UserError(f"{where(name)}: expected {expected}, not {value!r}.") from error
    return values


def check_key(kind: type, key: str, where: str) -> None:
    """Refuses a `section.key` that `kind` does not have, and suggests the nearest."""
    if key not in (known := keys(kind)):
        misplaced = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
        raise UserError(f"{where}: no such setting. {suggest(key, misplaced or known)}")


def keys(kind: type) -> list[str]:
    return [f"{name}.{key}" for name, section in _types(kind).items() for key in _types(section)]


def encode(settings: object) -> dict[str, Any]:
    """The tables that decode to `settings`. TOML has no null, so unset values are left out."""
    return {
        name: encode(value) if dataclasses.is_dataclass(value) else value
        for name in _types(settings)
        if (value := getattr(settings, name)) is not None
    }


def _plain(value: Any, kind: object = None) -> Any:
    """NumPy's numbers as Python's, paths as text, 1e6 as a whole number, one item as a list."""
    if get_args(kind)[1:] == (...,):
        return [_plain(item) for item in (value if isinstance(value, list | tuple) else [value])]
    takes_one_or_more = any(get_args(x)[1:] == (...,) for x in get_args(kind))
    if isinstance(value, list | tuple) and takes_one_or_more:
        return [_plain(item) for item in value] if value[1:] else _plain(value[0] if value else "")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def _decode_section(
    name: str, kind: type[T], table: Mapping[str, Any], where: Callable[[str], str]
) -> T:
    return decode(kind, table, lambda key: where(f"{name}.{key}"))


def meaning(kind: object) -> str:
    if get_origin(kind) in (Union, UnionType):
        return ", or ".join(meaning(part) for part in get_args(kind) if part is not type(None))
    if get_args(kind)[1:] == (...,):
        return f"a list, each {meaning(get_args(kind)[0])}"
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    return _MEANINGS.get(kind, "a table")
