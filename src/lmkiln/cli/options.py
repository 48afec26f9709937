"""Makes the flags of settings from their declarations."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cyclopts import Parameter

from lmkiln.config.values import flag, flagged, limit_of

Options = Any  # An instance of a class that `option_group` made.


def option_group(
    title: str, *kinds: type, without: type | None = None, choices: Mapping[str, Any] | None = None
) -> Any:
    """A dataclass for cyclopts, with a field for each flag of these settings classes.

    A flag that is not given is None or False, so that a recipe's own value stands. `choices` has
    the values of flags that a table decides.
    """
    declared = {keyword: field for kind in kinds for keyword, field in flagged(kind).items()}
    fields = [
        _field(keyword, field, (choices or {}).get(keyword))
        for keyword, field in declared.items()
        if not (without and keyword in flagged(without))
    ]
    made = dataclasses.make_dataclass(title, fields, frozen=True, kw_only=True)
    made.__module__ = __name__  # Or cyclopts takes it for a built-in type, and for one value.
    return Parameter(name="*", group=title)(made)


def keywords(*groups: Options) -> dict[str, Any]:
    """Those that were given, as the Python interface takes them."""
    given: dict[str, Any] = {}
    for group in groups:
        for name, value in vars(group).items():
            if value is True and name.startswith("no_"):
                given[name.removeprefix("no_")] = False
            elif value is not None and value is not False:
                given[name] = value
    return given


def _field(keyword: str, declared: dataclasses.Field[Any], choices: Any) -> tuple[str, Any, Any]:
    help, default = declared.metadata["help"], declared.default
    if get_origin(declared.type) is Literal:
        choices = get_args(declared.type)
    if choices:
        help += f" One of {', '.join(choices)}."
    if limit := limit_of(declared.type):
        help += f" At most {limit.most:,}."
    if isinstance(default, bool):
        name = f"no_{keyword}" if default else keyword
        kind, unset = bool, False
        help = f"Turns this off. {help}" if default else help
    else:
        name = keyword
        kind, unset = _parsed_type(declared.type) | None, None
        help += "" if default in (None, ()) else f" By default {default}."
    parameter = Parameter(name=flag(name), help=help, **declared.metadata["parser_options"])
    return name, Annotated[kind, parameter], dataclasses.field(default=unset)


def _parsed_type(kind: Any) -> Any:
    """What the command line is parsed as. The range is checked later, as for any other layer."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and any(get_origin(x) is Literal for x in arguments[1:]):
        return _parsed_type(arguments[0]) | str  # A number, or a word such as "auto".
    if origin in (Union, UnionType):
        kinds = [_parsed_type(part) for part in arguments if part is not type(None)]
        return kinds[-1]  # A flag that takes one value or several is parsed as a list.
    if origin is Annotated:
        return arguments[0]
    if origin is tuple:
        return list[_parsed_type(arguments[0])]  # type: ignore[misc]
    return {Literal: str, dict: Path}.get(origin, kind)
