"""Which choice a record calls right. A file does so in one way: by number, letter or text."""

import json
import re
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lmkiln.errors import UserError
from lmkiln.readers.records import Faults
from lmkiln.terminal import say

_NUMBER = re.compile(r"(\d{1,4})(?:\.0*)?", re.ASCII)  # pandas writes 2.0 in a column with a null.
_MEANINGS = {
    "from-0": "an index from 0",
    "letter": "a letter",
    "text": "the choice's text",
    "from-1": "a number from 1",
}


class Marked(NamedTuple):
    number: int  # Of its record.
    gold: Any
    choices: Sequence[str]
    labels: Sequence[str]  # The record's own names for them, if it has any.


def gold_indices(
    records: Sequence[Marked], field: str, way: str, faults: Faults
) -> list[int | None]:
    """None for a bad record, which is reported. With `way` "auto", the way that fits the most
    records holds for all.
    """
    ways = _possible_ways(records, field) if way == "auto" else [way]
    readings = {name: list(map(_WAYS[name], records)) for name in ways}
    way = min(readings, key=lambda name: readings[name].count(None))
    for other, indices in readings.items():
        if indices.count(None) == readings[way].count(None) and indices != readings[way]:
            raise _ambiguous(records, field, {way: readings[way], other: indices}, faults)
    if way == "from-1" and len(ways) > 1:
        say(f'{faults.name}: "{field}" counts from 1, since it is never 0 and names a last choice.')
    for record, index in zip(records, readings[way], strict=True):
        if index is None:
            faults.bad_record(
                record.number,
                f'"{field}" is {_shown(record.gold)}, which as {_MEANINGS[way]} is none of its '
                f"{len(record.choices)} choices. --gold names another way to read it.",
            )
    return readings[way]


def _possible_ways(records: Sequence[Marked], field: str) -> list[str]:
    """A number in a field called `gold` is an index from 0. ARC labels some choices 1 to 4."""
    if all(record.labels and _by_letter(record) is not None for record in records):
        return ["letter"]
    if field != "gold":
        return list(_WAYS)
    has_numbers = any(type(record.gold) is int for record in records)
    return ["from-0"] if has_numbers else ["from-0", "letter", "text"]


def _ambiguous(
    records: Sequence[Marked], field: str, readings: Mapping[str, list[int | None]], faults: Faults
) -> UserError:
    record = next(x for x, a, b in zip(records, *readings.values(), strict=True) if a != b)
    ways = " or ".join(f"{_MEANINGS[name]} (--gold {name})" for name in readings)
    return UserError(
        f'{faults.place(record.number)}: "{field}" is {_shown(record.gold)}, which may be {ways}. '
        "Both fit the file equally well. Choose with --gold."
    )


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)[:60]


def _by_number(record: Marked, first: int) -> int | None:
    match = _NUMBER.fullmatch(str(record.gold).strip())
    index = int(match[1]) - first if match else -1
    return index if 0 <= index < len(record.choices) else None


def _by_letter(record: Marked) -> int | None:
    labels = record.labels or string.ascii_uppercase[: len(record.choices)]
    return _index(str(record.gold).strip("().: \t").upper(), [label.upper() for label in labels])


def _by_text(record: Marked) -> int | None:
    text, choices = str(record.gold).strip(), [choice.strip() for choice in record.choices]
    exact = _index(text, choices)
    return _index(text.casefold(), [x.casefold() for x in choices]) if exact is None else exact


def _index(text: str, texts: list[str]) -> int | None:
    return texts.index(text) if text in texts else None


_WAYS: dict[str, Callable[[Marked], int | None]] = {
    "from-0": lambda record: _by_number(record, 0),
    "letter": _by_letter,
    "text": _by_text,
    "from-1": lambda record: _by_number(record, 1),
}
