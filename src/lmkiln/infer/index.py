"""An index of functions or passages. It grows by parts, each renamed into place when whole.

index.json               The format, and a hash of the model that made the vectors.
part-N-ID/vectors.npy    Unit vectors, as fp32.
part-N-ID/places.arrow   The file, name and address of each function; or a passage's file, line,
                         text and key.
part-N-ID/sources.json   For each file read: its path, a hash, and how many rows it gave, and
                         whether its long functions were truncated. In format 1 they all were.

A file's rows in a later part replace those in earlier ones. A file that is listed with no hash is
forgotten: its rows stay on disk, and only a search that asks for them has them.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lmkiln.errors import UserError
from lmkiln.files import atomic, check_format, check_vacant, filling, read_json, write_json
from lmkiln.ops.linear import linear
from lmkiln.readers.sources.outputs import OUTPUT_MARKER
from lmkiln.terminal import printable

FORMAT = 2

_INDEX = "index.json"
_BLOCK_SCORES = 2**22


class IndexedFile(NamedTuple):
    path: str
    digest: str
    rows: int
    truncated: bool = False  # Whether a vector is only of what fits the model's context.

    @property
    def is_forgotten(self) -> bool:
        return not self.digest


@dataclass
class _Part:
    sources: list[IndexedFile]
    vectors: Tensor
    places: Any
    replaced: list[slice] = field(default_factory=list)


@dataclass
class Index:
    folder: Path
    model: str  # Its hash.
    schema: Any  # Arrow's, of the places.
    recalls_forgotten: bool = False

    def __post_init__(self) -> None:
        if not self.exists:
            return
        facts = read_json(self.folder / _INDEX)
        if "lmkiln_index" not in facts:
            raise UserError(f"{self.folder}: not an index. Name one that lmkiln index made.")
        if facts["lmkiln_index"] != 1:
            check_format(self.folder, facts["lmkiln_index"], FORMAT)
        if facts.get("model") != self.model:
            raise UserError(
                f"{self.folder}: holds the vectors of another model, which cannot be compared with "
                "this one's. Use that model, or make a new index in another folder."
            )

    @property
    def exists(self) -> bool:
        return (self.folder / _INDEX).is_file()

    def check_writable(self) -> None:
        if not self.exists:
            check_vacant(self.folder, "an index")

    def sources(self) -> dict[str, IndexedFile]:
        latest = {source.path: source for part in self._parts for source in part.sources}
        return {path: source for path, source in latest.items() if not source.is_forgotten}

    def __len__(self) -> int:
        return sum(source.rows for source in self.sources().values())

    def rows_of(self, path: str) -> tuple[Any, Tensor]:
        """The places and the vectors of a file that it has."""
        part, rows = self._latest[path]
        return part.places[rows], part.vectors[rows]

    def add(
        self, sources: Sequence[IndexedFile], places: Sequence[Mapping[str, Any]], vectors: Tensor
    ) -> None:
        """The rows are those of each source in turn. No earlier part is read or changed."""
        facts = {"lmkiln_index": FORMAT, "model": self.model}
        if not self.exists:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with filling(self.folder) as draft:
                write_json(draft / _INDEX, facts)
                (draft / OUTPUT_MARKER).touch()
        elif read_json(self.folder / _INDEX) != facts:
            write_json(self.folder / _INDEX, facts)
        number = max((int(path.name.split("-")[1]) for path in self._folders()), default=0) + 1
        with atomic(self.folder / f"part-{number:08}-{uuid.uuid4().hex[:8]}") as draft:
            draft.mkdir()
            np.save(draft / "vectors.npy", vectors.numpy())
            with pa.ipc.new_file(draft / "places.arrow", self.schema) as writer:
                writer.write_table(_table_of(places, self.schema))
            write_json(draft / "sources.json", {"sources": sources})
        for stale in "_parts", "_latest":
            vars(self).pop(stale, None)

    def add_in_memory(
        self, sources: Sequence[IndexedFile], places: Sequence[Mapping[str, Any]], vectors: Tensor
    ) -> None:
        """As `add`, for this object's searches alone."""
        self._parts.append(_Part(list(sources), vectors, _table_of(places, self.schema)))
        _mark_replaced(self._parts)

    def forget(self, paths: Sequence[str], in_memory: bool = False) -> int:
        """Returns how many rows those files had."""
        known = self.sources()
        if paths:
            add = self.add_in_memory if in_memory else self.add
            add([IndexedFile(path, "", 0) for path in paths], [], torch.empty(0, 0))
        return sum(known[path].rows for path in paths)

    @torch.no_grad()
    def nearest(
        self, queries: Tensor, count: int, truncated_queries: Tensor | None = None
    ) -> list[list[dict[str, Any]]]:
        """For each unit vector, the `count` nearest places with their cosines, best first.

        Vectors of truncated functions are compared with the `truncated_queries` instead.
        """
        best = queries[:, :0]  # [Q, count] scores.
        found = queries.new_zeros(len(queries), 0, 2, dtype=torch.long)  # Each one's part and row.
        step = max(count, _BLOCK_SCORES // len(queries))
        for number, part in enumerate(self._parts):
            asked = queries
            if truncated_queries is not None and any(source.truncated for source in part.sources):
                asked = truncated_queries
            for start in range(0, len(part.vectors), step):
                scores = linear(asked, part.vectors[start : start + step])
                for rows in part.replaced:
                    scores[:, max(0, rows.start - start) : max(0, rows.stop - start)] = -torch.inf
                scores, top = scores.topk(min(count, scores.size(1)))
                new = torch.stack([torch.full_like(top, number), top + start], -1)
                best = torch.cat([best, scores], 1)
                found = torch.cat([found, new], 1)
                best, kept = best.topk(min(count, best.size(1)))
                found = found.take_along_dim(kept[:, :, None], 1)
        return [
            [
                self._parts[part].places.slice(row, 1).to_pylist()[0] | {"score": min(1.0, score)}
                for (part, row), score in zip(hits, scores, strict=True)
                if score > -torch.inf
            ]
            for hits, scores in zip(found.tolist(), best.tolist(), strict=True)
        ]

    def _folders(self) -> list[Path]:
        return sorted(self.folder.glob(f"part-{'[0-9]' * 8}-*"))

    @cached_property
    def _latest(self) -> dict[str, tuple[_Part, slice]]:
        return _mark_replaced(self._parts)

    @cached_property
    def _parts(self) -> list[_Part]:
        parts = [_read_part(folder) for folder in self._folders()]
        if self.recalls_forgotten:
            parts = [part for part in parts if not any(x.is_forgotten for x in part.sources)]
        _mark_replaced(parts)
        return parts


def _mark_replaced(parts: Sequence[_Part]) -> dict[str, tuple[_Part, slice]]:
    """Returns where the latest rows of each file are."""
    latest: dict[str, tuple[_Part, slice]] = {}
    for part in parts:
        start = 0
        part.replaced.clear()
        for source in part.sources:
            if earlier := latest.get(source.path):
                earlier[0].replaced.append(earlier[1])
            latest[source.path] = part, slice(start, start + source.rows)
            start += source.rows
    return latest


def _read_part(folder: Path) -> _Part:
    """Small parts are read rather than mapped: there may be more of them than open files."""
    try:
        listed = read_json(folder / "sources.json")["sources"]
        sources = [IndexedFile(*(x if len(x) > 3 else [*x, True])) for x in listed]
        is_large = (folder / "vectors.npy").stat().st_size > 2**24
        vectors = np.load(folder / "vectors.npy", "c" if is_large else None)
        with (pa.memory_map if is_large else pa.OSFile)(str(folder / "places.arrow")) as stream:
            places = pa.ipc.open_file(stream).read_all()
        if not len(vectors) == len(places) == sum(source.rows for source in sources):
            raise ValueError("its files differ in length")
    except (UserError, OSError, ValueError, KeyError, TypeError, EOFError) as error:
        raise UserError(
            f"{folder}: this part of the index is damaged ({error}). "
            "Remove it, and index its files again."
        ) from error
    return _Part(sources, torch.from_numpy(vectors), places)


def _table_of(places: Sequence[Mapping[str, Any]], schema: Any) -> Any:
    rows = [{**place, "file": _utf8(place["file"])} for place in places]
    return pa.Table.from_pylist(rows, schema)


def _utf8(path: str) -> str:
    """A file's name may hold bytes that are no text."""
    return path if path.isascii() else printable(path)
