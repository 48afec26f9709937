"""What a corpus holds, and which of it is held out. It is worked out once and cached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from lmkiln.cache import writing
from lmkiln.data.counts import Counts
from lmkiln.data.dedup.duplicates import Duplicates
from lmkiln.data.labels import Labels
from lmkiln.data.split.seen import Seen
from lmkiln.data.split.selection import Part, Split
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.decoding import named_encoding
from lmkiln.readers.formats.table import named_format
from lmkiln.readers.sources.source import Source, fingerprints, origins

T = TypeVar("T")


@dataclass(frozen=True)
class Sources:
    train: tuple[Corpus, ...]  # One, unless they have weights.
    validation: Corpus | None = None
    held_out: float | None = None  # The fraction of `train` to validate on, without `validation`.
    deduplicate: bool = False
    weights: tuple[float, ...] = ()
    packed: bool = True
    separator: str | None = None  # Between the words of a row, where the user has given one.
    inputs: tuple[tuple[Source, ...], ...] = ()  # Whose validation text is scored apart.
    excluded: Path | None = None  # The ledger of an earlier run, whose held-out text is left out.
    trained_on: Seen | None = None  # By that run. None of it is held out now.
    selection: str = ""  # A fingerprint of those, and of how the files are trimmed.

    @cached_property
    def files(self) -> dict[str, str]:
        """What identifies each file, its split and how it is read, but not its path."""
        files: dict[str, str] = {}
        for number, corpus in enumerate(self.train):
            files |= {
                str(path): f"{name} source {number}" for path, name in file_identities(corpus)
            }
        held = file_identities(self.validation) if self.validation else ()
        return files | {f"--val {path}": f"{name} held out" for path, name in held}

    @property
    def paths(self) -> list[Path]:
        corpora = filter(None, [*self.train, self.validation])
        return origins(source for corpus in corpora for source in corpus.files)

    @cached_property
    def input_numbers(self) -> list[int]:
        """For each file that validation text comes from."""
        numbers = {file: n for n, files in enumerate(self.inputs) for file in files}
        corpora = [self.validation] if self.validation else self.train
        return [numbers.get(file, 0) for corpus in corpora for file in corpus.files]

    def restricted_to(self, fingerprints: Sequence[str]) -> "Sources":
        """With only the files that have those, in that order; or else with all."""
        wanted = list(reversed(fingerprints))

        def kept(corpus: Corpus, prefix: str = "") -> Corpus:
            files = []
            for file in corpus.files:
                if wanted[-1:] == [self.files[f"{prefix}{file}"]]:
                    wanted.pop()
                    files.append(file)
            return replace(corpus, files=tuple(files))

        train = tuple(map(kept, self.train))
        held = self.validation and kept(self.validation, "--val ")
        if wanted or not all(corpus.files for corpus in train):
            return self
        held = held if held and held.files else None
        left = {file for corpus in filter(None, [*train, held]) for file in corpus.files}
        inputs = tuple(files for files in self.inputs if left.intersection(files))
        return replace(self, train=train, validation=held, inputs=inputs)

    @property
    def held_out_fraction(self) -> float | None:
        return 0.0 if self.validation else self.held_out

    @property
    def splits(self) -> list[Part]:
        return ["train", "validation"] if self.validation or self.held_out != 0 else ["train"]


def file_identities(corpus: Corpus) -> Iterator[tuple[Source, str]]:
    for source, digest in zip(corpus.files, fingerprints(corpus.files), strict=True):
        files = filter(None, [source, source.outputs])
        encodings = " ".join(str(named_encoding(x.name, corpus.reading.encoding)[0]) for x in files)
        yield source, f"{digest} {source.format or named_format(source.name)} {encodings}"


@dataclass(frozen=True)
class CorpusStats:
    key: str
    counts: Counts  # Of the training data, with the faults and ids of the validation data too.
    split: Split
    duplicates: Duplicates = field(default_factory=Duplicates)  # What --deduplicate drops.
    text_fields: list[str] = field(default_factory=list)
    has_words: bool = False  # Whether rows are of ids or commands, and not of prose.
    labels: Labels | None = None


def cached_record(
    path: Path, kind: type[T], find: Callable[[], T], is_sound: Callable[[T], bool] = lambda _: True
) -> T:
    """The value cached at `path`. If there is no sound one, `find` computes it."""
    with suppress(OSError, msgspec.DecodeError):
        if is_sound(cached := msgspec.msgpack.decode(path.read_bytes(), type=kind)):
            return cached
    found = find()
    with writing(path), atomic(path) as draft:
        draft.write_bytes(msgspec.msgpack.encode(found))
    return found


def check_split(sources: Sources, split: Split) -> None:
    if split.dropped == split.size:
        raise UserError(
            f"{sources.train[0]}: all of it is in the validation data too ({sources.validation}), "
            "so nothing is left to train on. Give --val other data, or leave it out."
        )


def check_ids(counts: Counts, size: int) -> None:
    if counts.largest_id >= size:
        raise UserError(
            f"{counts.largest_id_place}: holds the id {counts.largest_id}, but the vocabulary has "
            f"{size:,} tokens. Pass --vocab with the one that the ids came from."
        )
