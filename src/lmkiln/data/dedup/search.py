"""Finds the texts that duplicate an earlier one.

Equal digests give the exact duplicates. Among the rest, a text's candidates are the first text in
each of its LSH buckets, so it has at most one a band however many share a bucket. It is then
compared with the candidates themselves, and only with those that stay, so duplicates form no chain.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from lmkiln.data.dedup.external_sort import ExternalSort
from lmkiln.data.dedup.minhash import BANDS, Shingles, band_keys, signatures
from lmkiln.data.dedup.spool import PIECE, Entry, Spool
from lmkiln.data.split.fingerprints import Hashes

THRESHOLD = 0.7  # The least Jaccard similarity of near duplicates.

_PASSAGE = 48  # Bytes, or about 10 words. Fewer new ones in a row are an edit.
_BATCH = 2**12  # Numbers that are Python's objects at one time.

Keyed = tuple[Hashes, Hashes]  # Keys, and the number of the text that has each.


def find_duplicates(
    spool: Spool, digests: Iterable[int], own_text: Callable[[int], float], folder: Path
) -> Iterator[int]:
    """Their numbers, in order. Going through `digests`, one for each text, fills the `spool`.

    A text of some length stays if it has `own_text(length)` bytes in passages that are new.
    """
    for number, firsts in _repeats(_numbered(iter(digests)), folder):
        spool.mark_duplicate(number, min(firsts))

    @functools.lru_cache(maxsize=2 * BANDS)
    def shingles(entry: Entry) -> Shingles | None:
        return Shingles.of(spool.pieces(entry), entry.length)

    def is_near(entry: Entry, earlier: Entry) -> bool:
        if max(entry.length, earlier.length) > 2 * min(entry.length, earlier.length):
            return False
        own, others = shingles(entry), shingles(earlier)
        if own is None or others is None or own.jaccard(others) < THRESHOLD:
            return False
        enough, gaps = own_text(entry.length), own.gaps(others, entry.length)
        shortest = min(enough, max(_PASSAGE, entry.length / 1000))  # Sampling leaves gaps too.
        return bool(gaps[gaps >= shortest].sum() < enough)

    for number, firsts in _repeats(_bands(spool), folder):
        entry = spool[number]
        for original in sorted({spool[first].original for first in firsts}):
            if is_near(entry, spool[original]):
                spool.mark_duplicate(number, original)
                break
    return (number for number, entry in spool if entry.original != number)


def _numbered(digests: Iterator[int]) -> Iterator[Keyed]:
    start = 0
    while len(keys := np.fromiter(itertools.islice(digests, _BATCH), np.uint64)):
        yield keys, np.arange(start, start + len(keys), dtype=np.uint64)
        start += len(keys)


def _bands(spool: Spool) -> Iterator[Keyed]:
    for entries in _batches(spool):
        if entries[0].length > PIECE:
            pieces = (signatures([piece]) for piece in spool.pieces(entries[0]))
            least = functools.reduce(np.minimum, pieces)
        else:
            least = signatures([piece for entry in entries for piece in spool.pieces(entry)])
        groups = np.array([entry.group for entry in entries], np.uint64)
        numbers = np.array([entry.original for entry in entries], np.uint64)
        yield band_keys(least, groups).ravel(), numbers.repeat(BANDS)


def _batches(spool: Spool) -> Iterator[list[Entry]]:
    """The texts that are no exact duplicates: a long one, or as many as fill a piece."""
    batch: list[Entry] = []
    length = 0
    for number, entry in spool:
        if entry.length and entry.original == number:
            if batch and length + entry.length > PIECE:
                yield batch
                batch, length = [], 0
            batch.append(entry)
            length += entry.length
    if batch:
        yield batch


def _repeats(keyed: Iterable[Keyed], folder: Path) -> Iterator[tuple[int, set[int]]]:
    """In order, each text that shares a key with earlier ones, and the first text with each key."""
    with ExternalSort(folder) as by_number:
        with ExternalSort(folder) as by_key:
            for keys, numbers in keyed:
                by_key.add(keys, numbers)
            last = np.empty((0, 2), np.uint64)  # The first row of the last block's last key.
            for block in by_key.blocks():
                keys, numbers = np.concatenate([last, block]).T
                begins = np.append(True, keys[1:] != keys[:-1])
                firsts = numbers[begins][begins.cumsum() - 1]
                is_later = numbers != firsts
                by_number.add(numbers[is_later], firsts[is_later])
                last = np.array([[keys[-1], firsts[-1]]])
        rows = (
            row
            for block in by_number.blocks()
            for start in range(0, len(block), _BATCH)
            for row in block[start : start + _BATCH].tolist()
        )
        for number, own in itertools.groupby(rows, operator.itemgetter(0)):
            yield number, {first for _, first in own}
