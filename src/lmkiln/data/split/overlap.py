"""Finds the units of a corpus that copy any of a few candidates, in memory that suits the few."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.split.fingerprints import Hashes, Marks, Numbers
from lmkiln.data.split.units import Prints, Units
from lmkiln.data.split.workers import Chunks, mapped

_MOST_MARKS = 2**21  # Beyond these, the candidates' windows are subsampled by their hashes.
_MOST_OWNERS = 8  # What more candidates have is a template or an idiom, and tells of no copy.
_FEWEST_SHINGLES = 4
_DRIFT = 64  # Bytes by which edits may move a near copy against its original.
_MOST_NEAR_COPIES = 64

_Low = tuple[Hashes, Numbers, Marks, Marks]  # Keys, spans, shingles and probes.


def fraction_of(hashes: Hashes) -> NDArray[np.float64]:
    """Uniform from 0 to 1."""
    return hashes / 2.0**64


class Candidates:
    """The units whose keys are low, with their fingerprints.

    `limit` gives the fraction of keys to keep for the size so far, and never rises with it.
    """

    def __init__(
        self, batches: Iterable[Units] | Chunks, limit: Callable[[int], float], samples_probes: bool
    ) -> None:
        self.size = self.count = 0  # Of all the units, kept or not.
        self.density = 1.0  # The fraction of windows that is kept.
        self.keys: Hashes = np.empty(0, dtype=np.uint64)
        self.spans: Numbers = np.empty((0, 2), dtype=np.int64)
        self.shingles = self.probes = Marks.joined([])  # Their owners are keys.
        self._limit, self._samples_probes = limit, samples_probes
        self._waiting: list[_Low] = []
        self._waiting_marks = 0
        for size, count, low in mapped(functools.partial(_low_units, limit), batches):
            self.size = size
            self.count += count
            if low:
                self._add(low)
        if self.count:
            self._settle()

    def _add(self, low: _Low) -> None:
        self._waiting.append(low)
        _, _, shingles, probes = low
        self._waiting_marks += len(shingles.hashes) + len(probes.hashes)
        if self._waiting_marks > max(_MOST_MARKS // 2, len(self.probes.hashes)):
            self._settle()

    def _settle(self) -> None:
        """Merges the waiting units, and drops those whose keys are now above the limit."""
        limit = self._limit(self.size)
        held = self.keys, self.spans, self.shingles, self.probes
        keys, spans, shingles, probes = zip(held, *self._waiting, strict=True)
        self._waiting, self._waiting_marks = [], 0
        wanted = fraction_of(np.concatenate(keys)) < limit
        self.keys, self.spans = np.concatenate(keys)[wanted], np.concatenate(spans)[wanted]
        self.shingles, self.probes = (_distinct(Marks.joined(x), limit) for x in (shingles, probes))
        while (kept := sampled(self.shingles, self.density)).hashes.size > _MOST_MARKS:
            self.density /= 2
        self.shingles = kept
        if self._samples_probes:
            self.probes = sampled(self.probes, self.density)


def sampled(marks: Marks, density: float) -> Marks:
    return marks if density == 1 else marks.take(fraction_of(marks.hashes) < density)


def _low_units(limit: Callable[[int], float], units: Units) -> tuple[int, int, _Low | None]:
    """Where the units end, how many they are, and those whose keys are low."""
    size, count = int(units.spans[-1, 1]), len(units.keys)
    units = units.take(fraction_of(units.keys) < limit(size))
    if not len(units.keys):
        return size, count, None
    prints, owners = units.prints(), units.keys.view(np.int64)
    marks = prints.shingles, Marks.joined([prints.probes, prints.fragments])
    shingles, probes = (x._replace(owners=owners[x.owners]) for x in marks)
    return size, count, (units.keys, units.spans, shingles, probes)


def _distinct(marks: Marks, limit: float) -> Marks:
    """Sorted by hash."""
    marks = marks.take(fraction_of(marks.owners.view(np.uint64)) < limit)
    marks = marks.take(np.lexsort((marks.owners, marks.hashes)))
    is_first = np.ones(len(marks.hashes), dtype=bool)
    is_first[1:] = (np.diff(marks.hashes) != 0) | (np.diff(marks.owners) != 0)
    return marks.take(is_first)


class Copies(NamedTuple):
    """Each is a unit that overlaps a candidate of another key."""

    originals: Numbers  # Indices into `Overlap.keys`.
    spans: Numbers  # [N, 2]


class Matches(NamedTuple):
    """What some units have of the candidates, each with the spans of the units that have it."""

    units: int
    probes: tuple[Numbers, Numbers]
    near: tuple[Numbers, Numbers]


class Overlap:
    """Finds copies of the candidates, as it is given the `matches` of every unit in turn.

    A near copy has `nearness` of its shingles (Broder, 1997), or of the candidate's, in common with
    it. A probe in over `most_recurrences` units is boilerplate: it recurs, but marks no copy.
    """

    def __init__(self, candidates: Candidates, nearness: float, most_recurrences: float) -> None:
        self.keys = np.unique(candidates.keys)
        self._density = candidates.density
        self._nearness = nearness
        self._most_recurrences = most_recurrences
        shingles, probes = (
            marks._replace(owners=self.keys.searchsorted(marks.owners.view(np.uint64)))
            for marks in (candidates.shingles, candidates.probes)
        )
        self._shingle_counts = np.bincount(shingles.owners, minlength=len(self.keys))
        first, stop = (shingles.hashes.searchsorted(shingles.hashes, x) for x in ("left", "right"))
        self._shingles = _MarkIndex(shingles.take(stop - first <= _MOST_OWNERS))
        rank = np.arange(len(probes.hashes)) - probes.hashes.searchsorted(probes.hashes)
        self._probes = _MarkIndex(probes.take(rank < _MOST_OWNERS))
        self._common = probes.take(rank >= _MOST_OWNERS)
        self._near = _Occurrences.of(len(self.keys), _MOST_NEAR_COPIES)
        self._shared = _Occurrences.of(len(self._probes.marks.hashes), most_recurrences)
        self._units = 0

    def matches(self, units: Units, prints: Prints) -> Matches:
        """It changes nothing, so a copy in another process can find them."""
        found, entries = self._matches(self._probes, prints.passages, units)
        pairs = np.unique(entries * len(units.keys) + found.owners)
        entries, owners = np.divmod(pairs, len(units.keys))
        originals, copies = self._near_copies(sampled(prints.shingles, self._density), units)
        near = originals, units.spans[copies]
        return Matches(len(units.keys), (entries, units.spans[owners]), near)

    def add(self, matches: Matches) -> None:
        self._units += matches.units
        self._shared.add(*matches.probes)
        self._near.add(*matches.near)

    def copies(self) -> Copies:
        """Each pair once. Where a quarter of all units are alike, that is their template."""
        near, near_spans = self._near.found(min(_MOST_NEAR_COPIES, max(2, self._units // 4)))
        entries, shared_spans = self._shared.found(self._most_recurrences)
        originals = np.concatenate([near, self._probes.marks.owners[entries]])
        spans = np.concatenate([near_spans, shared_spans])
        pairs = np.unique(np.column_stack([originals, spans]), axis=0)
        return Copies(pairs[:, 0], pairs[:, 1:])

    def recurs(self) -> NDArray[np.bool_]:
        """For each key, whether a unit of another has any of its text."""
        recurs: NDArray[np.bool_] = self._near.counts > 0
        recurs[self._probes.marks.owners[self._shared.counts > 0]] = True
        recurs[self._common.owners] = True
        return recurs

    def _matches(self, index: "_MarkIndex", marks: Marks, units: Units) -> tuple[Marks, Numbers]:
        indices, entries = index.find(marks.hashes)
        is_other = self.keys[index.marks.owners[entries]] != units.keys[marks.owners[indices]]
        return marks.take(indices[is_other]), entries[is_other]

    def _near_copies(self, shingles: Marks, units: Units) -> tuple[Numbers, Numbers]:
        """Shingles count only where they lie at about one distance from the candidate's."""
        found, entries = self._matches(self._shingles, shingles, units)
        theirs, count = self._shingles.marks.take(entries), len(units.keys)
        pairs, pair_of = np.unique(theirs.owners * count + found.owners, return_inverse=True)
        originals, owners = np.divmod(pairs, count)
        votes = np.zeros(len(pairs), dtype=np.int64)
        for shift in (0, _DRIFT // 2):  # A distance may lie at the edge of one grid's cell.
            cells = (found.offsets - theirs.offsets + shift) // _DRIFT % 2**16
            ballots, counts = np.unique(pair_of * 2**16 + cells, return_counts=True)
            np.maximum.at(votes, ballots >> 16, counts)
        own_counts = np.bincount(shingles.owners, minlength=count)
        fewer = np.minimum(own_counts[owners], self._shingle_counts[originals])
        is_near = votes >= np.maximum(_FEWEST_SHINGLES, self._nearness * fewer)
        return originals[is_near], owners[is_near]


class _MarkIndex:
    """Marks sorted by hash. A bit map turns most misses away, sooner than a search would."""

    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        bits = min(26, len(marks.hashes).bit_length() + 5)
        self._shift = np.uint64(64 - bits)
        self._present = np.zeros(2**bits // 8, dtype=np.uint8)
        np.bitwise_or.at(self._present, *self._bits(marks.hashes))

    def find(self, hashes: Hashes) -> tuple[Numbers, Numbers]:
        """For each match, its index in `hashes` and in `marks`."""
        cells, bits = self._bits(hashes)
        indices = np.flatnonzero(self._present[cells] & bits)
        first = self.marks.hashes.searchsorted(hashes[indices], "left")
        counts = self.marks.hashes.searchsorted(hashes[indices], "right") - first
        entries = np.arange(counts.sum()) + np.repeat(first + counts - np.cumsum(counts), counts)
        return np.repeat(indices, counts), entries

    def _bits(self, hashes: Hashes) -> tuple[Numbers, NDArray[np.uint8]]:
        slots = ((hashes << np.uint64(16)) >> self._shift).view(np.int64)  # Sampling uses the top.
        return slots >> 3, np.uint8(1) << (slots & 7).astype(np.uint8)


@dataclass
class _Occurrences:
    """The spans at which each of some things is found, until it has been found too often."""

    counts: Numbers
    most: float
    _things: list[Numbers]
    _spans: list[Numbers]

    @classmethod
    def of(cls, things: int, most: float) -> "_Occurrences":
        none = np.empty((0, 2), dtype=np.int64)
        return cls(np.zeros(things, dtype=np.int64), most, [none[:, 0]], [none])

    def add(self, things: Numbers, spans: Numbers) -> None:
        np.add.at(self.counts, things, 1)
        if (is_rare := self.counts[things] <= self.most).any():
            self._things.append(things[is_rare])
            self._spans.append(spans[is_rare])

    def found(self, most: float) -> tuple[Numbers, Numbers]:
        things, spans = np.concatenate(self._things), np.concatenate(self._spans)
        is_rare = self.counts[things] <= most
        return things[is_rare], spans[is_rare]
