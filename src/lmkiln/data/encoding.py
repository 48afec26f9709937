"""Turns passages into ids, in batches that keep every core busy and memory bounded."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from lmkiln.ops.machine import host
from lmkiln.readers.passages import Cutter, Ids, Passage
from lmkiln.tokenizer.tokenizer import Tokenizer

Tag = TypeVar("Tag", bound=Hashable)
Item = TypeVar("Item")

# The `tokenizers` library spreads a batch's pieces over the cores, at 100 bytes a character.
PIECE_CHARACTERS = 2**14
_BATCH_LENGTH = 2**19  # Characters, words or ids.
_BATCH_ITEMS = 2**12
_LEAD_CHARACTERS = 24
_MOST_THREADS = 32  # For lmkiln's kernels, which take one batch on one core.


class Piece(NamedTuple, Generic[Tag]):
    tag: Tag
    content: str | Ids
    ends_document: bool
    lead: str = ""  # The end of the text before it in its document.


def encoded(
    passages: Iterable[tuple[Tag, Passage]], tokenizer: Tokenizer
) -> Iterator[tuple[Piece[Tag], Ids]]:
    """In order. Reading goes on while the tokenizer works."""
    pending: deque[tuple[list[Piece[Tag]], Future[list[Ids]]]] = deque()
    most = min(_MOST_THREADS, max(2, host.threads()))
    with ThreadPoolExecutor(most, "lmkiln-tokenize") as threads:
        for batch in batched(_pieces(passages, tokenizer), lambda piece: len(piece.content)):
            pending.append((batch, threads.submit(_encode, batch, tokenizer)))
            if len(pending) > (most if tokenizer.has_own_kernels else 2):
                pieces, ids = pending.popleft()
                yield from zip(pieces, ids.result(), strict=True)
        for pieces, ids in pending:
            yield from zip(pieces, ids.result(), strict=True)


def _pieces(passages: Iterable[tuple[Tag, Passage]], tokenizer: Tokenizer) -> Iterator[Piece[Tag]]:
    cutter, lead = Cutter(PIECE_CHARACTERS, tokenizer.word_ends), ""
    for tag, (content, ends_document) in passages:
        if not isinstance(content, str):
            yield Piece(tag, content, ends_document)
            continue
        for text, last in cutter.feed(content, ends_document):
            yield Piece(tag, text, last, lead)
            lead = "" if last else text[-_LEAD_CHARACTERS:]


def batched(items: Iterable[Item], length_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """In batches of a size that suits one call of a tokenizer."""
    batch, length = [], 0
    for item in items:
        batch.append(item)
        length += length_of(item)
        if length >= _BATCH_LENGTH or len(batch) >= _BATCH_ITEMS:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def _encode(batch: list[Piece[Tag]], tokenizer: Tokenizer) -> list[Ids]:
    """A piece is encoded after its lead, whose ids are then dropped. Alone, it would be taken for
    the beginning of a text, to which some tokenizers add a space.
    """
    texts = [piece.lead + piece.content for piece in batch if isinstance(piece.content, str)]
    leads = [piece.lead for piece in batch if piece.lead]
    both = tokenizer.encode_batch(texts + leads)
    text_ids, lead_ids = iter(both), iter(both[len(texts) :])
    found = []
    for piece in batch:
        if not isinstance(piece.content, str):
            found.append(piece.content)
            continue
        ids = next(text_ids)
        if piece.lead:
            lead = next(lead_ids)
            if np.array_equal(ids[: len(lead)], lead):  # A token ends at the cut.
                ids = ids[len(lead) :]
            else:
                ids = tokenizer.encode_batch([piece.content])[0]
        found.append(ids)
    return found
