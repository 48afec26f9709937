"""Keeps an index in step with its files, whether it is of functions or of passages."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import xxhash
from torch import Tensor

from lmkiln.access import as_private_as
from lmkiln.files import explaining_writes
from lmkiln.infer.index import Index, IndexedFile
from lmkiln.infer.missing_files import missing_files
from lmkiln.readers.sources.inputs import Inputs
from lmkiln.readers.sources.source import Source, fingerprints, origins
from lmkiln.terminal import say, warn

_PART_ROWS = 2**15  # An index is written this often, so that a stop loses little.


class Placed(Protocol):
    def place(self) -> dict[str, Any]:
        """What a search tells of it."""


Item = TypeVar("Item", bound=Placed)
Add = Callable[[Sequence[IndexedFile], Sequence[Mapping[str, Any]], Tensor], None]


@dataclass
class PartWriter(Generic[Item]):
    """Gathers files until they fill a part."""

    add: Add
    directions: Callable[[Sequence[Item]], Tensor]  # Unit vectors.
    _sources: list[IndexedFile] = field(default_factory=list)
    _items: list[Item] = field(default_factory=list)

    def take(self, path: str, digest: str, items: Sequence[Item]) -> bool:
        """Returns whether it has written a part."""
        self._sources.append(IndexedFile(path, digest, len(items)))
        self._items += items
        if is_full := len(self._items) >= _PART_ROWS:
            self.write()
        return is_full

    def write(self, even_if_empty: bool = True) -> None:
        if self._items or (self._sources and even_if_empty):
            self.add(self._sources, [x.place() for x in self._items], self.directions(self._items))
        self._sources, self._items = [], []


@dataclass(frozen=True)
class Indexer(Generic[Item]):
    index: Index
    unit: str  # What it holds, in the plural.
    settings: str  # All that decides a file's rows, besides its content and the model.
    read: Callable[[Source], Sequence[Item] | None]  # None is a file that is passed over.
    directions: Callable[[Sequence[Item]], Tensor]
    nothing_in: Callable[[Inputs], Exception]
    first: Callable[[], None] = lambda: None  # Any other change to the index.

    def add(self, files: Sequence[Source], data: Inputs, prune: bool) -> dict[str, int]:
        """`files` are those that `data` has now."""
        index, folder = self.index, self.index.folder
        afterwards = "What is in the index already is whole, so run it again to add the rest."
        with explaining_writes(folder, afterwards), as_private_as(origins(files), folder):
            self.first()
            if not (counts := self._add_files(files)).total():
                raise self.nothing_in(data)
            counts["forgotten"] = _forget_missing(index, files, data, prune)
        changes = {key: counts[key] for key in ("added", "replaced", "unchanged", "forgotten")}
        told = ", ".join(f"{count:,} {key}" for key, count in changes.items() if count)
        say(f"{folder} has {len(index):,} {self.unit}: {told}.")
        return {self.unit: len(index), **changes}

    def _add_files(self, files: Sequence[Source]) -> Counter[str]:
        known, counts = self.index.sources(), Counter[str]()
        writer = PartWriter(self.index.add, self.directions)
        for given, content in zip(files, fingerprints(files), strict=True):
            file, digest = replace(given, name=_indexed_name(given)), f"{content} {self.settings}"
            if (old := known.get(file.name)) and old.digest == digest:
                counts["unchanged"] += old.rows
            elif (found := self.read(file)) is not None:
                counts.update(added=len(found), replaced=old.rows if old else 0)
                if writer.take(file.name, digest, found):
                    say(f"{counts['added']:,} {self.unit} so far.")
        writer.write(even_if_empty=bool(counts["replaced"]))
        return counts


def model_digest(described: str, weights: Mapping[str, Tensor]) -> str:
    """A hash of all that a vector depends on. An index keeps it, so it must never change."""
    digest = xxhash.xxh3_128(described.encode())
    for _, weight in sorted(weights.items()):
        digest.update(weight.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def verdict(score: float, threshold: float | None) -> dict[str, Any]:
    return {"matched": None if threshold is None else score >= threshold, "threshold": threshold}


def _indexed_name(file: Source) -> str:
    return os.path.realpath(file.name) if file.origin else file.name


def _forget_missing(index: Index, files: Sequence[Source], data: Inputs, prune: bool) -> int:
    """Returns how many rows are forgotten."""
    found = set(map(_indexed_name, files))
    named = {Path(os.path.realpath(os.path.expanduser(x))) for x in data if isinstance(x, str)}
    named &= {folder for name in found for folder in Path(name).parents}
    gone, unreachable = missing_files(index.sources(), named, found)
    if unreachable and not prune:
        warn(
            f"{len(unreachable):,} indexed file(s), such as {unreachable[0]}, are missing with all "
            "of their folder. They are kept, since a drive may be unmounted. --prune forgets them."
        )
    return index.forget(gone + unreachable if prune else gone)


def leave_out_gone(index: Index) -> None:
    """Unless nothing would be left to search."""
    known = index.sources()
    gone = missing_files(known).gone
    if 0 < sum(known[path].rows for path in gone) < len(index):
        index.forget(gone, in_memory=True)
        say(
            f"{len(gone):,} indexed file(s), such as {gone[0]}, are gone and are left out. "
            "--keep-missing searches them too."
        )
