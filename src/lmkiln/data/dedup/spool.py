"""A corpus's texts on disk, by their numbers, while their duplicates are looked for."""

import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from lmkiln.data.dedup.minhash import SHINGLE

PIECE = 2**17  # Bytes, so that the hashes of a piece stay in the CPU's cache.

_ENTRY = struct.Struct("4Q")
_ORIGINAL = struct.Struct("Q")


class Entry(NamedTuple):
    original: int  # The number of the text that it duplicates, or its own.
    start: int
    length: int
    group: int


class Spool:
    """Its files in `folder` have no names, so the system frees them however the process ends.

    All the texts are written before any is read.
    """

    def __init__(self, folder: Path) -> None:
        self._texts = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._entries = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._count = self._start = self._end = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._texts.close()
        self._entries.close()

    def write(self, text: bytes) -> None:
        self._end += self._texts.write(text)

    def end_text(self, group: int = 0) -> None:
        self._entries.write(_ENTRY.pack(self._count, self._start, self._end - self._start, group))
        self._start = self._end
        self._count += 1

    def __iter__(self) -> Iterator[tuple[int, Entry]]:
        return ((number, self[number]) for number in range(self._count))

    def __getitem__(self, number: int) -> Entry:
        self._entries.seek(number * _ENTRY.size)
        return Entry._make(_ENTRY.unpack(self._entries.read(_ENTRY.size)))

    def mark_duplicate(self, number: int, original: int) -> None:
        self._entries.seek(number * _ENTRY.size)
        self._entries.write(_ORIGINAL.pack(original))

    def pieces(self, entry: Entry) -> Iterator[bytes]:
        """They overlap, so that each shingle is in exactly one."""
        for offset in range(0, entry.length - SHINGLE + 1, PIECE):
            self._texts.seek(entry.start + offset)
            yield self._texts.read(min(PIECE + SHINGLE - 1, entry.length - offset))
