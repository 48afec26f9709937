"""What a corpus holds, and which of its documents go where. It is worked out once and cached."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from lmkiln.cache import cache_folder, content_hashes, fingerprint, writing
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.decoding import named_encoding
from lmkiln.readers.formats import named_format
from lmkiln.readers.passages import Passage
from lmkiln.settings import encode
from lmkiln.store.census import Census, Digests
from lmkiln.store.split import TEXT, Part, Route, Router, Split, choose_split
from lmkiln.store.units import BLOCK, Units, text_units

T = TypeVar("T")

_BLOCKS = BLOCK, BLOCK // 8, BLOCK // 64  # Smaller ones are for a corpus of very few units.
_FEWEST_UNITS = 4
_SMALL_CORPUS = 2**21


@dataclass(frozen=True)
class Sources:
    train: tuple[Corpus, ...]  # One, unless they have weights.
    validation: Corpus | None = None
    held_out: float | None = None  # The share of `train` to validate on, where there is no other.
    deduplicate: bool = False
    weights: tuple[float, ...] = ()
    packed: bool = True
    paired: bool = False  # Whether the records are rows of an input and an output.
    separator: str | None = None  # Between the words of a row, where the user has given one.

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
    copies: bytes = b""  # The numbers of the documents that --deduplicate drops, as sorted int64.
    text_fields: list[str] = field(default_factory=list)
    has_words: bool = False  # Whether rows are of ids or commands, and not of prose.

    @property
    def duplicates(self) -> int:
        return len(self.copies) // 8

    def copying(self) -> Iterator[bool]:
        """For each document in turn, whether it is dropped as a copy."""
        after = 0
        for number in map(int, np.frombuffer(self.copies, "<i8")):
            yield from itertools.repeat(False, number - after)
            yield True
            after = number + 1
        yield from itertools.repeat(False)

    def routed(self, sources: Sources) -> Iterator[Iterator[tuple[Route, Passage]]]:
        """For each source in turn, its passages with their parts."""
        router, copying = Router(self.split), self.copying()

        def routed(corpus: Corpus) -> Iterator[tuple[Route, Passage]]:
            begins, is_copy = True, False
            for passage in corpus:
                is_copy = next(copying) if begins else is_copy
                begins = passage.ends_document
                yield from (piece for piece in router.route(passage) if not is_copy)

        return map(routed, sources.train)

    def passages(self, sources: Sources, held_out_too: bool = False) -> Iterator[Passage]:
        routed = itertools.chain.from_iterable(self.routed(sources))
        return (passage for route, passage in routed if held_out_too or route.part == "train")


def survey(sources: Sources, take: Callable[[Sources, str], Survey] | None = None) -> Survey:
    """Reads every record, so that a bad one is found before any work is done."""
    reading = encode(replace(sources.train[0].reading, encoding=()))
    settings = [reading, sources.share, sources.deduplicate, bool(sources.weights), sources.paired]
    key = fingerprint([*sources.files.values(), *settings, sources.separator])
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
    for block in _BLOCKS:
        found = _survey_in_blocks(sources, key, block)
        split = found.split
        may_share_a_header = sources.share != 0 and not split.held and split.size < _SMALL_CORPUS
        if split.units >= _FEWEST_UNITS and not may_share_a_header:
            break
    check_split(sources, found.split)
    if sources.share != 0 and not found.split.held:
        if found.split.size < 2:
            raise UserError(f"{sources.train[0]}: too small to split. Give more text.")
        fraction = sources.share or TEXT.fraction(found.split.size)
        found.census.notices.append(
            "The corpus only repeats one text, so the validation loss cannot show overfitting."
        )
        return replace(found, split=found.split.with_end_held(fraction))
    return found


def _survey_in_blocks(sources: Sources, key: str, block: int) -> Survey:
    census, digests, starts = Census(), Digests(), list[int]()
    given = None
    if sources.validation:
        given = text_units(census.count(sources.validation), block, exact=True, both_ways=True)

    def counted() -> Iterator[Passage]:
        census.forget_sizes()
        for corpus in sources.train:
            starts.append(census.characters + census.ids)
            yield from census.count(corpus, digests if sources.deduplicate else None)

    def units() -> Iterator[Units]:
        passages = itertools.chain(*sources.train) if starts else counted()
        return text_units(passages, block, exact=given is not None)

    split = choose_split(units, given, TEXT, sources.share, starts if sources.weights else ())
    split = replace(split, seen=replace(split.seen, block=block))
    fields = sorted({name for corpus in sources.train for name in corpus.text_fields()})
    return Survey(key, census, split, digests.copies(), fields)


def check_split(sources: Sources, split: Split) -> None:
    if split.dropped == split.size:
        raise UserError(
            f"{sources.train[0]}: all of it is in the validation data too ({sources.validation}), "
            "so nothing is left to train on. Give --val other data, or leave it out."
        )


def check_ids(census: Census, size: int) -> None:
    if census.largest_id >= size:
        raise UserError(
            f"{census.largest_id_place}: holds the id {census.largest_id}, but the vocabulary has "
            f"{size:,} tokens. Pass --vocab with the one that the ids came from."
        )
