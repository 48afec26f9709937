"""Cuts a long document into blocks, at points that depend on the text there alone.

This is content-defined chunking (Muthitacharoen, Chen and Mazières, 2001). Text that is added
before or after a block leaves the block as it was.
"""

import functools
import itertools
import re

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh32_intdigest

from lmkiln.ops.machine import native_text
from lmkiln.readers.passages import Ids

SPREAD = 4  # A block is at most this many times longer or shorter than the mean.
_SHORTEST_TAIL = 160  # Less has no fingerprint of its own, and joins the block before.
_SAMPLE_LINES, _LONGEST_SENTENCE = 64, 160  # The latter is a mean, in bytes.
_SENTENCE_ENDS = tuple(".!?。！？")

Cuts = tuple[NDArray[np.int64], NDArray[np.bool_]]  # Where a block could end, and should.


def block_ends(content: str | Ids, mean: int) -> list[int]:
    """Blocks of text end at line ends where there are any."""
    find = _text_cuts if isinstance(content, str) else _id_cuts
    cuts, is_chosen = find(content, mean)  # type: ignore[arg-type]
    shortest, longest = mean // SPREAD, mean * SPREAD
    ends = [0]
    for chosen in [*cuts[is_chosen].tolist(), len(content)]:
        while chosen - ends[-1] > longest:
            ends.append(int(cuts[cuts.searchsorted(ends[-1] + longest)]))
        if chosen - ends[-1] >= shortest:
            ends.append(chosen)
    if len(content) - ends[-1] < min(shortest, _SHORTEST_TAIL):
        ends.pop()
    return [*ends[1:], len(content)]


def sentence_ends(text: str) -> list[int]:
    """The line ends of a text of one sentence a line, as its first lines tell. Otherwise none."""
    sample = text[: _SAMPLE_LINES * _LONGEST_SENTENCE].split("\n", _SAMPLE_LINES)[:-1]
    sentences = sum(line.rstrip().endswith(_SENTENCE_ENDS) for line in sample)
    size = sum(len(line.encode()) for line in sample)
    if len(sample) < 16 or sentences < 0.8 * len(sample) or size > _LONGEST_SENTENCE * len(sample):
        return []
    return list(itertools.accumulate(map(len, text.splitlines(keepends=True))))


def _text_cuts(text: str, mean: int) -> Cuts:
    """A line is chosen by its hash, with a probability proportional to its length."""
    if len(text) >= 4 * native_text.WORTHWHILE and (cuts := _native_text_cuts(text, mean)):
        return cuts
    lines = text.splitlines(keepends=True)
    if max(map(len, lines), default=0) > mean:
        phrases = _phrase(mean // 8).findall
        lines = [x for line in lines for x in (phrases(line) if len(line) > mean else (line,))]
    words = list(map(bytes.lower, map(str.encode, map(str.strip, lines))))
    hashes = np.fromiter(map(xxh32_intdigest, words), np.int64, len(words))
    thresholds = np.fromiter(map(len, words), np.int64, len(words)) * (2**32 // mean)
    return np.fromiter(map(len, lines), np.int64, len(lines)).cumsum(), hashes < thresholds


def _native_text_cuts(text: str, mean: int) -> Cuts | None:
    """The same, where no line is longer than `mean`."""
    if not native_text.is_available():
        return None
    data = text.encode()
    ends, is_chosen = np.empty(len(text), dtype=np.int64), np.empty(len(text), dtype=np.bool_)
    count = native_text.call("choose_lines", data, len(data), mean, ends, is_chosen)
    return None if count < 0 else (ends[:count], is_chosen[:count])


@functools.cache
def _phrase(longest: int) -> re.Pattern[str]:
    """Up to the end of a sentence, or else of a word."""
    return re.compile(rf"(?s)(?=.)[^.!?。！？]{{0,{longest}}}+(?:[。！？]|\S{{0,32}}+)")


def _id_cuts(ids: Ids, mean: int) -> Cuts:
    hashes = np.zeros(len(ids), dtype=np.uint32)
    for back in range(min(6, len(ids))):
        hashes[back:] += ids[: len(ids) - back] + np.uint32(1)
        hashes *= np.uint32(0x9E3779B1)
    return np.arange(1, len(ids) + 1), hashes < 2**32 // mean
