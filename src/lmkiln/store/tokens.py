"""The token store: a folder with a vocabulary and flat, memory-mapped arrays of ids.

A packed part is a boundary token, then every document followed by a boundary token. In a part that
is not packed, each text has its own two, ready ids have none, and PART.ends lists where each ends.
Where the split has cut a document, no boundary follows the cut.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmkiln.errors import UserError
from lmkiln.files import read_record
from lmkiln.readers.paths import STORE_INDEX
from lmkiln.vocab.load import saved_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary

FORMAT = 1


@dataclass
class PartIndex:
    ids: int = 0
    documents: int = 0
    bytes: int = 0  # Of the text as UTF-8; 0 where any of it came as ids.
    unknown: int = 0
    sources: list[int] = field(default_factory=list)  # Where each ends, in ids.
    groups: int = 0  # See groups.py.
    lost: int | None = None  # Bytes of the text that the ids do not give back, if that is known.


@dataclass
class StoreIndex:
    format: int
    key: str  # A hash of all that the store was made from.
    dtype: str
    packed: bool
    parts: dict[str, PartIndex]
    weights: tuple[float, ...] = ()  # Of the training part's sources.
    given_validation: bool = False
    paired: bool = False  # See pairs.py.


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.unsignedinteger[Any]]
    documents: int
    bytes: int
    unknown: int  # Ids that are the unknown token.
    ends: NDArray[np.int64] | None = None  # Of the documents, where they are not packed.
    sources: Sequence[int] = ()
    groups: NDArray[np.int64] | None = None  # Where each ends, in documents.
    lost: int | None = 0  # As in PartIndex.

    def __len__(self) -> int:
        """How many tokens there are to predict: all that have one before them."""
        return max(0, len(self.ids) - (1 if self.ends is None else len(self.ends)))

    def rows(self, context: int) -> int:
        """How many rows hold every target once."""
        if self.ends is None:
            return math.ceil(len(self) / context)
        return int(self.rows_by_document(context).sum())

    def row_length(self, context: int) -> int:
        """`context`, unless no row could fill it."""
        longest = len(self) if self.ends is None else np.diff(self.ends, prepend=0).max() - 1
        return min(context, int(longest))

    def longest(self) -> int:
        """Of documents that are not packed, in ids."""
        assert self.ends is not None
        blocks = (self.ends[start : start + 2**20 + 1] for start in range(0, len(self.ends), 2**20))
        return int(max([1, *self.ends[:1], *(np.diff(x).max(initial=0) for x in blocks)]))

    def rows_by_document(self, context: int) -> NDArray[np.int64]:
        assert self.ends is not None
        return np.asarray(-((1 - np.diff(self.ends, prepend=0)) // context))

    def by_source(self) -> list["Tokens"]:
        """Views. A packed one begins with the boundary that ends the one before."""
        views = []
        for start, end in itertools.pairwise([0, *self.sources]):
            if self.ends is None:
                views.append(replace(self, ids=self.ids[max(0, start - 1) : end]))
            else:
                first, last = self.ends.searchsorted([start, end], side="right")
                ends = self.ends[first:last] - start
                views.append(replace(self, ids=self.ids[start:end], ends=ends))
        return views


@dataclass(frozen=True)
class TokenStore:
    folder: Path
    vocabulary: Vocabulary
    parts: Mapping[str, Tokens]
    weights: Sequence[float] = ()
    given_validation: bool = False


def read_index(folder: Path) -> StoreIndex:
    return read_record(folder / STORE_INDEX, StoreIndex, FORMAT)


def id_type(size: int) -> str:
    return "<u1" if size <= 2**8 else "<u2" if size <= 2**16 else "<u4"


def open_store(folder: Path, vocabulary: Vocabulary | None = None) -> TokenStore:
    """`vocabulary` is the store's own, if that is already at hand."""
    index, vocabulary = read_index(folder), vocabulary or saved_vocabulary(folder)
    for part in index.parts.values():
        if part.lost is None and vocabulary.is_lossless and not part.unknown:
            part.lost = 0
    parts = map_parts(folder, index.parts, index.dtype, index.packed)
    return TokenStore(folder, vocabulary, parts, index.weights, index.given_validation)


def map_parts(
    folder: Path, counts: Mapping[str, PartIndex], dtype: str, packed: bool
) -> dict[str, Tokens]:
    parts = {}
    for name, part in counts.items():
        ids = _mapped(folder / f"{name}.bin", dtype, part.ids)
        ends = None if packed else _mapped(folder / f"{name}.ends", "<i8", part.documents)
        groups = _mapped(folder / f"{name}.groups", "<i8", part.groups) if part.groups else None
        counted = part.documents, part.bytes, part.unknown
        parts[name] = Tokens(ids, *counted, ends, part.sources, groups, part.lost)
    return parts


def _mapped(path: Path, dtype: str, length: int) -> NDArray[Any]:
    if not path.is_file() or path.stat().st_size != length * np.dtype(dtype).itemsize:
        raise UserError(f"{path}: missing, or not of the size that was written.")
    return np.asarray(np.memmap(path, dtype, mode="r")) if length else np.empty(0, dtype)
