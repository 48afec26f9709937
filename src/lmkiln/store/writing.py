"""Writes the ids of a token store, in one pass over the documents."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from lmkiln.readers.passages import Ids, Passage
from lmkiln.store.encoding import encoded
from lmkiln.store.tokens import PartIndex, id_type
from lmkiln.vocab.vocabulary import Vocabulary

Routed = Iterable[tuple[str, Passage]]  # Each with the name of its part.

_BUFFERED_IDS, _BUFFERED_ARRAYS = 2**18, 2**12


def write_documents(
    folder: Path,
    vocabulary: Vocabulary,
    parts: Sequence[str],
    sources: Iterable[Routed],
    packed: bool,
) -> dict[str, PartIndex]:
    dtype = id_type(len(vocabulary))
    with ExitStack() as stack:
        writers = {n: _PartWriter(folder / n, vocabulary, dtype, packed, stack) for n in parts}
        for source in sources:
            for piece, ids in encoded(source, vocabulary):
                writers[piece.tag].add(piece.content, ids, piece.ends_document)
            for writer in writers.values():
                writer.end_source()
    return {name: writer.finish() for name, writer in writers.items()}


class _PartWriter:
    def __init__(
        self, path: Path, vocabulary: Vocabulary, dtype: str, packed: bool, stack: ExitStack
    ) -> None:
        self._vocabulary, self._dtype = vocabulary, dtype
        self._stream = stack.enter_context(path.with_suffix(".bin").open("wb"))
        self._ends = None if packed else stack.enter_context(path.with_suffix(".ends").open("wb"))
        self._index, self._written, self._has_ready_ids = PartIndex(), 0, False
        self._buffer: list[Ids] = []
        self._start: int | None = None  # Of the open document.
        self._boundary, self._opening, self._first = (
            np.array([] if token is None else [token], dtype=np.uint32)
            for token in (vocabulary.boundary_id, vocabulary.opening_id, vocabulary.first_id)
        )

    def add(self, content: str | Ids, ids: Ids, ends_document: bool) -> None:
        index, begins = self._index, self._start is None
        self._start = index.ids if self._start is None else self._start
        if isinstance(content, str):
            index.bytes += len(content) if content.isascii() else len(content.encode())
        else:
            self._has_ready_ids = True
            ids = self._without_marks(ids, begins, ends_document)
        is_marked = self._ends is None or isinstance(content, str)
        if begins and is_marked:
            self._append(self._opening if self._ends is None and index.ids else self._first)
        self._append(ids)
        if not ends_document:
            return
        if is_marked:
            self._append(self._boundary)
        if index.ids > self._start:
            index.documents += 1
            if self._ends:
                self._ends.write(index.ids.to_bytes(8, "little"))
        self._start = None

    def _without_marks(self, ids: Ids, begins: bool, ends: bool) -> Ids:
        """Without padding, and without the tokens that packing puts round a document."""
        vocabulary = self._vocabulary
        if vocabulary.padding_id is not None:
            ids = ids[ids != vocabulary.padding_id]
        if self._ends is None:
            if begins and len(ids) and ids[0] == vocabulary.first_id:
                ids = ids[1:]
            if ends and len(ids) and ids[-1] == vocabulary.boundary_id:  # Some tools pad with it.
                others = np.flatnonzero(ids != vocabulary.boundary_id)
                ids = ids[: others[-1] + 1 if len(others) else 0]
        return ids

    def _append(self, ids: Ids) -> None:
        if len(ids):
            self._buffer.append(ids)
            self._index.ids += len(ids)
            waiting = self._index.ids - self._written
            if waiting >= _BUFFERED_IDS or len(self._buffer) >= _BUFFERED_ARRAYS:
                self._flush()

    def _flush(self) -> None:
        if self._buffer:
            ids, self._buffer, self._written = np.concatenate(self._buffer), [], self._index.ids
            if self._vocabulary.unknown_id is not None:
                self._index.unknown += int((ids == self._vocabulary.unknown_id).sum())
            self._stream.write(ids.astype(self._dtype).tobytes())

    def end_source(self) -> None:
        self._flush()
        self._index.sources.append(self._index.ids)

    def finish(self) -> PartIndex:
        return replace(self._index, bytes=0) if self._has_ready_ids else self._index
