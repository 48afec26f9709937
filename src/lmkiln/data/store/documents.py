"""Writes documents into a token store, in one pass.

A packed split is an EOS, then every document followed by an EOS. Where the tokenizer has a BOS,
each document begins with that. In a split that is not packed, each text has its own two, and ids
that came as such have none. No EOS follows where the held-out split has cut a document.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from lmkiln.data.encoding import Piece, encoded
from lmkiln.data.split.selection import Route
from lmkiln.data.store.writer import StoreWriter
from lmkiln.readers.passages import Ids, Passage

Routed = Iterable[tuple[Route, Passage]]

_BUFFERED_IDS, _BUFFERED_ARRAYS = 2**18, 2**12
_EXAMINED_BYTES = 2**18  # Of the training split, checked for lost bytes. Others are in full.


def write_documents(
    store: StoreWriter, splits: Sequence[str], sources: Iterable[Routed], packed: bool
) -> None:
    writers = {name: _SplitWriter(store, name, packed) for name in splits}
    for source in sources:
        for piece, ids in encoded(source, store.tokenizer):
            writers[piece.tag.part].add(piece, ids)
        for writer in writers.values():
            writer.flush()
        store.end_source()
    for writer in writers.values():
        writer.finish()


def _length_without(ids: Ids, last: int) -> int:
    """Their length without the run of `last` at their end."""
    others = np.flatnonzero(ids != last)
    return int(others[-1]) + 1 if len(others) else 0


class _SplitWriter:
    def __init__(self, store: StoreWriter, name: str, packed: bool) -> None:
        tokenizer = store.tokenizer
        self._tokenizer, self._is_packed = tokenizer, packed
        self._column = store.column(name, layout="packed" if packed else "ragged")
        self._length = self._written = self._documents = self._bytes = 0
        self._has_token_ids = False
        self._filler = tokenizer.filler_id
        self._buffer: list[Ids] = []
        self._source_ends: dict[int, int] | None = None if name == "train" else {}
        self._ends: list[int] = []  # Of the documents that end in the buffer.
        self._start: int | None = None  # Of the open document, or piece of one.
        self._is_cut = False  # Whether the last piece was cut off before its document's end.
        self._examined = self._lost = 0  # Bytes.
        self._most_examined = _EXAMINED_BYTES if name == "train" else math.inf
        self._eos, self._bos, self._first = (
            np.array([] if token is None else [token], dtype=np.uint32)
            for token in (tokenizer.eos_id, tokenizer.bos_id, tokenizer.first_id)
        )

    def add(self, piece: Piece[Route], ids: Ids) -> None:
        """Only a document's true end gets an EOS. Packed pieces follow each other unmarked."""
        content = piece.content
        is_packed = self._is_packed
        begins, ends = self._start is None, piece.ends_document
        begins_document, ends_document = begins and piece.tag.begins, ends and piece.tag.ends
        self._start = self._length if self._start is None else self._start
        if isinstance(content, str):
            self._count_bytes(content, ids)
        else:
            self._has_token_ids = True
            ids = self._without_special_tokens(ids, begins_document, ends_document)
        is_marked = is_packed or isinstance(content, str)
        if begins and is_marked and not (is_packed and self._length):
            self._append(self._first)
        elif begins_document and is_packed:
            self._append(self._bos)
        self._append(ids)
        if not ends:
            return
        if is_marked and ends_document:
            self._append(self._eos)
        if self._source_ends is not None:
            self._source_ends[piece.tag.source] = self._length
        if self._length > self._start:
            goes_on = is_packed and self._is_cut and not piece.tag.begins
            self._documents += not goes_on
            if not is_packed:
                self._ends.append(self._length - self._written)
        self._start, self._is_cut = None, not ends_document

    def _count_bytes(self, text: str, ids: Ids) -> None:
        size = len(text) if text.isascii() else len(text.encode())
        self._bytes += size
        if self._examined < self._most_examined:
            self._examined += size
            self._lost += self._tokenizer.lost_bytes(text, ids)

    def _without_special_tokens(self, ids: Ids, begins: bool, ends: bool) -> Ids:
        """Without padding, and without the BOS and EOS that packing will add."""
        tokenizer = self._tokenizer
        if self._filler is not None:
            ids = ids[ids != self._filler]
        elif ends and len(ids) and ids[-1] == tokenizer.pad_id:
            # It is a real token too, so only its repeats at the end are taken for padding.
            ids = ids[: _length_without(ids, ids[-1]) + 1]
        if self._is_packed:
            if begins and len(ids) and ids[0] == tokenizer.first_id:
                ids = ids[1:]
            if ends and len(ids) and ids[-1] == tokenizer.eos_id:  # Some tools pad with it.
                ids = ids[: _length_without(ids, ids[-1])]
        return ids

    def _append(self, ids: Ids) -> None:
        if len(ids):
            self._buffer.append(ids)
            self._length += len(ids)
            waiting = self._length - self._written
            if waiting >= _BUFFERED_IDS or len(self._buffer) >= _BUFFERED_ARRAYS:
                self.flush()

    def flush(self) -> None:
        if self._buffer or self._ends:
            self._column.append(np.concatenate([np.empty(0, np.uint32), *self._buffer]), self._ends)
            self._buffer, self._ends = [], []
            self._written = self._length

    def finish(self) -> None:
        index = self._column.index
        if ends := self._source_ends:
            lengths = (ends.get(source, 0) for source in range(max(ends) + 1))
            index.sources = list(itertools.accumulate(lengths, max))
        index.documents = self._documents
        index.bytes = 0 if self._has_token_ids else self._bytes
        index.lost = self._lost * index.bytes // max(1, self._examined)
