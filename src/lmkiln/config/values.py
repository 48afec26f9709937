"""Declares settings, and turns the tables of a TOML or JSON file into them and back."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from lmkiln.errors import UserError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Limit:
    """The values that a user may give. Of several in one type, the last has the say on `most`.

    A `Meta` bounds what a value can mean, and always holds. A limit only turns a slip into a
    message, so what a run has already stored is exempt from it.
    """

    most: float
    least: float = 0


LARGEST = 2**63 - 1  # TOML's largest integer.
Count = Annotated[int, msgspec.Meta(ge=1, le=LARGEST), Limit(10**12)]
Natural = Annotated[int, msgspec.Meta(ge=0, le=LARGEST), Limit(10**12)]
# Multiples of the most still fit in fp32, and dividing by the least gives a finite number.
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max), Limit(1e30, least=1e-300)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max), Limit(1e30)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
BelowOne = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Word = Annotated[str, msgspec.Meta(min_length=1)]
Betas = tuple[BelowOne, BelowOne]

Exempt = Callable[[str, Any], bool]  # Whether this value of this key may be over its limit.

_MEANINGS: dict[object, str] = {
    Betas: "two numbers from 0 to below 1, as in [0.9, 0.95]",
    bool: "true or false",
    str: "text",
    Word: "text that is not empty",
}


def setting(default: Any, help: str, flag: str | None = None, **parser_options: Any) -> Any:
    """A field of a settings class. Its name is its TOML key, and its type gives its range.

    `flag` is its Python keyword, from which its command-line flag follows. `parser_options` are
    those of `cyclopts.Parameter`.
    """
    metadata = {"help": help, "flag": flag, "parser_options": parser_options}
    return dataclasses.field(default=default, metadata=metadata)


def flagged(kind: type) -> dict[str, dataclasses.Field[Any]]:
    """The settings of a class that have a flag, by keyword."""
    fields = dataclasses.fields(kind)
    return {field.metadata["flag"]: field for field in fields if field.metadata.get("flag")}


def flag(key: str) -> str:
    """The command line's spelling of a keyword argument."""
    return "--" + key.rstrip("_").replace("_", "-")


def none_exempt(key: str, value: Any) -> bool:
    return False


def all_exempt(key: str, value: Any) -> bool:
    return True


def decode(
    kind: type[T],
    table: Mapping[str, Any],
    where: Callable[[str], str] = flag,
    exempt: Exempt = none_exempt,
) -> T:
    """Checks every value. `where` says, for an error, where a key was set."""
    return kind(**check(kind, table, where, exempt))


def check(
    kind: type,
    table: Mapping[str, Any],
    where: Callable[[str], str] = flag,
    exempt: Exempt = none_exempt,
) -> dict[str, Any]:
    """As `decode`, for a table that may lack required keys: returns the converted values."""
    types = _types(kind)
    values = {}
    for name, value in table.items():
        try:
            values[name] = msgspec.convert(_plain(value, types[name]), types[name])
        except msgspec.ValidationError:
            is_allowed = False
        else:
            is_allowed = _is_within_limit(values[name], types[name]) or exempt(name, values[name])
        if not is_allowed:
            raise UserError(f"{where(name)}: expected {meaning(types[name])}, not {value!r}.")
    return values


def encode(settings: object) -> dict[str, Any]:
    """The tables that decode to `settings`. TOML has no null, so unset values are left out."""
    return {
        name: encode(value) if dataclasses.is_dataclass(value) else value
        for name in _types(settings)
        if (value := getattr(settings, name)) is not None
    }


def limit_of(kind: object) -> Limit | None:
    """Of the numbers in a type, which may be optional or a list."""
    if isinstance(kind, Limit):
        return kind
    if not (limits := list(filter(None, map(limit_of, get_args(kind))))):
        return None
    return Limit(limits[-1].most, max(limit.least for limit in limits))


def _is_within_limit(value: Any, kind: object) -> bool:
    limit = limit_of(kind)
    items = value if isinstance(value, tuple) else [value]
    numbers = [item for item in items if isinstance(item, int | float)]
    return limit is None or all(limit.least <= number <= limit.most for number in numbers)


def _plain(value: Any, kind: object = None) -> Any:
    """NumPy's numbers as Python's, paths as text, 1e6 as a whole number, one item as a list."""
    if get_args(kind)[1:] == (...,):
        return [_plain(item) for item in (value if isinstance(value, list | tuple) else [value])]
    takes_one_or_more = any(get_args(x)[1:] == (...,) for x in get_args(kind))
    if isinstance(value, list | tuple) and takes_one_or_more:
        return [_plain(item) for item in value] if value[1:] else _plain(value[0] if value else "")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    numpy = sys.modules.get("numpy")  # Importing it would slow `lmkiln --help`.
    value = value.item() if numpy and isinstance(value, numpy.generic) else value
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < LARGEST
    return int(value) if is_whole else value


def _types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def meaning(kind: object) -> str:
    if get_origin(kind) in (Union, UnionType):
        return ", or ".join(meaning(part) for part in get_args(kind) if part is not type(None))
    if get_args(kind)[1:] == (...,):
        return f"a list, each {meaning(get_args(kind)[0])}"
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    if get_origin(kind) is Annotated and get_args(kind)[0] in (int, float):
        return _range_text(kind)
    return _MEANINGS.get(kind, "a table")


def _range_text(kind: object) -> str:
    number, bounds, *_ = get_args(kind)
    noun = "a whole number" if number is int else "a number"
    limit = limit_of(kind) or Limit(bounds.le)
    end = f"{limit.most:,}" if bounds.lt is None else f"below {bounds.lt}"
    return f"{noun} from {limit.least or bounds.ge} to {end}"
