"""What a corpus holds, and which of its documents go where. It is worked out once and cached."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from lmkiln.cache import cache_folder, content_hashes, fingerprint, writing
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.decoding import named_encoding
from lmkiln.readers.formats import named_format
from lmkiln.readers.passages import Passage
from lmkiln.settings import encode
from lmkiln.store.census import Census, Sieve
from lmkiln.store.split import Part, Split, choose_split

T = TypeVar("T")


@dataclass(frozen=True)
class Sources:
    train: tuple[Corpus, ...]  # One, unless they have weights.
    validation: Corpus | None = None
    held_out: float | None = None  # The share of `train` to validate on, where there is no other.
    deduplicate: bool = False
    weights: tuple[float, ...] = ()
    packed: bool = True
    paired: bool = False  # Whether the records are rows of an input and an output.

    @cached_property
    def files(self) -> dict[str, str]:
        """What identifies each file, its part and how it is read, but not its place."""
        files: dict[str, str] = {}
        for number, corpus in enumerate(self.train):
            files |= {str(path): f"{name} source {number}" for path, name in _identities(corpus)}
        held = _identities(self.validation) if self.validation else ()
        return files | {f"--val {path}": f"{name} held out" for path, name in held}

    @property
    def share(self) -> float | None:
        return 0.0 if self.validation else self.held_out

    @property
    def parts(self) -> list[Part]:
        return ["train", "validation"] if self.validation or self.held_out != 0 else ["train"]


def _identities(corpus: Corpus) -> Iterator[tuple[Path, str]]:
    for path, digest in zip(corpus.files, content_hashes(corpus.files), strict=True):
        encoding = named_encoding(path, corpus.reading.encoding)
        yield path, f"{digest} {named_format(path)} {encoding[0]}"


@dataclass(frozen=True)
class Survey:
    key: str
    census: Census  # Of the training data, with the faults and ids of the validation data too.
    split: Split
    dropped: bytes = b""  # The numbers of the documents that are left out, as sorted int64.
    duplicates: int = 0
    leaked: int = 0  # Documents that the validation data has too.
    text_fields: list[str] = field(default_factory=list)

    def dropping(self) -> Iterator[bool]:
        """For each document in turn, whether it is left out."""
        after = 0
        for number in map(int, np.frombuffer(self.dropped, "<i8")):
            yield from itertools.repeat(False, number - after)
            yield True
            after = number + 1
        yield from itertools.repeat(False)

    def routed(self, sources: Sources) -> Iterator[Iterator[tuple[Part, Passage]]]:
        """For each source in turn, its passages with their parts."""
        dropping = self.dropping()

        def kept(corpus: Iterable[Passage]) -> Iterator[Passage]:
            begins, is_dropped = True, False
            for passage in corpus:
                is_dropped = next(dropping) if begins else is_dropped
                begins = passage.ends_document
                if not is_dropped:
                    yield passage

        for corpus in sources.train:
            yield self.split.route(kept(corpus) if self.dropped else corpus)

    def passages(self, sources: Sources, held_out_too: bool = False) -> Iterator[Passage]:
        routed = itertools.chain.from_iterable(self.routed(sources))
        return (passage for part, passage in routed if held_out_too or part == "train")


def survey(sources: Sources, take: Callable[[Sources, str], Survey] | None = None) -> Survey:
    """Reads every record, so that a bad one is found before any work is done."""
    reading = encode(replace(sources.train[0].reading, encoding=()))
    settings = [reading, sources.share, sources.deduplicate, bool(sources.weights), sources.paired]
    key = fingerprint([*sources.files.values(), *settings])
    path = cache_folder(key) / "survey.msgpack"
    return cached_record(path, Survey, lambda: (take or _survey_text)(sources, key))


def cached_record(path: Path, kind: type[T], find: Callable[[], T]) -> T:
    """The one kept at `path`; or else it is found, and kept there."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)
    found = find()
    with writing(path), atomic(path) as draft:
        draft.write_bytes(msgspec.msgpack.encode(found))
    return found


def _survey_text(sources: Sources, key: str) -> Survey:
    found, lengths, kept = sift(sources, key, Census.count)
    fields = sorted({name for corpus in sources.train for name in corpus.text_fields()})
    return replace(found, split=choose_split(lengths, sources.share, kept), text_fields=fields)


def sift(
    sources: Sources, key: str, count: Callable[[Census, Corpus], Iterator[tuple[int, int, int]]]
) -> tuple[Survey, NDArray[np.int64], set[int]]:
    """A survey with nothing held out yet, each bucket's length, and buckets not to hold out."""
    census, held = Census(), set[int]()
    if sources.validation:
        held = {digest for digest, _, _ in count(census, sources.validation)}
        census = replace(census, documents=0, characters=0, bytes=0, ids=0)
    sieve, first_buckets = Sieve(sources.deduplicate), set()
    for corpus in sources.train:
        for number, document in enumerate(count(census, corpus)):
            sieve.add(document, held)
            if sources.weights and not number:  # So that a small source is not held out whole.
                first_buckets.add(document[1])
    copies, lengths = sieve.finish()
    leaked = np.asarray(sieve.leaked, dtype=np.int64)
    if len(leaked) == census.documents:
        census.notices.append(
            "--val is the training data itself, so the validation loss cannot show overfitting."
        )
        leaked = leaked[:0]
    dropped = np.union1d(copies, leaked).astype("<i8")
    found = Survey(key, census, Split(), dropped.tobytes(), len(copies), len(dropped) - len(copies))
    return found, lengths, first_buckets


def check_ids(census: Census, size: int) -> None:
    if census.largest_id >= size:
        raise UserError(
            f"{census.largest_id_place}: holds the id {census.largest_id}, but the vocabulary has "
            f"{size:,} tokens. Pass --vocab with the one that the ids came from."
        )
