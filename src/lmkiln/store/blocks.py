"""Cuts a long document into blocks, at places that depend on the text there alone.

This is content-defined chunking (Muthitacharoen, Chen and Mazières, 2001). Text that is added
before or after a block leaves the block as it was.
"""

import functools
import re
from collections.abc import Iterator

import numpy as np
from xxhash import xxh32_intdigest

from lmkiln.readers.passages import Ids

SPREAD = 4  # A block is at most this many times longer or shorter than the mean.


def block_ends(content: str | Ids, mean: int) -> list[int]:
    """Blocks of text end at line ends where there are any."""
    ends, shortest, longest = [0], mean // SPREAD, mean * SPREAD
    places = _text_places(content, mean) if isinstance(content, str) else _id_places(content, mean)
    for end, is_chosen in places:
        if end - ends[-1] >= (shortest if is_chosen else longest):
            ends.append(end)
    return ends[1:] if ends[-1] == len(content) else [*ends[1:], len(content)]


def _text_places(text: str, mean: int) -> Iterator[tuple[int, bool]]:
    """Where a block could end. A line is chosen by its hash, with odds that follow its length."""
    end, scale = 0, 2**32 // mean
    for line in text.splitlines(keepends=True):
        for piece in (line,) if len(line) <= mean else _phrase(mean // 8).findall(line):
            end += len(piece)
            words = piece.strip()
            yield end, xxh32_intdigest(words.encode()) < len(words) * scale


@functools.cache
def _phrase(longest: int) -> re.Pattern[str]:
    """Up to the end of a sentence, or else of a word."""
    run = f".{{1,{longest}}}"
    return re.compile(rf"(?s){run}?(?:[.!?](?=\s)|[。！？])|{run}(?=\s|\Z)|{run}(?=\W)|{run}")


def _id_places(ids: Ids, mean: int) -> Iterator[tuple[int, bool]]:
    hashes = np.zeros(len(ids), dtype=np.uint32)
    for back in range(min(6, len(ids))):
        hashes[back:] += ids[: len(ids) - back] + np.uint32(1)
        hashes *= np.uint32(0x9E3779B1)
    is_chosen = hashes < 2**32 // mean
    ends = np.union1d(np.flatnonzero(is_chosen), np.arange(mean - 1, len(ids), mean))
    return zip((ends + 1).tolist(), is_chosen[ends].tolist(), strict=True)
