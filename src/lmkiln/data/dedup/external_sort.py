"""A stable external merge sort of rows of two 64-bit numbers, by the first."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.uint64]  # [N, 2]: a key and a value.

_ROW_BYTES = 16
_RUN_ROWS = 2**18  # How many are sorted in memory at once.
_FAN_IN = 64  # How many runs are merged at once.


class ExternalSort:
    """Its file in `folder` has no name, so the system frees it however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._runs: list[range] = []  # The rows of the file that each sorted run has.
        self._waiting: list[Block] = []
        self._waiting_rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, keys: NDArray[np.uint64], values: NDArray[np.uint64]) -> None:
        self._waiting.append(np.stack([keys, values], axis=1))
        self._waiting_rows += len(keys)
        if self._waiting_rows >= _RUN_ROWS:
            self._end_run()

    def blocks(self) -> Iterator[Block]:
        """All the rows in order. No block is empty."""
        self._end_run()
        runs = self._runs
        while len(runs) > _FAN_IN:
            groups = [runs[start : start + _FAN_IN] for start in range(0, len(runs), _FAN_IN)]
            runs = [self._write(self._merged(group)) for group in groups]
        return self._merged(runs)

    def _end_run(self) -> None:
        if self._waiting_rows:
            self._runs.append(self._write(iter([_sorted(self._waiting)])))
        self._waiting = []
        self._waiting_rows = 0

    def _write(self, blocks: Iterator[Block]) -> range:
        start = end = self._file.seek(0, os.SEEK_END) // _ROW_BYTES
        for block in blocks:
            self._file.seek(end * _ROW_BYTES)
            self._file.write(block.tobytes())
            end += len(block)
        return range(start, end)

    def _read(self, rows: range) -> Block:
        self._file.seek(rows.start * _ROW_BYTES)
        return np.frombuffer(self._file.read(len(rows) * _ROW_BYTES), np.uint64).reshape(-1, 2)

    def _merged(self, runs: list[range]) -> Iterator[Block]:
        while runs:
            heads = [self._read(run[: _RUN_ROWS // len(runs)]) for run in runs]
            # No row that is still unread comes before the end of the head that ends first.
            first = min(range(len(heads)), key=lambda number: heads[number][-1, 0])
            bound = heads[first][-1, 0]
            ready = [
                head[: head[:, 0].searchsorted(bound, "right" if number <= first else "left")]
                for number, head in enumerate(heads)
            ]
            yield _sorted(ready)
            rests = (run[len(rows) :] for run, rows in zip(runs, ready, strict=True))
            runs = [run for run in rests if run]


def _sorted(blocks: list[Block]) -> Block:
    rows = np.concatenate(blocks)
    return rows.take(rows[:, 0].argsort(kind="stable"), axis=0)
