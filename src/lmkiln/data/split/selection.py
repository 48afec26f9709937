"""The held-out split, for documents, rows and functions alike.

A unit is a candidate for validation if the hash of its key falls below the fraction to hold out.
That fraction only shrinks as a corpus grows, so what was trained on stays in training. A candidate
whose text recurs elsewhere is trained on. docs/data.md gives the rules in full.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.split.fingerprints import Hashes, Numbers
from lmkiln.data.split.overlap import Candidates, Matches, Overlap, fraction_of
from lmkiln.data.split.seen import Sampler, Seen
from lmkiln.data.split.units import Units
from lmkiln.data.split.workers import Chunks, mapped
from lmkiln.readers.passages import Passage

Part = Literal["train", "validation"]

_MOST_HELD_OUT = 0.1
_ENOUGH_UNIQUE = 0.25  # Where fewer candidates are unique, the corpus repeats itself throughout.


@dataclass(frozen=True)
class Policy:
    """What differs between kinds of data. Sizes are in characters for text, else in records."""

    coefficient: float  # Of a corpus of size N, this times √N is held out.
    least: int  # The size to hold out, however few keys fall low.
    reserve: int  # Candidates of at least this size are examined, to find that much.
    nearness: float  # See Overlap.
    most_recurrences: int
    is_text: bool = False
    drops_copies: bool = True  # Whether training may lose copies of what is held out.
    surplus: int = 1  # Candidates for each that is wanted, so that every stratum has enough.

    def fraction(self, size: int) -> float:
        return min(_MOST_HELD_OUT, self.coefficient / math.sqrt(size))

    def candidate_fraction(self, given: float | None, size: int) -> float:
        return max(self.surplus * (given or self.fraction(size)), self.reserve / size)


TEXT = Policy(50, least=256, reserve=2**17, nearness=1 / 3, most_recurrences=4, is_text=True)
ROWS = Policy(8, least=1, reserve=4096, nearness=0.6, most_recurrences=0)
LABELLED = replace(ROWS, reserve=2**14, surplus=4)
# Only a history's last row is in no other, so more candidates are needed.
HISTORIES = Policy(64, least=1, reserve=2**14, nearness=1, most_recurrences=0, drops_copies=False)
FUNCTIONS = Policy(16, least=2, reserve=2048, nearness=0.6, most_recurrences=64)


class Route(NamedTuple):
    """The split that a piece of a document goes to, and whether its ends are the document's own."""

    part: str
    begins: bool = True
    ends: bool = True
    source: int = 0  # In validation: which input it is of.


@dataclass(frozen=True)
class Split:
    spans: bytes = b""  # Sorted int64 triples: a start, an end, and 1 if held out or 0 if dropped.
    size: int = 0  # Of the corpus.
    units: int = 0
    seen: Seen = field(default_factory=Seen)

    @property
    def _triples(self) -> Numbers:
        return np.frombuffer(self.spans, dtype="<i8").reshape(-1, 3)

    @property
    def held(self) -> int:
        starts, ends, is_held = self._triples.T
        return int((ends - starts) @ is_held)

    @property
    def dropped(self) -> int:
        starts, ends, is_held = self._triples.T
        return int((ends - starts) @ (1 - is_held))

    def with_end_held(self, fraction: float) -> "Split":
        """For a corpus that has no two different units."""
        start = self.size - math.ceil(fraction * self.size)
        return replace(self, spans=np.array([start, self.size, 1], dtype="<i8").tobytes())

    def holding_only_unseen(self, batches: Iterable[Units], seen: Seen) -> "Split":
        """Units of which most has been trained on before are trained on again."""
        triples, known = self._triples, []
        held = triples[triples[:, 2] == 1, 0]
        for units in batches:
            for start in units.spans[np.isin(units.spans[:, 0], held), 0]:
                if (seen.fraction([units.take(units.spans[:, 0] == start)]) or 0) > 0.5:
                    known.append(start)
        return replace(self, spans=triples[~np.isin(triples[:, 0], known)].tobytes())

    def without(self, other: "Split") -> "Split":
        """Also drops all that `other` does, which holds nothing out. Their units may differ."""
        own, dropped = self._triples, other._triples
        following = dropped[:, 1].searchsorted(own[:, 0], side="right")
        is_clear = np.append(dropped[:, 0], self.size)[following] >= own[:, 1]
        triples = np.unique(np.concatenate([own[is_clear], dropped]), axis=0)
        return replace(self, spans=triples.astype("<i8").tobytes())

    def runs(self) -> Iterator[tuple[int, Part | None]]:
        """Where each run of one split ends, and which split that is. None is dropped."""
        position = 0
        for start, end, is_held in map(np.ndarray.tolist, self._triples):
            if start > position:
                yield start, "train"
            yield end, "validation" if is_held else None
            position = end
        yield 2**62, "train"

    def parts(self) -> Iterator[Part | None]:
        """For each record in turn."""
        position = 0
        for end, part in self.runs():
            yield from itertools.repeat(part, end - position)
            position = end


class Router:
    """Is given all the passages of a corpus in turn, and cuts them where the split does."""

    def __init__(self, split: Split) -> None:
        self._runs = split.runs()
        self._end, self._part = next(self._runs)
        self._position, self._begins = 0, True

    def route(self, passage: Passage) -> Iterator[tuple[Route, Passage]]:
        """A piece that is cut off ends its passages, and its route says that this is no ending."""
        content, first = passage.content, self._position
        last = first + len(content)
        while True:
            start, part = self._position, self._part
            self._position = end = min(last, self._end)
            is_cut, ends = end == self._end, end == last and passage.ends_document
            if part:
                piece = Passage(content[start - first : end - first], is_cut or ends)
                yield Route(part, self._begins, ends), piece
            if is_cut or ends:
                self._begins = ends
            if is_cut:
                self._end, self._part = next(self._runs)
            if end == last:
                return


def choose_split(
    read: Callable[[], Iterable[Units] | Chunks],
    given: Iterable[Units] | None,
    policy: Policy,
    fraction: float | None,
    kept: Collection[int] = (),
    strata: Numbers | None = None,
) -> Split:
    """Of the training data, which it may `read` twice. `given` is validation data, and is read
    first. Units that begin at `kept` offsets are never held out. Given the `strata` of all
    records, each stratum has the same fraction held out.
    """
    if given is not None or fraction == 0:
        validation = Candidates(given or (), lambda size: math.inf, samples_probes=policy.is_text)
        return _decontaminate(read(), validation, policy)

    limit = functools.partial(policy.candidate_fraction, fraction)
    candidates = Candidates(read(), limit, samples_probes=policy.is_text)
    overlap, sampler = Overlap(candidates, policy.nearness, policy.most_recurrences), Sampler()
    for found in mapped(functools.partial(_scanned, overlap), read()):
        sampler.add(*found.marks)
        if found.matches:
            overlap.add(found.matches)
    held = dropped = candidates.spans[:0]
    if len(candidates.keys):
        wanted = fraction or policy.fraction(candidates.size)
        held, dropped = _choose(candidates, overlap, policy, wanted, kept, strata)
    return _split(held, dropped, candidates.size, candidates.count, sampler)


class _Scanned(NamedTuple):
    end: int
    units: int
    marks: tuple[Hashes, Numbers]  # For the sampler.
    matches: Matches | None
    equal: Numbers  # The spans of the units that have a candidate's key.


def _scanned(overlap: Overlap, units: Units) -> _Scanned:
    prints = units.prints()
    matches, equal = None, units.spans[:0]
    if len(overlap.keys):
        matches = overlap.matches(units, prints)
        nearest = overlap.keys.take(overlap.keys.searchsorted(units.keys), mode="clip")
        equal = units.spans[nearest == units.keys]
    marks = Sampler.marks_of(units, prints)
    return _Scanned(int(units.spans[-1, 1]), len(units.keys), marks, matches, equal)


def _decontaminate(batches: Iterable[Units] | Chunks, given: Candidates, policy: Policy) -> Split:
    """Drops the training units that overlap the validation data."""
    most_recurrences = policy.most_recurrences if policy.is_text else math.inf
    overlap, sampler = Overlap(given, policy.nearness, most_recurrences), Sampler()
    equal = []
    size = count = 0
    for found in mapped(functools.partial(_scanned, overlap), batches):
        sampler.add(*found.marks)
        if found.matches:
            overlap.add(found.matches)
            equal.append(found.equal)
        size, count = found.end, count + found.units
    dropped = np.concatenate([*equal, overlap.copies().spans])
    return _split(dropped[:0], dropped, size, count, sampler)


def _choose(
    candidates: Candidates,
    overlap: Overlap,
    policy: Policy,
    fraction: float,
    kept: Collection[int],
    strata: Numbers | None,
) -> tuple[Numbers, Numbers]:
    """The spans to hold out, and those to drop. The arrays below have an entry for each key."""
    starts, ends = candidates.spans.T
    key_of = overlap.keys.searchsorted(candidates.keys)
    sizes, counts = np.bincount(key_of, ends - starts), np.bincount(key_of)
    allowed = sizes <= candidates.size / 2
    allowed[key_of[np.isin(starts, list(kept))]] = False
    if policy.is_text:  # A licence has more copies than the text around it.
        allowed &= counts <= np.median(counts)
    ranks, is_unique = fraction_of(overlap.keys), ~overlap.recurs()
    least = min(policy.least, candidates.size // 10) if policy.is_text else policy.least

    def lowest(eligible: NDArray[np.bool_], ranks: NDArray[np.float64]) -> NDArray[np.bool_]:
        if strata is not None:
            own = strata[starts[np.unique(key_of, return_index=True)[1]]]
            ranks = _stratified(ranks, sizes * eligible, own, np.bincount(strata))
        order = np.flatnonzero(eligible)[ranks[eligible].argsort()]
        after = np.cumsum(sizes[order])
        is_wanted = (ranks[order] < fraction) | (after - sizes[order] < least)
        return np.isin(np.arange(len(ranks)), order[is_wanted & (after < candidates.size)])

    if is_unique.mean() >= _ENOUGH_UNIQUE or not policy.drops_copies:
        is_held = lowest(allowed & is_unique, ranks)
        if is_held.any():
            return candidates.spans[is_held[key_of]], candidates.spans[:0]
    # The first of each set of copies decides for it, and the others are dropped with it.
    copies = overlap.copies()
    firsts = starts[np.unique(key_of, return_index=True)[1]]
    is_first = np.ones(len(ranks), dtype=bool)
    is_first[copies.originals[copies.spans[:, 0] < firsts[copies.originals]]] = False
    if is_first.mean() < _ENOUGH_UNIQUE**2:  # A chain of overlapping windows has only one first.
        is_first[:] = True
        ranks = ranks * (1 + np.bincount(copies.originals, minlength=len(ranks)))
    is_held = lowest(allowed & is_first, ranks)
    held = candidates.spans[is_held[key_of]]
    dropped = np.unique(copies.spans[is_held[copies.originals]], axis=0)
    dropped = dropped[~np.isin(dropped[:, 0], held[:, 0])]
    leaves_none = np.diff(held).sum() + np.diff(dropped).sum() >= candidates.size
    return (held[:0], dropped[:0]) if leaves_none else (held, dropped)


def _stratified(
    ranks: NDArray[np.float64], sizes: NDArray[Any], strata: Numbers, totals: Numbers
) -> NDArray[np.float64]:
    """For each key, the fraction of its stratum that ranks before its middle."""
    order = np.lexsort((ranks, strata))
    before = np.cumsum(sizes[order]) - sizes[order]
    before -= before[strata[order].searchsorted(strata[order])]
    fractions = np.empty_like(ranks)
    fractions[order] = (before + sizes[order] / 2) / totals[strata[order]]
    return fractions


def _split(held: Numbers, dropped: Numbers, size: int, count: int, sampler: Sampler) -> Split:
    sides = [np.insert(spans, 2, side, axis=1) for side, spans in enumerate((dropped, held))]
    triples = np.unique(np.concatenate(sides), axis=0)
    hashes, starts = sampler.settle()
    trained = hashes[~np.isin(starts, triples[:, 0])]
    seen = Seen(trained.astype("<u8").tobytes(), sampler.density)
    return Split(triples.astype("<i8").tobytes(), size, count, seen)
