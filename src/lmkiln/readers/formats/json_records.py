"""JSON Lines, and JSON of any size, a record at a time."""

import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TextIO

import msgspec

from lmkiln.readers.formats.json_shapes import Shape
from lmkiln.readers.formats.json_stream import ERRORS, JsonStream, TooLargeError
from lmkiln.readers.records import DEEPEST_RECORD, TOO_LARGE, Faults, Records, bounded_lines

Opener = Callable[[], AbstractContextManager[TextIO]]

_TOO_DEEP = f"it is nested too deeply: the limit is {DEEPEST_RECORD} levels."
_OPENING = re.compile(
    r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*(\d+\s*,\s*)*["\d])'
    r'|\[\s*"([^"\\\n]|\\.)*+("\s*[,\]]|\Z)|\[\d+(,\s*\d+)+\]\s*\n\[)'
)


def looks_like_json(head: str) -> bool:
    """Whether it begins as an object or as an array of records does."""
    return bool(_OPENING.match(head))


def is_by_line(head: str, is_named_so: bool) -> bool:
    """Whether the JSON that begins so has a record on each line."""
    first, _, rest = head.lstrip().partition("\n")
    lines = [line for line in rest.split("\n", 3)[:3] if line.strip()]
    if is_named_so and lines and all(re.fullmatch(r"\{.*\}\s*|\[.*\]\s*", x) for x in lines):
        return True  # Whatever the first line is.
    if first.startswith("["):
        try:
            return bool(_parse(first) and lines)
        except ValueError:
            return False
    if not lines:
        return is_named_so or not first.startswith("{")
    return not re.fullmatch(r"\{(.*[,\[{])?\s*", first) or lines[0].startswith("{")


def read_jsonl(stream: TextIO, faults: Faults) -> Records:
    for number, line in enumerate(bounded_lines(stream), start=1):
        if line is None:
            faults.bad_record(number, TOO_LARGE)
        elif not line.isspace():
            try:
                records = _parse(line)
            except ValueError as error:
                faults.bad_record(number, str(error))
                continue
            for record in records:
                yield number, record


def _parse(line: str) -> list[Any]:
    try:
        try:
            records = [msgspec.json.decode(line)]
        except (msgspec.DecodeError, ValueError):
            # The slower parser takes NaN, the byte order marks of joined files, and several values.
            text, records = JsonStream(io.StringIO(line)), []
            while text.peek():
                records.append(text.value())
                text.take(",")
    except ERRORS as error:
        raise ValueError(_reason(error, "Write one record on each line.")) from error
    if records[1:] and not all(isinstance(record, dict) for record in records):
        raise ValueError("not valid JSON (several values). Write one record on each line.")
    if len(line) > 2 * DEEPEST_RECORD and any(map(_is_too_deep, records)):
        raise ValueError(_TOO_DEEP)
    return records


def _reason(error: Exception, remedy: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
        return f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}). {remedy}".strip()
    if isinstance(error, TooLargeError):
        return TOO_LARGE
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number in it is too long."


def _is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(DEEPEST_RECORD + 1):
        nests = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not nests:
            return False
        level = list(itertools.chain.from_iterable(nests))
    return True


def read_json(
    opened: Opener, faults: Faults, shape: Shape, fields: Collection[str] | None
) -> Records:
    number = 1
    try:
        for record in _columns(opened, shape, fields) if shape.columns else _records(opened, shape):
            if _is_too_deep(record):
                faults.bad_record(number, _TOO_DEEP)
            else:
                yield number, record
            number += 1
    except ERRORS as error:
        faults.damage(number, _reason(error, ""))


def _records(opened: Opener, shape: Shape) -> Iterator[Any]:
    with opened() as stream:
        text = JsonStream(stream, shape.records or 0)
        if shape.records is None:  # Arrays, and values outside any, may follow each other.
            while kind := text.peek():
                yield from text.values() if kind == "[" else [text.value()]
                text.take(",")
            return
        for record in text.values():
            is_row = shape.names and isinstance(record, list)
            yield dict(zip(shape.names, record, strict=False)) if is_row else record


def _columns(opened: Opener, shape: Shape, fields: Collection[str] | None) -> Iterator[Any]:
    """The file is open once for each column, so none is held in memory."""
    names = [name for name in shape.columns if fields and name in fields] or list(shape.columns)
    with ExitStack() as stack:
        texts = [JsonStream(stack.enter_context(opened()), shape.columns[name]) for name in names]
        for values in zip(*(text.values() for text in texts), strict=True):
            yield dict(zip(names, values, strict=True))
