"""One pass over a corpus, which finds its size, its faults and its documents' hashes."""

from array import array
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from lmkiln.errors import UserError
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.records import Faults

BUCKETS = 2**16


def bucket_of(first_passage: bytes) -> int:
    return xxhash.xxh3_64_intdigest(first_passage) % BUCKETS


@dataclass
class Census:
    documents: int = 0
    characters: int = 0
    bytes: int = 0  # Of the text, as UTF-8.
    ids: int = 0  # Ready ones.
    largest_id: int = -1
    largest_id_place: str = ""
    skipped: int = 0
    notices: list[str] = field(default_factory=list)

    def count(self, corpus: Corpus) -> Iterator[tuple[int, int, int]]:
        """Adds `corpus`, and yields each document's hash, bucket and length."""
        before, hasher, length, bucket = self.documents, xxhash.xxh3_64(), 0, None
        faults = []
        for path in corpus.files:
            documents = corpus.open(path)
            for passage in documents:
                content, data = passage.content, passage.to_bytes()
                if isinstance(content, str):
                    self.characters += len(content)
                    self.bytes += len(data)
                else:
                    self.ids += len(content)
                    if (largest := int(content.max())) > self.largest_id:
                        self.largest_id = largest
                        self.largest_id_place = documents.faults.place(documents.number)
                hasher.update(data)
                length += len(content)
                bucket = bucket_of(data) if bucket is None else bucket
                if passage.ends_document:
                    self.documents += 1
                    yield hasher.intdigest(), bucket, length
                    hasher.reset()
                    length, bucket = 0, None
            faults.append(documents.faults)
        self.end_corpus(corpus, faults, before)

    def end_corpus(self, corpus: Corpus, faults: list[Faults], before: int) -> None:
        """There were `before` documents when it began."""
        faults = [fault for fault in faults if fault.skipped]
        self.skipped += sum(fault.skipped for fault in faults)
        self.notices += skip_notices(faults)
        if self.documents == before:
            cause = self.notices[-1] if faults else "empty, apart from white space."
            raise UserError(f"{corpus}: {'nothing is left to read. ' * bool(faults)}{cause}")


def skip_notices(faults: list[Faults]) -> list[str]:
    notices = [f"Skipped from here on: {fault.abandoned}" for fault in faults if fault.abandoned]
    if first := next((fault.first for fault in faults if fault.first), None):
        count = sum(fault.skipped - bool(fault.abandoned) for fault in faults)
        notices.append(f"Skipped {count:,} bad record(s). The first: {first}")
    return notices


class Sieve:
    """Finds the documents that are not trained on: copies, and those of the validation data.

    Only `deduplicate` takes memory for each document: 18 bytes, and as much again at the end.
    """

    def __init__(self, deduplicate: bool) -> None:
        self.leaked = array("Q")  # Numbers of documents.
        self._deduplicate, self._count = deduplicate, 0
        self._lengths = [0] * BUCKETS
        self._seen = array("Q"), array("H"), array("Q")

    def add(self, document: tuple[int, int, int], validation: Container[int]) -> None:
        digest, bucket, length = document
        if digest in validation:
            self.leaked.append(self._count)
        self._lengths[bucket] += length
        self._count += 1
        if self._deduplicate:
            for column, value in zip(self._seen, document, strict=True):
                column.append(value)

    def finish(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The numbers of the copies, and the length of all else in each bucket."""
        lengths = np.array(self._lengths, dtype=np.int64)
        digests, buckets, sizes = map(np.asarray, self._seen)
        order = digests.argsort(kind="stable")
        ordered = digests[order]
        copies = np.sort(order[1:][ordered[1:] == ordered[:-1]])
        np.subtract.at(lengths, buckets[copies], sizes[copies].astype(np.int64))
        return copies, lengths
