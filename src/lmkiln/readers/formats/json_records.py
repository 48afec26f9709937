"""JSON Lines, and JSON arrays of any size, a record at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec

from lmkiln.readers.records import (
    DEEPEST_RECORD,
    LARGEST_RECORD,
    TOO_LARGE,
    Faults,
    Records,
    bounded_lines,
)

_BLOCK = 2**16  # Characters.
_TOO_DEEP = f"it is nested too deeply: the limit is {DEEPEST_RECORD} levels."
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")
_OPENING = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*\{\s*"|\[\s*"([^"\\\n]|\\.)*+("\s*[,\]]|\Z))')


def looks_like_json(head: str) -> bool:
    """Whether it begins as an object or as an array of records does."""
    return bool(_OPENING.match(head))


def is_by_line(head: str) -> bool:
    """Whether the JSON that begins so has a record on each line."""
    first, _, rest = head.lstrip().partition("\n")
    if first.startswith("["):
        try:
            return bool(_parse(first) is not None and rest.strip())
        except ValueError:
            return False
    return not re.fullmatch(r"\{(.*[,\[{])?\s*", first) or rest.lstrip("\n")[:1] in ("{", "")


def has_rows(head: str) -> bool:
    """Whether the lines after the first are records, whatever that one is."""
    lines = [line for line in head.split("\n", 4)[1:4] if line.strip()]
    return bool(lines) and all(re.fullmatch(r"\{.*\}\s*|\[.*\]\s*", line) for line in lines)


def read_jsonl(stream: TextIO, faults: Faults) -> Records:
    for number, line in enumerate(bounded_lines(stream), start=1):
        if line is None:
            faults.bad_record(number, TOO_LARGE)
        elif not line.isspace():
            try:
                yield number, _parse(line)
            except ValueError as error:
                faults.bad_record(number, str(error))


def _parse(line: str) -> Any:
    try:
        try:
            record = msgspec.json.decode(line)
        except (msgspec.DecodeError, ValueError):  # The slower parser also takes NaN.
            record = json.loads(line.lstrip("\ufeff"))  # Joined files keep their byte order marks.
    except (ValueError, RecursionError) as error:
        raise ValueError(_reason(error, "Write one record on each line.")) from error
    if len(line) > 2 * DEEPEST_RECORD and _is_too_deep(record):
        raise ValueError(_TOO_DEEP)
    return record


def _reason(error: Exception, remedy: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
        return f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}). {remedy}".strip()
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number in it is too long."


def _is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(DEEPEST_RECORD + 1):
        nests = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not nests:
            return False
        level = list(itertools.chain.from_iterable(nests))
    return True


def read_json(stream: TextIO, faults: Faults) -> Records:
    """The elements of an array. Further arrays, and values outside any, may follow it."""
    text, number = _Buffer(stream), 1
    try:
        for record in _elements(text):
            if _is_too_deep(record):
                faults.bad_record(number, _TOO_DEEP)
            else:
                yield number, record
            number += 1
    except _TooLargeError:
        faults.damage(number, TOO_LARGE)
    except (ValueError, RecursionError) as error:
        faults.damage(number, _reason(error, ""))


def _elements(text: "_Buffer") -> Iterator[Any]:
    while text.peek():
        if not text.take("["):
            yield text.value()
        elif not text.take("]"):
            yield text.value()
            while not text.take("]"):
                if not text.take(","):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text.text, text.at)
                yield text.value()


class _TooLargeError(Exception):
    pass


class _Buffer:
    """Holds as much of a stream as the value at its front needs."""

    def __init__(self, stream: TextIO) -> None:
        self.text, self.at = "", 0
        self._stream, self._decode = stream, json.JSONDecoder().raw_decode

    def peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            self.at = space.end() if space else self.at
            if self.at < len(self.text) or not self._grow():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            # A number, an escape or a word such as -Infinity may be cut by the buffer's end.
            near_end = len(self.text) - 16
            try:
                value, end = self._decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if (error.pos < near_end and "Unterminated" not in error.msg) or not self._grow():
                    raise
                continue
            if end - self.at > LARGEST_RECORD:
                raise _TooLargeError
            if end < near_end or not self._grow():
                self.at = end
                return value

    def _grow(self) -> bool:
        held = len(self.text) - self.at
        if held > LARGEST_RECORD + 16:
            raise _TooLargeError
        if more := self._stream.read(max(_BLOCK, min(held, LARGEST_RECORD - held))):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
