"""Writes the columns of a token store."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.store.checked_array import ChecksummedWriter
from lmkiln.data.store.index import MAIN, ColumnIndex, Layout, Shard, Splits, id_type
from lmkiln.tokenizer.tokenizer import Tokenizer


class ColumnWriter:
    """Each source gets a shard of its own."""

    def __init__(self, stem: Path, index: ColumnIndex, unk_id: int | None) -> None:
        self.index, self._stem, self._unk_id = index, stem, unk_id
        self._length = 0  # Over all shards.
        self._files: list[ChecksummedWriter] = []  # The open shard's values, and any ends.
        self._begin_shard()

    def append(self, values: NDArray[Any], ends: Sequence[int] | NDArray[np.int64] = ()) -> None:
        """`ends` are where examples end, counted from the first of `values`."""
        if not self._files:
            self._begin_shard()
        shard = self.index.shards[-1]
        self._files[0].write(values.astype(self.index.dtype).tobytes())
        if len(ends):
            self._files[1].write((shard.values + np.asarray(ends)).astype("<i8").tobytes())
        shard.values += len(values)
        shard.examples += len(ends)
        self._length += len(values)
        self.index.documents += len(ends)
        if self._unk_id is not None:
            self.index.unknown += int((values == self._unk_id).sum())

    def end_source(self) -> None:
        self.index.sources.append(self._length)
        self.close()

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def _begin_shard(self) -> None:
        number = len(self.index.shards)
        name = f"{self._stem.name}.{number}" if number else self._stem.name
        shard = Shard(f"{name}.bin")
        if self.index.layout == "ragged":
            shard.ends_file = f"{name}.ends"
        self.index.shards.append(shard)
        for file in filter(None, (shard.file, shard.ends_file)):
            self._files.append(ChecksummedWriter(self._stem.with_name(file)))


class StoreWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer, stack: ExitStack) -> None:
        self.tokenizer, self.folder, self._stack = tokenizer, folder, stack
        self.splits: Splits = {}
        self._columns: dict[tuple[str, str], ColumnWriter] = {}

    def column(
        self, split: str, name: str = MAIN, layout: Layout = "ragged", dtype: str | None = None
    ) -> ColumnWriter:
        """It is made when first asked for. Without a `dtype`, it holds token ids."""
        if (split, name) not in self._columns:
            index = ColumnIndex(layout, dtype or id_type(len(self.tokenizer)))
            stem = self.folder / (split if name == MAIN else f"{split}-{name}")
            column = ColumnWriter(stem, index, None if dtype else self.tokenizer.unk_id)
            self._columns[split, name] = self._stack.enter_context(closing(column))
            self.splits.setdefault(split, {})[name] = index
        return self._columns[split, name]

    def end_source(self) -> None:
        for column in self._columns.values():
            column.end_source()


@contextmanager
def store_writer(folder: Path, tokenizer: Tokenizer) -> Iterator[StoreWriter]:
    with ExitStack() as stack:
        yield StoreWriter(folder, tokenizer, stack)
