"""Pairs the functions of two binaries one to one, by the surest evidence first.

As in BinDiff (Dullien and Rolles, 2005), a pair is evidence for pairs among its callers, its
callees and the functions beside it.
"""

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

import numpy as np

from lmkiln.asm.calibration import Vectors
from lmkiln.asm.diff.bodies import Body
from lmkiln.asm.diff.similarity import Similarity
from lmkiln.asm.matching import source_name

_NEAREST = 4  # So many candidates are kept for each function.
_BLOCK_SCORES = 2**22
_MOST_PROPOSALS = 64  # A pair with more combinations of callers, or of callees, says little.
_NEIGHBOURHOOD = 2  # A pair that another proposes is held to the threshold of a pool of this size.
_BONUS, _MOST_BONUSES = 0.1, 3  # Each proposal moves a pair up the queue by so much of a cosine.

Evidence = Literal["name", "code", "cosine", "mnemonics"]

_NAME_KEYS: list[Callable[[Body], Hashable]] = [
    lambda x: (PurePath(x.function.file).name, x.function.unit, x.function.name),
    lambda x: (x.function.unit, x.function.name),
    lambda x: x.function.name,
    lambda x: source_name(x.function.name),
]


class Pair(NamedTuple):
    old: int
    new: int
    paired_by: Evidence
    score: float | None = None  # The cosine, if that is what paired them.


class _Side:
    """One binary's functions, by their positions."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        self.bodies = bodies
        self.pairs: dict[int, Pair] = {}
        self.callers: list[list[int]] = [[] for _ in bodies]
        for number, body in enumerate(bodies):
            for callee in dict.fromkeys(body.callees):
                self.callers[callee].append(number)

    def unpaired(self, numbers: Iterable[int] | None = None) -> list[int]:
        among = range(len(self.bodies)) if numbers is None else dict.fromkeys(numbers)
        return [n for n in among if n not in self.pairs and 0 <= n < len(self.bodies)]

    def relatives(self, number: int) -> list[list[int]]:
        kinds = [number - 1], [number + 1], self.bodies[number].callees, self.callers[number]
        return [self.unpaired(numbers) for numbers in kinds]

    def grouped(self, key: Callable[[Body], Hashable]) -> dict[Hashable, list[int]]:
        groups = defaultdict(list)
        for number in self.unpaired():
            if (value := key(self.bodies[number])) is not None:
                groups[value].append(number)
        return groups


class Pairing:
    """Functions of under `min_instructions` are too alike to be paired by similarity alone."""

    def __init__(self, old: Sequence[Body], new: Sequence[Body], min_instructions: int) -> None:
        self._old, self._new = _Side(old), _Side(new)
        self._min_instructions = min_instructions

    def pairs(self, similarity: Similarity) -> list[Pair]:
        for key in _NAME_KEYS:
            self._pair_by_name(key)
        self._pair_unique_code()
        self._pair_best_first(similarity)
        self._pair_remaining_copies()
        self._pair_edited_operands()
        return list(self._new.pairs.values())

    def _add(self, pair: Pair) -> None:
        self._old.pairs[pair.old] = self._new.pairs[pair.new] = pair

    def _groups(self, key: Callable[[Body], Hashable]) -> list[tuple[list[int], list[int]]]:
        old, new = self._old.grouped(key), self._new.grouped(key)
        return [(numbers, new[value]) for value, numbers in old.items() if value in new]

    def _pair_by_name(self, key: Callable[[Body], Hashable]) -> None:
        for olds, news in self._groups(lambda x: key(x) if x.is_named else None):
            if len(olds) == len(news) == 1:
                self._add(Pair(olds[0], news[0], "name"))

    def _pair_unique_code(self) -> None:
        for olds, news in self._groups(lambda x: x.code):
            if len(olds) == len(news) == 1 and self._may_pair(olds[0], news[0]):
                self._add(Pair(olds[0], news[0], "code"))

    def _pair_remaining_copies(self) -> None:
        """Nothing tells them apart but their order."""
        for olds, news in self._groups(lambda x: x.code):
            for old, new in zip(olds, news, strict=False):
                if self._may_pair(old, new):
                    self._add(Pair(old, new, "code"))

    def _pair_edited_operands(self) -> None:
        """In a short function, one constant or string may be most of what similarity sees."""
        waiting = deque(self._new.pairs.values())
        while waiting:
            for old, new in self._proposals(waiting.popleft()):
                first, second = self._old.bodies[old].mnemonics, self._new.bodies[new].mnemonics
                is_free = old not in self._old.pairs and new not in self._new.pairs
                if is_free and first and first == second and self._may_pair(old, new):
                    waiting.append(Pair(old, new, "mnemonics"))
                    self._add(waiting[-1])

    def _may_pair(self, old: int, new: int) -> bool:
        """Two names are of two functions, unless the same code, and enough of it, has both."""
        first, second = self._old.bodies[old], self._new.bodies[new]
        names = {source_name(x.function.name) or x.function.name for x in (first, second)}
        if not (first.is_named and second.is_named) or len(names) == 1:
            return True
        return first.code == second.code and first.instructions >= self._min_instructions

    def _pair_best_first(self, similarity: Similarity) -> None:
        olds, news = self._old.unpaired(), self._new.unpaired()
        if not (olds and news):
            return
        old_vectors = similarity.embed([self._old.bodies[n].function for n in olds])
        new_vectors = similarity.embed([self._new.bodies[n].function for n in news])
        old_rows = {number: row for row, number in enumerate(olds)}
        new_rows = {number: row for row, number in enumerate(news)}
        proposals = Counter[tuple[int, int]]()
        queue: list[tuple[float, bool, int, int, float]] = []

        def offer(old: int, new: int, threshold: float) -> None:
            is_same = self._old.bodies[old].code == self._new.bodies[new].code
            score = min(1.0, float(old_vectors[old_rows[old]] @ new_vectors[new_rows[new]]))
            if (is_same or score >= threshold) and self._may_pair(old, new):
                bonuses = min(_MOST_BONUSES, proposals[old, new]) + 2 * is_same
                heapq.heappush(queue, (-score - _BONUS * bonuses, not is_same, old, new, score))

        def propose_around(pair: Pair) -> None:
            for old, new in self._proposals(pair):
                proposals[old, new] += 1
                offer(old, new, among_neighbours)

        among_neighbours = similarity.threshold(_NEIGHBOURHOOD)
        among_all = similarity.threshold(max(len(olds), len(news), 2 * _NEIGHBOURHOOD))
        for old_row, new_row in _candidates(old_vectors, new_vectors, among_all):
            old, new = olds[old_row], news[new_row]
            shorter = min(self._old.bodies[old].instructions, self._new.bodies[new].instructions)
            if shorter >= self._min_instructions:
                offer(old, new, among_all)
        for pair in list(self._new.pairs.values()):
            propose_around(pair)
        while queue:
            _, differs, old, new, score = heapq.heappop(queue)
            if old not in self._old.pairs and new not in self._new.pairs:
                pair = Pair(old, new, "cosine", score) if differs else Pair(old, new, "code")
                self._add(pair)
                propose_around(pair)

    def _proposals(self, pair: Pair) -> Iterator[tuple[int, int]]:
        first, second = self._old.bodies[pair.old], self._new.bodies[pair.new]
        if first.code == second.code:  # Then their callees come in the same order.
            for old, new in dict.fromkeys(zip(first.callees, second.callees, strict=True)):
                if old not in self._old.pairs and new not in self._new.pairs:
                    yield old, new
        kinds = zip(self._old.relatives(pair.old), self._new.relatives(pair.new), strict=True)
        for olds, news in kinds:
            if len(olds) * len(news) <= _MOST_PROPOSALS:
                yield from itertools.product(olds, news)


def _candidates(old: Vectors, new: Vectors, threshold: float) -> set[tuple[int, int]]:
    """The pairs of rows in which one is among the other's nearest."""
    backward = _nearest(new, old, threshold)
    return {*_nearest(old, new, threshold), *((second, first) for first, second in backward)}


def _nearest(queries: Vectors, pool: Vectors, threshold: float) -> Iterator[tuple[int, int]]:
    count, step = min(_NEAREST, len(pool)), max(1, _BLOCK_SCORES // len(pool))
    for start in range(0, len(queries), step):
        scores = queries[start : start + step] @ pool.T
        nearest = np.argpartition(scores, -count, axis=1)[:, -count:]
        rows, ranks = np.nonzero(np.take_along_axis(scores, nearest, 1) >= threshold)
        yield from zip((rows + start).tolist(), nearest[rows, ranks].tolist(), strict=True)
