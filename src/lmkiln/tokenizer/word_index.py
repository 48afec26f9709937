"""Finds words among millions, with no Python object for each: sorted hashes over one text."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray
from pyarrow import compute

from lmkiln.cache import cache_folder
from lmkiln.files import atomic

_BLOCK = 2**20  # Words.
WORTH_CACHING = 2**22  # Bytes.
_ARRAYS = "offsets", "hashes", "numbers", "repeated"
_FIRST_BYTES = np.array([256**count - 1 for count in range(9)], dtype=np.uint64)

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Lines:
    """Words as UTF-8, each followed by a line end."""

    text: bytes
    offsets: Numbers

    @classmethod
    def split(cls, text: bytes) -> "Lines":
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
        return cls(text, np.concatenate([[0], ends + 1]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def word(self, number: int) -> str:
        return self.text[self.offsets[number] : self.offsets[number + 1] - 1].decode()

    def take(self, numbers: NDArray[Any]) -> "Lines":
        return Lines.split(arrow_text(self.arrow().take(numbers)))

    def arrow(self) -> Any:
        """A view. Its strings have their line ends."""
        buffers = pa.py_buffer(self.offsets), pa.py_buffer(self.text)
        return pa.LargeStringArray.from_buffers(len(self), *buffers)

    def hashes(self) -> NDArray[np.uint64]:
        found = np.zeros(len(self), dtype=np.uint64)
        for first in range(0, len(self), _BLOCK):
            offsets = self.offsets[first : first + _BLOCK + 1]
            text = self.text[offsets[0] : offsets[-1]] + bytes(8)
            eights: NDArray[np.uint64] = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
            starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
            words = first + np.arange(len(left))
            while len(words):  # Each round takes in 8 more bytes of every word that has them.
                bits = found[words] ^ (eights[starts] & _FIRST_BYTES[left.clip(max=8)])
                bits *= np.uint64(0x9E3779B97F4A7C15)
                found[words] = bits ^ (bits >> np.uint64(29))
                longer = left > 8
                words, starts, left = words[longer], starts[longer] + 8, left[longer] - 8
        return found


def joined(words: Iterable[str]) -> bytes:
    """The text of `Lines`."""
    return "\n".join([*words, ""]).encode()


def arrow_text(lines: Any) -> bytes:
    """The same, from an Arrow array of large strings that have their line ends."""
    if not len(lines):
        return b""
    _, offsets, text = lines.buffers()
    start, end = np.frombuffer(offsets, np.int64)[[lines.offset, lines.offset + len(lines)]]
    return bytes(text[start:end].to_pybytes())


def with_line_ends(words: Any) -> Any:
    end, nothing = (pa.scalar(text, pa.large_string()) for text in ("\n", ""))
    return compute.binary_join_element_wise(words, end, nothing)


class WordIndex:
    """A word that is listed twice is found on its last line. A large index is cached."""

    repeated: Numbers  # The lines that a later one repeats.
    _hashes: NDArray[np.uint64]  # Sorted.
    _numbers: NDArray[np.uint32]  # The line of each hash.

    def __init__(self, text: bytes) -> None:
        self.digest = xxhash.xxh3_128_hexdigest(text)
        folder = cache_folder(self.digest) / "index"
        try:
            arrays = [np.asarray(np.load(folder / f"{name}.npy", "r")) for name in _ARRAYS]
        except (OSError, ValueError, EOFError):
            self._build(text)
            if len(text) >= WORTH_CACHING:
                self._keep(folder)
        else:
            offsets, self._hashes, self._numbers, self.repeated = arrays
            self.lines = Lines(text, offsets)

    def find(self, words: Lines) -> Numbers:
        """The line of each, or -1."""
        hashes, found = words.hashes(), np.full(len(words), -1)
        asked, places = np.arange(len(words)), self._hashes.searchsorted(hashes)
        while len(asked):  # Different words can have one hash, so the words themselves decide.
            inside = places < len(self._hashes)
            inside[inside] = self._hashes[places[inside]] == hashes[asked[inside]]
            asked, places = asked[inside], places[inside]
            numbers = self._numbers[places]
            equal = compute.equal(self.lines.arrow().take(numbers), words.arrow().take(asked))
            same = equal.to_numpy(zero_copy_only=False)
            found[asked[same]] = numbers[same]
            asked, places = asked[~same], places[~same] + 1
        return found

    def _build(self, text: bytes) -> None:
        self.lines = Lines.split(text)
        backwards = self.lines.hashes()[::-1]
        order = backwards.argsort(kind="stable")
        self._hashes, self._numbers = backwards[order], (len(order) - 1 - order).astype(np.uint32)
        doubtful = np.sort(self._numbers[1:][self._hashes[1:] == self._hashes[:-1]])
        self.repeated = doubtful[self.find(self.lines.take(doubtful)) != doubtful].astype(np.int64)

    def _keep(self, folder: Path) -> None:
        arrays: list[Any] = [self.lines.offsets, self._hashes, self._numbers, self.repeated]
        with suppress(OSError):  # It can be built again.
            folder.mkdir(parents=True, exist_ok=True)
            for name, array in zip(_ARRAYS, arrays, strict=True):
                with atomic(folder / f"{name}.npy") as draft, draft.open("wb") as stream:
                    np.save(stream, array)
