"""Reads JSON of any size a value at a time, with the standard library's parser.

ijson and the other streaming parsers refuse NaN, which Python and pandas write for a missing text.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lmkiln.readers.records import LARGEST_RECORD

_BLOCK = 2**16  # Characters.
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")


class TooLargeError(Exception):
    pass


# What reading may raise.
ERRORS = TooLargeError, ValueError, RecursionError


class JsonStream:
    """Holds as much of a stream as the value at its front needs."""

    def __init__(self, stream: TextIO, start: int = 0) -> None:
        self._text, self._at, self._before = "", 0, 0
        self._stream, self._decode = stream, json.JSONDecoder().raw_decode
        while self._before < start and (passed := stream.read(min(2**20, start - self._before))):
            self._before += len(passed)

    @property
    def position(self) -> int:
        """In characters."""
        return self._before + self._at

    def peek(self) -> str:
        """The next character that is not white space; "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def keys(self) -> Iterator[str]:
        """Enters an object or an array. The caller reads the value after each key, which is "" in
        an array.
        """
        end = "]" if self.take("[") else "}"
        if end == "}":
            self._expect("{")
        while not self.take(end):
            key = str(self.value()) if end == "}" else ""
            if end == "}":
                self._expect(":")
            yield key
            if self.peek() != end:
                self._expect(",")

    def values(self) -> Iterator[Any]:
        """Of an object or an array."""
        return (self.value() for _ in self.keys())

    def value(self) -> Any:
        self.peek()
        while True:
            # A number, an escape or a word such as -Infinity may be cut by the buffer's end.
            near_end = len(self._text) - 16
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if (error.pos < near_end and "Unterminated" not in error.msg) or not self._grow():
                    raise
                continue
            if end - self._at > LARGEST_RECORD:
                raise TooLargeError
            if end < near_end or not self._grow():
                self._at = end
                return value

    def _expect(self, character: str) -> None:
        if not self.take(character):
            raise json.JSONDecodeError(f"Expecting {character!r}", self._text, self._at)

    def _grow(self) -> bool:
        held = len(self._text) - self._at
        if held > LARGEST_RECORD + 16:
            raise TooLargeError
        if more := self._stream.read(max(_BLOCK, min(held, LARGEST_RECORD - held))):
            self._before += self._at
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
