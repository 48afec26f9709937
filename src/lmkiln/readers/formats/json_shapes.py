"""Finds the records in a JSON file that is one object: under a key, or as pandas lays them out."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.formats.json_stream import ERRORS, JsonStream
from lmkiln.readers.messages import has_message_keys

_DEEPEST, _MOST_KEYS, _MOST_NODES = 5, 256, 20_000  # Of what is outlined.
_MOSTLY = 0.9
_SPLITS = {"train", "test", "val", "valid", "validation", "dev"}


@dataclass(frozen=True)
class Shape:
    """Positions are in characters. Without any, each value in the file is a record."""

    records: int | None = None  # Where an array or an object of them begins.
    names: tuple[str, ...] = ()  # Of their fields, if each record is an array.
    columns: Mapping[str, int] = field(default_factory=dict)  # Or where each column begins.


@dataclass
class _Node:
    start: int
    kind: str  # "[", "{", or "" for a scalar.
    size: int = 0
    count: int = 0
    items: list[Any] = field(default_factory=list)  # The first of an array, or the scalar.
    members: dict[str, "_Node"] = field(default_factory=dict)  # The first of an object.

    @property
    def item_type(self) -> type | None:
        """That of the first value in it that is not null."""
        kinds = {"[": list, "{": dict}
        members = (kinds.get(x.kind) or x.item_type for x in self.members.values())
        items = (type(item) for item in self.items if not fields.is_null(item))
        return next(filter(None, members if self.kind == "{" else items), None)


def find_shape(stream: TextIO, name: str, reading: Reading) -> Shape:
    """It reads the whole file, in bounded memory. Damage is left for the reader to report."""
    text = JsonStream(stream)
    if text.peek() != "{":
        return Shape()
    top = _Node(text.position, "{")
    with suppress(*ERRORS):
        _outline(text, top, iter(range(_MOST_NODES)), depth=1)
        if text.peek():
            return Shape()
    if not reading.records_key:
        return _shape(top, "", name, reading) or Shape()
    for key in reading.records_key.split("."):
        if key not in top.members or not top.members[key].kind:
            raise UserError(
                f'{name}: no records under "{key}" (found: {", ".join(top.members)[:400]}). '
                "Name their key with --records-key."
            )
        top = top.members[key]
    return (top.kind == "{" and _shape(top, "", name, reading)) or Shape(top.start)


def _outline(text: JsonStream, node: _Node, budget: Iterator[int], depth: int) -> None:
    """Fills in `node`, as far as the file is sound."""
    try:
        for key in text.keys():  # noqa: SIM118
            has_room = node.count < _MOST_KEYS
            if node.kind == "[" or not has_room or next(budget, None) is None:
                value = text.value()
                if node.kind == "[" and has_room:
                    node.items.append(_brief(value))
            else:
                kind = text.peek()
                member = node.members[key] = _Node(text.position, kind if kind in "[{" else "")
                if member.kind and depth < _DEEPEST:
                    _outline(text, member, budget, depth + 1)
                else:
                    member.items.append(_brief(text.value()))
                    member.size = text.position - member.start
            node.count += 1
    finally:
        node.size = text.position - node.start


def _brief(value: Any) -> Any:
    if isinstance(value, dict):
        return dict.fromkeys(list(value)[:_MOST_KEYS])
    return [] if isinstance(value, list) else value[:256] if isinstance(value, str) else value


def _shape(node: _Node, path: str, name: str, reading: Reading) -> Shape | None:
    """None if the object is one record."""
    members = node.members
    if not members:
        return None
    if {"columns", "data"} <= members.keys() and members["data"].item_type is list:
        return Shape(members["data"].start, tuple(map(str, members["columns"].items)))
    if {"schema", "data"} <= members.keys() and members["data"].kind == "[":
        return Shape(members["data"].start)
    given = [x for x in (reading.text_field, reading.input_field, reading.output_field) if x]
    if any("." in x and fields.spelt_in(x.partition(".")[0], members) for x in given):
        return None
    has_turns = any(
        has_message_keys(x.items[0]) for x in members.values() if x.kind == "[" and x.items
    )
    is_keyed = node.count > _MOST_KEYS or all(key.isdigit() for key in members)
    if has_turns and not (is_keyed or any(name not in members for name in given)):
        return None  # It is one conversation.
    if _has_columns(node, given):
        return Shape(columns={key: member.start for key, member in members.items()})
    lists = {
        key: member
        for key, member in members.items()
        if member.kind == "{" or (member.kind and member.item_type in (dict, list, str))
    }
    own = _known(members, given)
    if any(x.item_type is not dict or x.kind == "[" for key, x in members.items() if key in own):
        return None
    if is_keyed or _are_alike_records(node):
        return Shape(node.start)
    if not lists:
        return None
    known = [key for key, x in lists.items() if x.kind == "[" and _holds_known(x, given)]
    key = known[0] if len(known) == 1 else max(lists, key=lambda key: lists[key].size)
    chosen = lists[key]
    if chosen.size <= sum(member.size for member in members.values() if not member.kind):
        return None
    is_most = chosen.size >= _MOSTLY * sum(member.size for member in lists.values())
    if chosen.kind == "{":
        return _shape(chosen, f"{path}{key}.", name, reading) if is_most else None
    splits = [key for key in lists if key.lower() in _SPLITS]
    alike = [key for key, x in lists.items() if x.kind == "[" and x.item_type is chosen.item_type]
    rivals = splits if splits[1:] else known or alike
    if rivals[1:]:
        keys = [f"{path}{key}" for key in rivals]
        raise UserError(
            f"{name}: has records under {' and '.join(keys[:8])}. "
            f"Choose with --records-key {shlex.quote(keys[0])}."
        )
    return Shape(chosen.start)


def _known(names: Mapping[str, Any], given: list[str]) -> set[str]:
    """Those that the user has named, or else those that are usual for a text or a pair."""
    if given:
        return {own for name in given if (own := fields.spelt_in(name, names))}
    return {*filter(fields.is_usual_name, names), *(fields.pair_in(names) or ())}


def _holds_known(array: _Node, given: list[str]) -> bool:
    return any(isinstance(item, dict) and _known(item, given) for item in array.items)


def _has_columns(node: _Node, given: list[str]) -> bool:
    """As pandas' orient="columns" and to_dict("list") have, with the rows in one order."""
    columns = list(node.members.values())
    first = columns[0]
    if not first.kind or node.count > len(columns) or node.members.keys() <= _SPLITS:
        return False
    if any((x.kind, x.count) != (first.kind, first.count) for x in columns):
        return False
    if not any(column.item_type in (str, list) for column in columns):
        return False  # Arrays of numbers are one record's token ids.
    if first.kind == "[":
        return bool(columns[1:] or _known(node.members, given) or first.item_type is str)
    if any(list(column.members) != list(first.members) for column in columns):
        return False
    # It is a table, by column or by row. Names tell which, or else the numbers of rows do.
    for has_names in (
        lambda x: _known(x.members, given),
        lambda x: not all(key.isdigit() for key in x.members),
    ):
        if bool(has_names(node)) != bool(has_names(first)):
            return bool(has_names(node))
    return node.count <= first.count


def _are_alike_records(node: _Node) -> bool:
    """As pandas' orient="index" has them."""
    records = list(node.members.values())
    if not records[1:] and any(x.item_type is dict for x in records[0].members.values()):
        return False  # It wraps the records.
    shared = set.intersection(*(set(record.members) for record in records))
    return any(not records[0].members[key].kind for key in shared) and not "".join(shared).isdigit()
