"""A run's data, as files to prepare or as a store that was prepared before."""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.pipeline.choosing import Wanted, choose_vocabulary
from lmkiln.pipeline.function_data import Functions, functions_of
from lmkiln.pipeline.layers import read_recipe
from lmkiln.pipeline.recipe import Recipe
from lmkiln.readers.corpus import Corpus
from lmkiln.readers.named_splits import named_splits, tell_splits
from lmkiln.readers.paths import Data, find_files, find_sources, is_store, names_of
from lmkiln.store.pairs import survey_pairs
from lmkiln.store.prepare import make_store, store_key, tokenize
from lmkiln.store.survey import Sources, Survey, survey
from lmkiln.store.tokens import TokenStore, open_store, read_index
from lmkiln.terminal import say, warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.load import saved_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary


@dataclass(frozen=True)
class Files:
    sources: Sources

    @property
    def identity(self) -> Mapping[str, str]:
        return self.sources.files

    @property
    def paths(self) -> list[Path]:
        corpora = filter(None, [*self.sources.train, self.sources.validation])
        return [path for corpus in corpora for path in corpus.files]

    @cached_property
    def survey(self) -> Survey:
        return survey(self.sources, survey_pairs if self.sources.paired else None)

    def key(self, vocabulary: Vocabulary) -> str:
        return store_key(self.sources, self.survey, vocabulary)

    def store(self, vocabulary: Vocabulary) -> TokenStore:
        return tokenize(self.sources, self.survey, vocabulary)

    def write(self, folder: Path, vocabulary: Vocabulary) -> None:
        make_store(folder, self.sources, self.survey, vocabulary)

    def vocabulary(self, wanted: Wanted) -> Vocabulary:
        self._tell_findings()
        return choose_vocabulary(self.sources, self.survey, wanted)

    def _tell_findings(self) -> None:
        found = self.survey
        if found.text_fields not in ([], ["text"]):
            say(f"The documents are in the field(s) {', '.join(found.text_fields)}.")
        for notice in found.census.notices:
            warn(notice)
        if self.sources.train[0].reading.padding == "auto":
            for token, count in found.census.padding.items():
                say(
                    f"The id {token} pads the rows, and is left out {count:,} times. "
                    "--set data.padding=none keeps it."
                )
        if found.duplicates:
            say(f"{found.duplicates:,} duplicate document(s) are left out.")
        if dropped := found.split.dropped:
            unit = "row" if self.sources.paired else "id" if found.census.ids else "character"
            say(
                f"{dropped:,} {unit}(s), {dropped / found.split.size:.1%} of the data, are left "
                "out of training, because they overlap the validation data."
            )


@dataclass(frozen=True)
class Store:
    folder: Path

    @property
    def identity(self) -> Mapping[str, str]:
        return {str(self.folder): read_index(self.folder).key}

    @property
    def paths(self) -> list[Path]:
        return [self.folder / "train.bin"]

    def store(self, vocabulary: Vocabulary) -> TokenStore:
        return open_store(self.folder, vocabulary)

    def vocabulary(self, wanted: Wanted) -> Vocabulary:
        own, old = saved_vocabulary(self.folder), wanted.inherited
        index = read_index(self.folder)
        made = "similarity" if index.parts["train"].groups else "text"
        made = "seq2seq" if index.paired else made
        needed = "text" if wanted.task in ("causal", "span") else wanted.task
        if made != needed or (wanted.task == "span" and not own.sentinel_ids):
            raise UserError(
                f"{self.folder}: made for another task. Give prepare and train one --recipe."
            )
        if old and old.kind != "numbers" and not own.begins_with(old):
            raise UserError(
                f"{self.folder}: its vocabulary is not that of --from. "
                "Prepare it again, with that model as --vocab."
            )
        return own


Source = Files | Functions | Store


def find_data(data: Data, val: Data | None, recipe: Recipe) -> Source:
    names = names_of(data)
    if not (len(names) == 1 and is_store(folder := Path(names[0]).expanduser())):
        return unprepared(names, val, recipe)
    if val is not None:
        raise UserError(f"--val: {folder} has its own validation part. Pass it to lmkiln prepare.")
    usual = read_recipe(recipe.task.name, {}, {})
    if (recipe.data, recipe.vocab) != (usual.data, usual.vocab):
        warn(f"{folder} is already prepared, so the data and vocab settings have no effect.")
    return Store(folder)


def unprepared(data: Data, val: Data | None, recipe: Recipe) -> Files | Functions:
    return (functions_of if recipe.task.name == "similarity" else files_of)(data, val, recipe)


def files_of(data: Data, val: Data | None, recipe: Recipe) -> Files:
    settings, reading, validation = recipe.data, recipe.data.reading, None
    sources = _without(find_sources(data), vocabulary_files(recipe), "--vocab")
    splits = named_splits([x for files in sources for x in files]) if settings.named_splits else {}
    if val is not None:
        validation = Corpus(tuple(find_files(val)), reading)
        sources = _without(sources, validation.files, "--val")
        splits = {path: splits[path] for files in sources for path in files if path in splits}
    if splits:
        held = tuple(path for path in splits if splits[path] == "validation")
        validates = bool(held) and val is None and not settings.held_out
        validation = Corpus(held, reading) if validates else validation
        sources = [[path for path in files if path not in splits] for files in sources]
        tell_splits(splits, validates)
    if not any(sources):
        raise UserError("--val has every training file, so none is left to train on.")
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
    paired = recipe.task.name == "seq2seq"
    separator = recipe.vocab.separator if paired and recipe.vocab.separator != " " else None
    return Files(Sources(train, validation, *options, paired, separator))


def vocabulary_files(recipe: Recipe) -> set[Path]:
    """All that --vocab names, which may lie in the data's folder. Unlike `word_files`, this
    refuses nothing: they may be on the Hub, or gone by the time a run resumes.
    """
    names = names_of(recipe.vocab.kind) if recipe.vocab.kind not in KINDS else []
    found = {Path(name).expanduser() for name in names}
    found |= {Path(match) for path in found for match in glob.glob(str(path), recursive=True)}
    return {inner for path in found for inner in (path.rglob("*") if path.is_dir() else [path])}


def _without(sources: list[list[Path]], others: Iterable[Path], flag: str) -> list[list[Path]]:
    held = {path.resolve() for path in others}
    rest = [[path for path in files if path.resolve() not in held] for files in sources]
    if not any(rest):
        return sources
    if left_out := sum(map(len, sources)) - sum(map(len, rest)):
        say(f"{left_out} file(s) of {flag} are left out of training.")
    return rest
