"""Holds a part of a corpus out for validation. The choice depends on the text alone."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lmkiln.readers.passages import Passage, word_end
from lmkiln.store.census import bucket_of

Part = Literal["train", "validation"]

# Fewer documents than this would make a poor sample of the corpus, so their ends serve instead.
_ENOUGH_DOCUMENTS = 4


@dataclass(frozen=True)
class Split:
    """Whole documents by their hash, so that copies stay on one side; or else passages' ends."""

    buckets: tuple[int, ...] = ()
    tail: float = 0.0

    def route(self, corpus: Iterable[Passage]) -> Iterator[tuple[Part, Passage]]:
        held, begins = set(self.buckets), True
        part: Part = "train"
        for passage in corpus:
            if self.tail:
                yield from self._head_and_tail(passage)
                continue
            if begins and held:
                part = "validation" if bucket_of(passage.to_bytes()) in held else "train"
            begins = passage.ends_document
            yield part, passage

    def _head_and_tail(self, passage: Passage) -> Iterator[tuple[Part, Passage]]:
        content = passage.content
        cut = len(content) - int(len(content) * self.tail)
        if cut == len(content):
            yield "train", passage
            return
        if isinstance(content, str):
            cut = word_end(content, max(0, cut - 20), cut)
        yield "train", Passage(content[:cut], ends_document=True)
        yield "validation", Passage(content[cut:], ends_document=True)


def choose_split(lengths: NDArray[np.int64], share: float | None, kept: Collection[int]) -> Split:
    """Holds out `share` of the characters; by default 50·√characters, and at most a tenth.

    `lengths` are by bucket. Those `kept` are not held out whole.
    """
    total = int(lengths.sum())
    if share is None:
        share = min(0.1, 50 / math.sqrt(total))
    wanted = share * total
    chosen, held = [], 0
    for bucket in np.flatnonzero(lengths).tolist():
        if held >= wanted:
            break
        if held + lengths[bucket] <= min(1.25 * wanted, total - 1) and bucket not in kept:
            chosen.append(bucket)
            held += lengths[bucket]
    # Otherwise the few short documents of a corpus of long ones would all be held out.
    eligible = lengths[lengths <= 1.25 * wanted].sum()
    if len(chosen) >= _ENOUGH_DOCUMENTS and held >= 0.75 * wanted and 2 * eligible >= total:
        return Split(buckets=tuple(chosen))
    return Split(tail=share)
