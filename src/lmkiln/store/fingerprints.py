"""Hashes of windows of text, ids or words, by which copies are found.

Windows are sampled by their own content (Manber, 1994), so two copies have the same ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmkiln.vocab.word_index import Lines

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.int64]

_SHINGLE, _PASSAGE = 24, 96  # Letters, without white space: about 5 words, and about 20.
_WIDE = 0x2E80  # From the CJK blocks on, a symbol says as much as three letters.
_GRAM = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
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


def folded(text: str) -> str:
    """The same for copies that differ in case or spacing."""
    return "".join(text.casefold().split())


def windows(symbols: Hashes, lengths: Numbers) -> tuple[Marks, Marks]:
    """Of texts laid end to end: a shingle for every fourth place, and a passage for every 16th.

    Unrelated texts share a shingle now and then, and a passage only where one copies the other.
    """
    if len(symbols) < _GRAM:
        return NO_MARKS, NO_MARKS
    pairs = symbols[:-1] * _MULTIPLIER
    pairs += symbols[1:]
    grams = _mixed(pairs[:-2] * np.uint64(0xBF58476D1CE4E5B9) + pairs[2:])
    totals = np.zeros(len(grams) + 1, dtype=np.uint64)  # A window's hash is the sum of its grams'.
    np.cumsum(grams, out=totals[1:])
    places = np.flatnonzero(grams < np.uint64(2**62))
    ends = np.cumsum(lengths)
    owners = np.repeat(np.arange(len(ends)), np.diff(places.searchsorted(ends), prepend=0))

    def marks(places: Numbers, owners: Numbers, length: int) -> Marks:
        stops = places + np.where(symbols[places] < _WIDE, length, length // 3)
        inside = np.flatnonzero(stops <= ends[owners])
        places, stops, owners = places[inside], stops[inside], owners[inside]
        hashes = totals[stops - (_GRAM - 1)] - totals[places]
        return Marks(hashes, owners, places - (ends - lengths)[owners])

    fewer = np.flatnonzero(grams[places] < np.uint64(2**60))
    return marks(places, owners, _SHINGLE), marks(places[fewer], owners[fewer], _PASSAGE)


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
    return owners, np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]


def word_grams(words: Hashes, places: Numbers, before: Numbers, size: int) -> Hashes:
    """Of the word at each place with those `before` it, but of no more than `size` words."""
    hashes = words[places]
    for back in range(1, size):
        hashes *= _MULTIPLIER
        hashes += words.take(places - back, mode="clip") * (before >= back)
    return _mixed(hashes)


def _mixed(bits: Hashes) -> Hashes:
    """In place."""
    bits *= _MULTIPLIER
    bits ^= bits >> np.uint64(29)
    bits *= _MULTIPLIER
    return bits
