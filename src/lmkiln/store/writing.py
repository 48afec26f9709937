"""Writes the ids of a token store, in one pass over the documents."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from lmkiln.readers.passages import Ids, Passage
from lmkiln.store.encoding import Piece, encoded
from lmkiln.store.split import Route
from lmkiln.store.tokens import PartIndex, id_type
from lmkiln.vocab.vocabulary import Vocabulary

Routed = Iterable[tuple[Route, Passage]]

_BUFFERED_IDS, _BUFFERED_ARRAYS = 2**18, 2**12
_EXAMINED_BYTES = 2**18  # Of the training part, for what its tokenizer loses. Others are, whole.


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
                writers[piece.tag.part].add(piece, ids)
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
        self._start: int | None = None  # Of the open document, or piece of one.
        self._is_cut = False  # Whether the last piece was cut off before its document's end.
        self._examined = self._lost = 0  # Bytes.
        self._most_examined = _EXAMINED_BYTES if path.name == "train" else math.inf
        self._boundary, self._opening, self._first = (
            np.array([] if token is None else [token], dtype=np.uint32)
            for token in (vocabulary.boundary_id, vocabulary.opening_id, vocabulary.first_id)
        )

    def add(self, piece: Piece[Route], ids: Ids) -> None:
        """Only a document's true end gets a boundary. Packed pieces follow each other unmarked."""
        index, content, is_packed = self._index, piece.content, self._ends is None
        begins, ends = self._start is None, piece.ends_document
        begins_document, ends_document = begins and piece.tag.begins, ends and piece.tag.ends
        self._start = index.ids if self._start is None else self._start
        if isinstance(content, str):
            self._count_bytes(content, ids)
        else:
            self._has_ready_ids = True
            ids = self._without_marks(ids, begins_document, ends_document)
        is_marked = is_packed or isinstance(content, str)
        if begins and is_marked and not (is_packed and index.ids):
            self._append(self._first)
        elif begins_document and is_packed:
            self._append(self._opening)
        self._append(ids)
        if not ends:
            return
        if is_marked and ends_document:
            self._append(self._boundary)
        if index.ids > self._start:
            goes_on = is_packed and self._is_cut and not piece.tag.begins
            index.documents += not goes_on
            if self._ends:
                self._ends.write(index.ids.to_bytes(8, "little"))
        self._start, self._is_cut = None, not ends_document

    def _count_bytes(self, text: str, ids: Ids) -> None:
        size = len(text) if text.isascii() else len(text.encode())
        self._index.bytes += size
        if self._examined < self._most_examined:
            self._examined += size
            self._lost += self._vocabulary.lost_bytes(text, ids)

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
        size = 0 if self._has_ready_ids else self._index.bytes
        return replace(self._index, bytes=size, lost=self._lost * size // max(1, self._examined))
