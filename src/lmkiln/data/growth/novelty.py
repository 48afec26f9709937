"""Finds how much of each document is in a ledger: all, none, or the part that it has grown from."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from lmkiln.data.store.ledger import ENTRY, HEAD, entered, entry_blocks
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.passages import Passage
from lmkiln.readers.sources.source import Source

Lengths = NDArray[np.int64]


@dataclass(frozen=True)
class FileNovelty:
    entries: np.ndarray  # Of its documents.
    seen: Lengths  # For each, how many of its first characters or ids are old.

    @property
    def is_new(self) -> NDArray[np.bool_]:
        return np.asarray(self.seen < self.entries["length"].astype(np.int64))

    @property
    def new_length(self) -> int:
        return int(self.entries["length"].sum()) - int(self.seen.sum())


def novelty(
    corpus: Corpus, files: Sequence[Source], ledger: Path | None
) -> dict[Source, FileNovelty]:
    """Memory follows the documents of `files`, and not those of the ledger."""
    entries = {file: _entries(corpus.open(file)) for file in files}
    everything = np.concatenate([np.empty(0, ENTRY), *entries.values()])
    hashes = np.unique(everything["hash"])
    heads = np.unique(everything["head"][everything["length"] > HEAD])
    is_old = np.zeros(len(hashes), dtype=bool)
    latest: dict[int, tuple[int, int]] = {}  # By its head, a document's length and hash.
    for block in entry_blocks(ledger) if ledger and len(hashes) else ():
        is_old |= np.isin(hashes, block["hash"])
        latest |= {x[0]: x[1:] for x in block[np.isin(block["head"], heads)].tolist()}
    found = {}
    for file, own in entries.items():
        seen = own["length"].astype(np.int64) * is_old[hashes.searchsorted(own["hash"])]
        earlier = {
            number: latest[head]
            for number, (head, length, _) in enumerate(own.tolist())
            if not seen[number] and latest.get(head, (length,))[0] < length
        }
        for number, length in _grown_from(corpus.open(file), earlier) if earlier else ():
            seen[number] = length
        found[file] = FileNovelty(own, seen)
    return found


def trimmed(seen: Lengths, keeps_new: bool, passages: Iterable[Passage]) -> Iterator[Passage]:
    """Of each document, only what is new or only what is old."""
    for number, start, (content, ends) in _placed(passages):
        cut = max(0, seen[number] - start)
        if keeps_new and (cut < len(content) or seen[number] < start):
            yield Passage(content[cut:], ends)
        elif not keeps_new and cut:
            yield Passage(content[:cut], bool(cut <= len(content)))


def _entries(passages: Iterable[Passage]) -> np.ndarray:
    stream = io.BytesIO()
    for _ in entered(passages, stream):
        pass
    return np.frombuffer(stream.getvalue(), ENTRY)


def _grown_from(
    passages: Iterable[Passage], earlier: dict[int, tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Each document that begins with its `earlier` one, and how much of it is old. If it has gained
    only white space, that is all.
    """
    prefix, has_more = xxh3_64(), False
    for number, start, (content, ends) in _placed(passages):
        if number not in earlier:
            continue
        length, digest = earlier[number]
        cut = max(0, length - start)
        prefix.update(Passage(content[:cut], ends).to_bytes())
        has_more |= not isinstance(content, str) or bool(content[cut:].strip())
        if ends:
            if prefix.intdigest() == digest:
                yield number, length if has_more else start + len(content)
            prefix, has_more = xxh3_64(), False


def _placed(passages: Iterable[Passage]) -> Iterator[tuple[int, int, Passage]]:
    """With its document's number, and where in that it begins."""
    number = start = 0
    for passage in passages:
        yield number, start, passage
        number += passage.ends_document
        start = 0 if passage.ends_document else start + len(passage.content)
