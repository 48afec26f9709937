"""A sample of the fingerprints of what a run trains on, by which `eval` recognises that text.

It stays in the run folder or the store, and never goes into a model's folder: whoever has it can
test whether a text was trained on.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from lmkiln.data.split.fingerprints import Hashes, Marks, Numbers
from lmkiln.data.split.overlap import fraction_of
from lmkiln.data.split.row_shape import RowShape
from lmkiln.data.split.units import BLOCK, Prints, Units
from lmkiln.errors import UserError
from lmkiln.files import atomic, check_format

SEEN = "seen.msgpack"
FORMAT = 1  # It covers the way that fingerprints are made.

_MOST = 2**19  # 4 MiB, which is all the passages of 10 MB of text.

Fractions = NDArray[np.float64]


@dataclass(frozen=True)
class Seen:
    hashes: bytes = b""  # Sorted, as little-endian uint64.
    density: float = 1.0  # It has all the hashes in this lowest fraction of their range.
    shape: RowShape = field(default_factory=RowShape)
    block: int = BLOCK  # Text is cut alike, or windows across the cuts would seem new.
    format: int = FORMAT

    @property
    def array(self) -> Hashes:
        return np.frombuffer(self.hashes, dtype="<u8")

    def fraction(self, batches: Iterable[Units]) -> float | None:
        """How much of the units' size it has seen. None where they are too few to tell."""
        seen = tested = 0.0
        for units in batches if self.hashes else ():
            prints, sizes = units.prints(), np.diff(units.spans)[:, 0]
            probes = prints.probes._replace(offsets=np.ones_like(prints.probes.offsets))
            by_probe, sampled = self._fractions(probes, len(sizes))
            by_line, lines_sampled = self._fractions(prints.lines, len(sizes))
            weights = sizes * np.maximum(sampled, lines_sampled)
            seen += float(weights @ np.maximum(by_probe, by_line))
            tested += float(weights.sum())
        return seen / tested if tested else None

    def lookup(self, hashes: Hashes) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Whether each lies in the range that is sampled, and whether it has been seen."""
        if not len(known := self.array):
            return np.zeros(len(hashes), dtype=bool), np.zeros(len(hashes), dtype=bool)
        is_seen = known.take(known.searchsorted(hashes), mode="clip") == hashes
        return fraction_of(hashes) < self.density, is_seen

    def _fractions(self, marks: Marks, count: int) -> tuple[Fractions, Fractions]:
        """For each unit: of its sampled marks, those seen; and of all its marks, those sampled.

        The marks' offsets are their weights.
        """
        is_sampled, is_seen = self.lookup(marks.hashes)
        seen, sampled, whole = (
            np.bincount(marks.owners, marks.offsets * counted, count)
            for counted in (is_seen, is_sampled, 1)
        )
        return seen / sampled.clip(min=1), sampled / whole.clip(min=1)

    def union(self, other: "Seen") -> "Seen":
        hashes, density = np.union1d(self.array, other.array), min(self.density, other.density)
        while len(hashes := hashes[fraction_of(hashes) < density]) > _MOST:
            density /= 2
        return Seen(
            hashes.astype("<u8").tobytes(), density, self.shape, min(self.block, other.block)
        )

    def save(self, folder: Path) -> None:
        with atomic(folder / SEEN) as draft:
            draft.write_bytes(msgspec.msgpack.encode(self))


def read_seen(folder: Path) -> Seen | None:
    if not (path := folder / SEEN).is_file():
        return None
    try:
        seen = msgspec.msgpack.decode(path.read_bytes(), type=Seen)
    except msgspec.DecodeError as error:
        raise UserError(f"{path}: damaged ({error}). Remove it.") from error
    check_format(path, seen.format, FORMAT)
    return seen


class Sampler:
    """Keeps the lowest hashes of a corpus's passages, each with an offset where it is found."""

    def __init__(self) -> None:
        self.density = 1.0
        self._hashes: list[Hashes] = [np.empty(0, dtype=np.uint64)]
        self._offsets: list[Numbers] = [np.empty(0, dtype=np.int64)]
        self._count = 0

    @staticmethod
    def marks_of(units: Units, prints: Prints) -> tuple[Hashes, Numbers]:
        passages = Marks.joined([prints.passages, prints.lines])
        return passages.hashes, units.spans[passages.owners, 0]

    def add(self, hashes: Hashes, offsets: Numbers) -> None:
        is_low = fraction_of(hashes) < self.density
        self._hashes.append(hashes[is_low])
        self._offsets.append(offsets[is_low])
        self._count += len(self._hashes[-1])
        if self._count > 2 * _MOST:
            self.settle()

    def settle(self) -> tuple[Hashes, Numbers]:
        hashes = np.concatenate(self._hashes)
        order = hashes.argsort()
        order = order[np.diff(hashes[order], prepend=np.uint64(0)) != 0]
        hashes = hashes[order]
        while (count := int((fraction_of(hashes) < self.density).sum())) > _MOST:
            self.density /= 2
        self._hashes = [hashes[:count]]
        self._offsets = [np.concatenate(self._offsets)[order[:count]]]
        self._count = count
        return self._hashes[0], self._offsets[0]
