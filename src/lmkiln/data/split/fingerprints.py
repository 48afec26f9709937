"""Hashes of windows of text, ids or words, by which copies are found.

Windows are sampled by their own content (Manber, 1994), so two copies have the same ones.
"""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmkiln.tokenizer.word_index import Lines

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.int64]

_SHINGLE, _PASSAGE = 24, 96  # Bytes, without white space: about 5 words, and about 20.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_WEIGHTS = np.cumprod(np.full(_PASSAGE // 8, _MULTIPLIER))
_SPACES = string.whitespace.encode()
_UNSEEN = _SPACES.replace(b"\n", b"") + b".,;:!?"
# In UTF-8, these begin the other letters that may be capitals, and the other spaces.
_LEADS, _FLAG = bytes([*range(0xC4, 0xD7), 0xE1, 0xE3, 0xEF]), b"\xff"
_LATIN_CAPITAL, _NO_BREAK_SPACE = re.compile(rb"\xc3[\x80-\x9f]"), b"\xc2\xa0"
_LOWER_AND_FLAG = bytes.maketrans(_LEADS, _FLAG * len(_LEADS)).lower()
_TO_LINE_ENDS = bytes.maketrans(b" \t\r#|,;", b"\n" * 7)


class Marks(NamedTuple):
    hashes: Hashes
    owners: Numbers  # Which of the texts each is in.
    offsets: Numbers  # And where.

    def take(self, wanted: NDArray[np.bool_] | Numbers) -> "Marks":
        return Marks(self.hashes[wanted], self.owners[wanted], self.offsets[wanted])

    @staticmethod
    def joined(parts: Sequence["Marks"]) -> "Marks":
        return Marks(*map(np.concatenate, zip(NO_MARKS, *parts, strict=True)))

    @staticmethod
    def one_each(hashes: Hashes) -> "Marks":
        return Marks(hashes, np.arange(len(hashes)), np.zeros(len(hashes), dtype=np.int64))


NO_MARKS = Marks.one_each(np.empty(0, dtype=np.uint64))


def folded(text: str) -> bytes:
    """The same for copies that differ in case or spacing."""
    return _folded(text, _SPACES)


def folded_lines(text: str) -> bytes:
    """Without punctuation too, but with line ends."""
    return _folded(text, _UNSEEN)


def _folded(text: str, deleted: bytes) -> bytes:
    data = text.encode().translate(_LOWER_AND_FLAG, deleted)
    if data.isascii() or not (_FLAG in data or _LATIN_CAPITAL.search(data)):
        return data.replace(_NO_BREAK_SPACE, b"")  # Unicode's folding is several times slower.
    text = text.casefold().replace("\xa0", "").replace("\u3000", "")
    return text.encode().translate(None, deleted)


def windows(data: bytes, lengths: Numbers) -> tuple[Marks, Marks]:
    """Of texts laid end to end: a shingle for every fourth byte, and a passage for every 16th.

    Unrelated texts share a shingle now and then, and a passage only where one copies the other.
    """
    ends = np.cumsum(lengths)
    lots = sliding(data, "<u4") * np.uint32(0x9E3779B1)

    def marks(length: int, every: int) -> Marks:
        indices = np.flatnonzero(lots < np.uint32(2**32 // every))
        firsts = indices.searchsorted(ends - lengths)
        counts = (indices.searchsorted(ends - length, "right") - firsts).clip(min=0)
        owners, numbers = word_places(counts)
        indices = indices[firsts[owners] + numbers]
        words = sliding(data, f"V{length}")[indices].view("<u8").reshape(-1, length // 8)
        hashes = mixed(words @ _WEIGHTS[: length // 8])
        return Marks(hashes, owners, indices - (ends - lengths)[owners])

    return marks(_SHINGLE, 4), marks(_PASSAGE, 16)


def sliding(data: bytes, kind: str) -> NDArray[Any]:
    """The value that begins at each byte."""
    count = max(0, len(data) + 1 - np.dtype(kind).itemsize)
    return np.ndarray(count, kind, data, strides=1)


def word_hashes(texts: Sequence[bytes]) -> tuple[Hashes, Numbers]:
    """Of all their words in turn, and how many each has. Any usual separator ends a word."""
    lines = Lines.split(b"\n".join([*texts, b""]).translate(_TO_LINE_ENDS))
    real = np.flatnonzero(np.diff(lines.offsets) > 1)
    ends = np.cumsum([len(text) + 1 for text in texts])
    counts = np.diff(lines.offsets[real].searchsorted(ends), prepend=0)
    return lines.hashes()[real], counts


def word_places(lengths: Numbers) -> tuple[Numbers, Numbers]:
    """For each word of texts laid end to end: which text it is in, and where in that."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def word_grams(words: Hashes, indices: Numbers, counts: Numbers) -> Hashes:
    """Of the `counts` words that end at each index."""
    powers = np.cumprod(np.full(len(words), _MULTIPLIER))
    inverses = np.cumprod(np.full(len(words), pow(int(_MULTIPLIER), -1, 2**64), dtype=np.uint64))
    totals = np.append(np.uint64(0), np.cumsum(words * powers))
    return mixed((totals[indices + 1] - totals[indices + 1 - counts]) * inverses[indices])


def mixed(bits: Hashes) -> Hashes:
    """In place."""
    bits *= _MULTIPLIER
    bits ^= bits >> np.uint64(29)
    bits *= _MULTIPLIER
    return bits
