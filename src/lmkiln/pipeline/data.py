"""A run's data, as files to prepare or as a store that was prepared before."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.pipeline.recipe import DataSettings, VocabSettings
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.paths import Data, find_files, find_sources, names_of
from lmkiln.store.prepare import build_vocabulary, tokenize
from lmkiln.store.survey import Sources, Survey, survey
from lmkiln.store.tokens import TokenStore, open_store, read_index
from lmkiln.terminal import say, warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.extend import extended, token_texts
from lmkiln.vocab.lists import number_list
from lmkiln.vocab.load import load_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary

_MOST_NUMBERS = 2**22  # An id beyond this is likelier a misread file than a token.


@dataclass(frozen=True)
class Wanted:
    """What has a say in the vocabulary."""

    settings: VocabSettings
    size_for: Callable[[int], int]  # The size that suits a corpus of so many bytes.
    rows: int | None = None  # The model's, where they are fixed.
    inherited: Vocabulary | None = None  # That of the model being continued.


@dataclass(frozen=True)
class Files:
    sources: Sources

    @property
    def identity(self) -> Mapping[str, str]:
        return self.sources.files

    @cached_property
    def survey(self) -> Survey:
        return survey(self.sources)

    def store(self, vocabulary: Vocabulary) -> TokenStore:
        return tokenize(self.sources, self.survey, vocabulary)

    def vocabulary(self, wanted: Wanted) -> Vocabulary:
        self._tell_findings()
        settings, old = wanted.settings, wanted.inherited
        if settings.kind not in KINDS:
            chosen = load_vocabulary(settings.kind, settings.separator)
            if old and old.kind != "numbers":
                chosen = _joined(old, chosen, settings.size)
        else:
            chosen = self._grown(old, settings) if old else self._built(wanted)
        chosen = extended(chosen, settings.add) if settings.add else chosen
        if old and len(chosen) > len(old):
            say(f"{len(chosen) - len(old):,} new token(s) come after the model's {len(old):,}.")
        return chosen

    def _built(self, wanted: Wanted) -> Vocabulary:
        census, settings = self.survey.census, wanted.settings
        if census.largest_id < 0:
            size = settings.size
            if size is None and settings.kind in ("bpe", "unigram"):
                size = wanted.rows or wanted.size_for(census.bytes)
            return self._build(settings, size)
        if census.characters or census.largest_id >= _MOST_NUMBERS:
            raise UserError(
                f"{census.largest_id_place}: holds token ids, up to {census.largest_id:,}. "
                "Pass --vocab with the vocabulary that they came from."
            )
        say(
            "These are ids without a vocabulary, so the model will write ids. --vocab gives it one."
        )
        size = wanted.rows or settings.size or census.largest_id + 1
        return number_list(size, boundary=self.sources.packed and not wanted.rows)

    def _grown(self, old: Vocabulary, settings: VocabSettings) -> Vocabulary:
        """By the corpus's characters or words, if those were asked for."""
        if old.kind == "numbers" or self.survey.census.largest_id >= 0:
            return old
        if settings.kind == "char" or settings.kind == old.kind == "words":
            found = self._build(settings, None, old.separator)
            return extended(old, token_texts(found), settings.size)
        if settings.kind == "words" or (settings.size or 0) > len(old):
            raise UserError(
                f"--from: the model's vocabulary cannot grow by {settings.kind} tokens. Add to it "
                "with --vocab char, --add-tokens, or --vocab and a file of tokens."
            )
        return old

    def _build(
        self, settings: VocabSettings, size: int | None, separator: str | None = None
    ) -> Vocabulary:
        if settings.separator and settings.kind != "words":
            raise UserError("--separator is for words. Pass --vocab words too, or a list of words.")
        separator = separator or settings.separator
        return build_vocabulary(self.sources, self.survey, settings.kind, size, separator)

    def _tell_findings(self) -> None:
        found = self.survey
        if found.text_fields not in ([], ["text"]):
            say(f"The documents are in the field(s) {', '.join(found.text_fields)}.")
        for notice in found.census.notices:
            warn(notice)
        if found.duplicates:
            say(f"{found.duplicates:,} duplicate document(s) are left out.")
        if found.leaked:
            say(f"{found.leaked:,} document(s) are left out of training, because --val has them.")


def _joined(old: Vocabulary, given: Vocabulary, size: int | None) -> Vocabulary:
    if len(given) > len(old) and old.ids().items() <= given.ids().items():
        return given  # The user has extended it.
    known = old.ids().keys() >= given.ids().keys()
    return old if known else extended(old, token_texts(given), size)


@dataclass(frozen=True)
class Store:
    folder: Path

    @property
    def identity(self) -> Mapping[str, str]:
        return {str(self.folder): read_index(self.folder).key}

    def store(self, vocabulary: Vocabulary) -> TokenStore:
        return open_store(self.folder)

    def vocabulary(self, wanted: Wanted) -> Vocabulary:
        own, old = Vocabulary.load(self.folder), wanted.inherited
        if old and old.kind != "numbers" and not old.ids().items() <= own.ids().items():
            raise UserError(
                f"{self.folder}: its vocabulary is not that of --from. "
                "Prepare it again, with that model as --vocab."
            )
        return own


def files_of(data: Data, val: Data | None, settings: DataSettings) -> Files:
    sources, reading, validation = find_sources(data), settings.reading, None
    if val is not None:
        validation = Corpus(tuple(find_files(val)), reading)
        sources = _without(sources, validation.files)
    if not settings.weights:
        sources = [[path for source in sources for path in source]]
    elif len(settings.weights) != len(sources):
        raise UserError(
            f"--weights: {len(settings.weights)} weight(s) for {len(sources)} source(s). "
            "Give one for each, and put a glob in quotes so that it counts as one."
        )
    elif empty := [name for name, files in zip(names_of(data), sources, strict=True) if not files]:
        raise UserError(f"{empty[0]}: has a weight, but no training file of its own.")
    train = tuple(Corpus(tuple(files), reading) for files in sources)
    options = settings.held_out, settings.deduplicate, settings.weights, settings.pack
    return Files(Sources(train, validation, *options))


def _without(sources: list[list[Path]], validation: Iterable[Path]) -> list[list[Path]]:
    held = {path.resolve() for path in validation}
    rest = [[path for path in files if path.resolve() not in held] for files in sources]
    if not any(rest):
        return sources
    if left_out := sum(map(len, sources)) - sum(map(len, rest)):
        say(f"{left_out} file(s) of --val are left out of training.")
    return rest
