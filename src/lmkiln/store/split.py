"""Holds a part of a corpus out for validation. The choice depends on the text alone."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from lmkiln.errors import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import Passage, word_end

Part = Literal["train", "validation"]

# Fewer documents than this would make a poor sample of the corpus, so their ends serve instead.
_ENOUGH_DOCUMENTS = 4


@dataclass(frozen=True)
class Census:
    """What one pass over a corpus finds."""

    characters: int
    bytes: int  # As UTF-8.
    buckets: Counter[int]  # Characters, by a 16-bit hash of their document.


def take_census(corpus: Corpus) -> Census:
    size, buckets = 0, Counter[int]()
    for bucket, passage in _bucketed(corpus):
        buckets[bucket] += len(passage.text)
        size += len(passage.text.encode())
    if not size:
        raise UserError(f"{corpus}: empty, apart from white space.")
    return Census(buckets.total(), size, buckets)


@dataclass(frozen=True)
class Split:
    """Whole documents by their hash, so that copies stay on one side; or else passages' ends."""

    buckets: tuple[int, ...] = ()
    tail: float = 0.0

    def read(self, corpus: Iterable[Passage], part: Part) -> Iterator[Passage]:
        held = set(self.buckets)
        for bucket, passage in _bucketed(corpus):
            if self.tail:
                text, ends_document = passage
                latest = len(text) - int(len(text) * self.tail)
                cut = word_end(text, max(0, latest - 20), latest) if latest < len(text) else latest
                if part == "train":
                    yield Passage(text[:cut], ends_document or cut < len(text))
                elif cut < len(text):
                    yield Passage(text[cut:], ends_document=True)
            elif (bucket in held) == (part == "validation"):
                yield passage


def choose_split(census: Census, share: float | None) -> Split:
    """Holds out `share` of the characters; by default 50·√characters, and at most a tenth."""
    if share is None:
        share = min(0.1, 50 / math.sqrt(census.characters))
    wanted = share * census.characters
    chosen, held = [], 0
    for bucket, characters in sorted(census.buckets.items()):
        if held >= wanted:
            break
        if held + characters <= min(1.25 * wanted, census.characters - 1):
            chosen.append(bucket)
            held += characters
    # Otherwise the few short documents of a corpus of long ones would all be held out.
    eligible = sum(size for size in census.buckets.values() if size <= 1.25 * wanted)
    if (
        len(chosen) >= _ENOUGH_DOCUMENTS
        and held >= 0.75 * wanted
        and 2 * eligible >= census.characters
    ):
        return Split(buckets=tuple(chosen))
    return Split(tail=share)


def _bucketed(corpus: Iterable[Passage]) -> Iterator[tuple[int, Passage]]:
    bucket = None
    for passage in corpus:
        if bucket is None:
            bucket = int.from_bytes(hashlib.sha256(passage.text.encode()).digest()[:2])
        yield bucket, passage
        if passage.ends_document:
            bucket = None
