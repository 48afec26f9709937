"""Memory-mapped files of numbers. Each block is checked against its checksum when first read."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmkiln.errors import UserError

BLOCK_BYTES = 2**16  # Small, so that a random read pages in little more than it needs.

Array = NDArray[Any]
Damaged = Callable[[Path], UserError]  # Makes the error for a file.


def checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sums")


class ChecksummedWriter:
    """Writes a file, and beside it a little-endian XXH3 of each block."""

    def __init__(self, path: Path) -> None:
        self._stream, self._sums = path.open("wb"), checksum_path(path).open("wb")
        self._unsummed = bytearray()

    def write(self, data: bytes) -> None:
        self._stream.write(data)
        self._unsummed += data
        self._sum(len(self._unsummed) // BLOCK_BYTES * BLOCK_BYTES)

    def close(self) -> None:
        with self._stream, self._sums:
            self._sum(len(self._unsummed))

    def _sum(self, size: int) -> None:
        for start in range(0, size, BLOCK_BYTES):
            block = self._unsummed[start : start + BLOCK_BYTES]
            self._sums.write(xxh3_64_intdigest(block).to_bytes(8, "little"))
        del self._unsummed[:size]


class CheckedFile:
    def __init__(self, path: Path, dtype: str, length: int, damaged: Damaged | None) -> None:
        """Without `damaged`, the file has no checksums."""
        self._path, self._damaged = path, damaged
        self.values = _mapped(path, dtype, length)
        self._block = BLOCK_BYTES // self.values.itemsize  # In values.
        blocks = -(-length // self._block) if damaged else 0
        self._sums = _mapped(checksum_path(path), "<u8", blocks) if blocks else np.empty(0)
        self._is_unchecked = np.ones(blocks, dtype=bool)
        self._unchecked = blocks

    def __len__(self) -> int:
        return len(self.values)

    def take(self, positions: NDArray[np.int64]) -> Array:
        if self._unchecked:
            self._check(positions.ravel() // self._block)
        return self.values.take(positions)

    def read(self, start: int, stop: int) -> Array:
        if self._unchecked and start < stop:
            self._check(np.arange(start // self._block, (stop - 1) // self._block + 1))
        return self.values[start:stop]

    def _check(self, blocks: NDArray[np.int64]) -> None:
        for block in np.unique(blocks[self._is_unchecked[blocks]]).tolist():
            data = self.values[block * self._block : (block + 1) * self._block]
            if xxh3_64_intdigest(data.data) != self._sums[block]:
                assert self._damaged
                raise self._damaged(self._path)
            self._is_unchecked[block] = False
            self._unchecked -= 1


class CheckedArray:
    """Files or other arrays laid end to end, or a range of them, with some of NumPy's interface."""

    def __init__(
        self, files: "Sequence[CheckedFile | CheckedArray]", within: range | None = None
    ) -> None:
        self._files = files
        self._starts = [0, *itertools.accumulate(map(len, files))]
        self._within = range(self._starts[-1]) if within is None else within

    def __len__(self) -> int:
        return len(self._within)

    def __getitem__(self, key: Any) -> Any:
        """For a slice without a step, or positions that are not negative."""
        if not isinstance(key, slice):
            return self.take(key)
        wanted = self._within[key]
        pieces = [
            file.read(max(0, wanted.start - start), max(0, min(end, wanted.stop) - start))
            for file, start, end in zip(self._files, self._starts, self._starts[1:], strict=False)
        ]
        return np.concatenate(pieces) if pieces[1:] else pieces[0]

    def read(self, start: int, stop: int) -> Array:
        return np.asarray(self[start:stop])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def take(self, positions: Any, mode: str = "clip") -> Any:
        """A position past the end gives the last value."""
        positions = np.minimum(positions, len(self) - 1) + self._within.start
        if len(self._files) == 1:
            return self._files[0].take(positions)
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        found = np.empty(np.shape(positions), self._files[0].read(0, 0).dtype)
        for number in np.unique(owners).tolist():
            is_own = owners == number
            found[is_own] = self._files[number].take(positions[is_own] - self._starts[number])
        return found[()]

    def view(self, start: int, stop: int) -> "CheckedArray":
        """Unlike a slice, it reads nothing."""
        return CheckedArray(self._files, self._within[start:stop])


def _mapped(path: Path, dtype: str, length: int) -> Array:
    if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
        raise UserError(f"{path}: missing, or not of the size that was written.")
    return np.asarray(np.memmap(path, dtype, mode="r")) if length else np.empty(0, dtype)
