"""The token store: a folder with a tokenizer, and memory-mapped columns for each split."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.data.store.checked_array import CheckedArray, CheckedFile, Damaged
from lmkiln.data.store.index import MAIN, ColumnIndex, read_index
from lmkiln.errors import UserError
from lmkiln.tokenizer.load import saved_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Tokens:
    """A packed or ragged column. A split's main one also holds the split's others."""

    ids: CheckedArray | NDArray[Any]
    documents: int
    bytes: int
    unknown: int  # Ids that are the unknown token.
    ends: NDArray[np.int64] | None = None  # Of the documents, where they are not packed.
    sources: Sequence[int] = ()
    groups: NDArray[np.int64] | None = None  # Of documents that belong together: where each ends.
    lost: int | None = 0  # As in ColumnIndex.
    columns: Mapping[str, "Tokens"] = field(default_factory=dict)
    scalars: Mapping[str, CheckedArray] = field(default_factory=dict)

    def __len__(self) -> int:
        """How many tokens there are to predict: all that have one before them."""
        return max(0, len(self.ids) - (1 if self.ends is None else len(self.ends)))

    @property
    def id_columns(self) -> dict[str, "Tokens"]:
        """Those of a split's other columns that hold token ids, and not a mask or positions."""
        return {name: x for name, x in self.columns.items() if x.ids[:0].dtype.kind == "u"}

    def rows(self, context: int) -> int:
        """How many sequences hold every target once."""
        if self.ends is None:
            return math.ceil(len(self) / context)
        return int(self.rows_by_document(context).sum())

    def row_length(self, context: int) -> int:
        """`context`, unless no sequence could fill it."""
        longest = len(self) if self.ends is None else np.diff(self.ends, prepend=0).max() - 1
        return min(context, int(longest))

    def longest(self) -> int:
        """Of documents that are not packed, in ids."""
        assert self.ends is not None
        blocks = (self.ends[start : start + 2**20 + 1] for start in range(0, len(self.ends), 2**20))
        return int(max([1, *self.ends[:1], *(np.diff(x).max(initial=0) for x in blocks)]))

    def counts(self, vocab_size: int) -> NDArray[np.int64]:
        """Of each id."""
        counts = np.zeros(vocab_size, dtype=np.int64)
        for start in range(0, len(self.ids), 2**22):
            np.add.at(counts, self.ids[start : start + 2**22], 1)
        return counts

    def rows_by_document(self, context: int) -> NDArray[np.int64]:
        assert self.ends is not None
        return np.asarray(-((1 - np.diff(self.ends, prepend=0)) // context))

    def spans(self, examples: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each begins and ends, in a ragged column."""
        assert self.ends is not None
        return np.where(examples > 0, self.ends[examples - 1], 0), self.ends[examples]

    def sequences(self, examples: NDArray[np.int64]) -> list[NDArray[Any]]:
        return [self.ids[start:end] for start, end in zip(*self.spans(examples), strict=True)]

    def _view(self, start: int, stop: int) -> CheckedArray | NDArray[Any]:
        ids = self.ids
        return ids.view(start, stop) if isinstance(ids, CheckedArray) else ids[start:stop]

    def by_source(self) -> list["Tokens"]:
        """A view of each source. A packed one begins with the EOS that ends the one before."""
        views = []
        for start, end in itertools.pairwise([0, *self.sources]):
            if self.ends is None:
                views.append(replace(self, ids=self._view(max(0, start - 1), end)))
            else:
                first, last = self.ends.searchsorted([start, end], side="right")
                ends = self.ends[first:last] - start
                views.append(replace(self, ids=self._view(start, end), ends=ends))
        return views


@dataclass(frozen=True)
class TokenStore:
    folder: Path
    tokenizer: Tokenizer
    splits: Mapping[str, Tokens]
    weights: Sequence[float] = ()
    given_validation: bool = False
    general: "TokenStore | None" = None  # That of --general.
    other_parts: Sequence[Path] = ()  # The folders of the stores that are joined to it.
    is_grown: bool = False  # Whether its sources are what an earlier run has had, and what is new.

    def in_an_epoch(self, size: Callable[[Tokens], int]) -> int:
        """Of the training split. An epoch of a grown corpus is one pass over what is new."""
        train = self.splits["train"]
        if not (self.is_grown and self.weights):
            return size(train)
        return math.ceil(size(train.by_source()[-1]) / self.weights[-1])


def open_store(
    folder: Path, tokenizer: Tokenizer | None = None, damaged: Damaged | None = None
) -> TokenStore:
    """`tokenizer` is the store's own, if that is already at hand."""
    index = read_index(folder)
    tokenizer = tokenizer or saved_tokenizer(folder)
    damaged = None if index.format == 1 else damaged or _damaged
    splits = {}
    for name, columns in index.splits.items():
        main = columns[MAIN]
        if main.lost is None and tokenizer.is_lossless and not main.unknown:
            main.lost = 0
        splits[name] = open_split(folder, columns, damaged)
    return TokenStore(folder, tokenizer, splits, index.weights, index.given_validation)


def open_split(folder: Path, columns: Mapping[str, ColumnIndex], damaged: Damaged | None) -> Tokens:
    def file(name: str, dtype: str, length: int) -> CheckedFile:
        return CheckedFile(folder / Path(name).name, dtype, length, damaged)

    def values(column: ColumnIndex) -> CheckedArray:
        return CheckedArray([file(x.file, column.dtype, x.values) for x in column.shards])

    def ends(column: ColumnIndex) -> NDArray[np.int64]:
        """Ends are binary-searched, so all of them are checked on opening."""
        pieces, start = [], 0
        for shard in column.shards:
            own = file(shard.ends_file or "", "<i8", shard.examples).read(0, shard.examples)
            pieces.append(own + start if start else own)
            start += shard.values
        return np.concatenate(pieces) if pieces[1:] else pieces[0]

    def tokens(column: ColumnIndex) -> Tokens:
        return Tokens(
            ids=values(column),
            documents=column.documents,
            bytes=column.bytes,
            unknown=column.unknown,
            ends=ends(column) if column.layout == "ragged" else None,
            sources=column.sources,
            lost=column.lost,
        )

    scalars = {name: values(x) for name, x in columns.items() if x.layout == "scalar"}
    others = {name: tokens(x) for name, x in columns.items() if name not in scalars}
    groups = scalars.pop("groups")[:] if "groups" in scalars else None
    return replace(others.pop(MAIN), groups=groups, columns=others, scalars=scalars)


def _damaged(path: Path) -> UserError:
    return UserError(
        f"{path}: damaged: it does not match its checksums. Copy the store again, or remove it "
        "and run lmkiln prepare."
    )
