"""Compiled functions, each in several forms: folders of builds, or UniASM's records.

In a store, the main column has the ids of each form, and "groups" where each function's forms end.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.asm.extraction import holds_code
from lmkiln.asm.features import MARK, numbered_features
from lmkiln.asm.tokens import CONSTANTS
from lmkiln.cache import cache_folder, fingerprint
from lmkiln.config.recipe import DataSettings, Recipe
from lmkiln.config.values import encode
from lmkiln.data.corpus_stats import cached_record
from lmkiln.data.dataset import RawDataset, Schema, TokenizerRequest, tokenizer_files
from lmkiln.data.schemas.builds import Project, find_projects, paired_functions
from lmkiln.data.schemas.function_records import PairRecords
from lmkiln.data.split.functions import Findings, FunctionFiles, Named
from lmkiln.data.store.cache import cached_store, finish_store
from lmkiln.data.store.index import FORMAT, StoreIndex
from lmkiln.data.store.store import TokenStore
from lmkiln.data.store.writer import store_writer
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.sources.discovery import find_sources, without, without_files
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.readers.sources.named_splits import named_splits, tell_splits
from lmkiln.readers.sources.source import Source, fingerprints, origins
from lmkiln.terminal import say, warn
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.extend import with_tokens
from lmkiln.tokenizer.instructions import RESERVED, checked, has_token, instruction_list
from lmkiln.tokenizer.lists import number_list
from lmkiln.tokenizer.load import Listing, load_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer

_LISTING = Listing(words_only=True)
_FEWEST_FUNCTIONS = 2  # A token of fewer is unknown, so that the unknown token is trained too.
_UNIASM_VOCAB_SIZE = 21_000


def reads_features(tokenizer: Tokenizer) -> bool:
    """Whether a model with it reads a function's features, and not its instructions."""
    return has_token(tokenizer, MARK)


@dataclass(frozen=True)
class FunctionDataset(RawDataset):
    """What builds and records share."""

    files: Mapping[Source, str]  # With each one's role in the data, for the cache key.
    settings: DataSettings

    @cached_property
    def identity(self) -> Mapping[str, str]:
        hashes = fingerprints(list(self.files))
        return {
            str(path): f"{x} {self.files[path]}" for path, x in zip(self.files, hashes, strict=True)
        }

    @property
    def paths(self) -> list[Path]:
        return origins(self.files)

    @property
    def _key(self) -> str:
        return fingerprint(["functions", *self.identity.values(), encode(self.settings)])

    def store_key(self, tokenizer: Tokenizer) -> str:
        return fingerprint([FORMAT, self._key, tokenizer.digest()])

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        folder = cache_folder(self._key) / f"tokens-{self.store_key(tokenizer)[:16]}"
        return cached_store(folder, tokenizer, lambda: self.write_store(folder, tokenizer))

    def functions(self, tokenizer: Tokenizer) -> Iterator[Named]:
        """All that were read, but for those of --val."""
        self._findings(tokenizer)
        return self._spool(tokenizer).read("train")

    def write_store(self, folder: Path, tokenizer: Tokenizer) -> None:
        found = self._findings(tokenizer)
        if found.duplicates:
            say(f"{found.duplicates:,} duplicate function(s) are left out.")
        if found.split.dropped:
            say(f"{found.split.dropped:,} function(s) like those of validation are not trained on.")
        routed = self._spool(tokenizer).routed(found.split)
        with atomic(folder) as draft:
            draft.mkdir()
            with store_writer(draft, tokenizer) as writer:
                for split, forms in routed:
                    ids = tokenizer.encode_batch(forms)
                    column = writer.column(split)
                    column.append(np.concatenate(ids), np.cumsum(list(map(len, ids))))
                    groups = writer.column(split, "groups", "scalar", "<i8")
                    groups.append(np.array([column.index.documents]))
            splits = {
                name: columns
                for name, columns in writer.splits.items()
                if columns["groups"].shards[0].values >= 2
            }
            if "train" not in splits:
                raise UserError("The data has under two pairs of functions to train on.")
            if "validation" not in splits and self.settings.held_out != 0:
                warn("Under two functions are left to validate on, so there is no validation.")
            index = StoreIndex(self.store_key(tokenizer), Functions.name, splits)
            finish_store(draft, tokenizer, index, found.split.seen)

    def summary(self, store: TokenStore) -> dict[str, Any]:
        groups = (split.groups for split in store.splits.values())
        return {"functions": sum(len(ends) for ends in groups if ends is not None)}

    def tokenizer(self, request: TokenizerRequest) -> Tokenizer:
        settings, old = request.settings, request.inherited
        if old is not None and old.kind != "numbers":
            if settings.kind not in KINDS and isinstance(self, _Builds):
                say("The model brings its own tokenizer, so --vocab has no effect.")
            chosen: Tokenizer = checked(old)
        elif settings.kind not in KINDS:
            chosen = checked(load_tokenizer(settings.kind, _LISTING))
        elif old is not None and isinstance(self, _Builds):
            raise UserError("--from: the model has no tokenizer. Pass --vocab with its tokens.")
        elif settings.kind not in ("words", "auto"):
            raise UserError(f"--vocab {settings.kind}: a token is an instruction. Leave it out.")
        else:
            chosen = self._built(settings.size or request.model_size, settings.kind == "auto")
        return with_tokens(chosen, settings.add) if settings.add else chosen

    def _findings(self, tokenizer: Tokenizer) -> Findings:
        spool = self._spool(tokenizer)
        path = spool.folder / "findings.msgpack"
        if not spool.exist():
            path.unlink(missing_ok=True)
        return cached_record(path, Findings, lambda: self._scan(spool, tokenizer))

    @abstractmethod
    def _spool(self, tokenizer: Tokenizer) -> FunctionFiles: ...

    @abstractmethod
    def _scan(self, spool: FunctionFiles, tokenizer: Tokenizer) -> Findings: ...

    @abstractmethod
    def _built(self, size: int | None, of_features: bool) -> Tokenizer: ...


@dataclass(frozen=True)
class _Records(FunctionDataset):
    train: PairRecords
    validation: PairRecords | None
    listed: str | tuple[str, ...] | None  # The token list that the ids are of, if it was named.

    def _spool(self, tokenizer: Tokenizer) -> FunctionFiles:
        return FunctionFiles(cache_folder(self._key) / f"functions-{tokenizer.digest()[:16]}")

    def _scan(self, spool: FunctionFiles, tokenizer: Tokenizer) -> Findings:
        if reads_features(tokenizer):
            raise UserError(
                "The model reads a function's features, which UniASM's records do not have. "
                "Give it binaries or listings."
            )
        if tokenizer.kind == "numbers":
            own = tokenizer
        elif self.listed:
            own = checked(load_tokenizer(self.listed, _LISTING))
        else:
            own = checked(tokenizer)
            say("The records' ids are taken to be those of the model's own tokenizer.")

        def functions(records: PairRecords) -> Iterator[Named]:
            """Records have no names, so a pair goes by one of its forms."""
            for group in records.groups(own):
                forms = [own.decode(ids.tolist()) for ids in group]
                yield min(forms), forms

        given = functions(self.validation) if self.validation else None
        return spool.scan(functions(self.train), given, self.settings.held_out, False)

    def _built(self, size: int | None, of_features: bool) -> Tokenizer:
        say(
            "These are ids without a tokenizer. Before the model can embed binaries, "
            "give it one with lmkiln export --vocab."
        )
        return number_list(size or _UNIASM_VOCAB_SIZE, boundary=False)


@dataclass(frozen=True)
class _Builds(FunctionDataset):
    train: Mapping[str, Project]
    validation: Mapping[str, Project]

    def _spool(self, tokenizer: Tokenizer) -> FunctionFiles:
        name = "functions-features" if reads_features(tokenizer) else "functions"
        return FunctionFiles(cache_folder(self._key) / name)

    def _scan(self, spool: FunctionFiles, tokenizer: Tokenizer) -> Findings:
        options = self.settings.skip_bad, reads_features(tokenizer)
        given = paired_functions(self.validation, *options) if self.validation else None
        train = paired_functions(self.train, *options)
        return spool.scan(train, given, self.settings.held_out, deduplicates=True)

    def _built(self, size: int | None, of_features: bool) -> Tokenizer:
        """It has every constant: one that training never saw still tells functions apart."""
        if size is not None and size <= len(RESERVED):
            raise UserError(f"--vocab-size {size}: the first {len(RESERVED)} tokens are reserved.")
        marks = [MARK] if of_features else []
        counts = self._findings(instruction_list(marks)).tokens
        seen = (token for token, n in counts.items() if n >= _FEWEST_FUNCTIONS)
        numbered = numbered_features() if of_features else map(str, range(CONSTANTS))
        tokens = dict.fromkeys([*marks, *seen, *numbered])
        return instruction_list(itertools.islice(tokens, size and size - len(RESERVED)))


class Functions(Schema):
    name = "functions"

    def open(self, data: Data, val: Data | None, recipe: Recipe) -> FunctionDataset:
        return _open(data, val, recipe)


def _open(data: Data, val: Data | None, recipe: Recipe) -> FunctionDataset:
    settings = recipe.data
    if settings.weights:
        raise UserError("--weights is not for functions: an epoch has each of them once.")
    reading, data = settings.reading, inputs_of(data)
    val = None if val is None else inputs_of(val)
    if any(map(holds_code, find_sources(data, reading, "code"))):
        validation = find_projects(val, reading) if val else {}
        projects = find_projects(data, reading)
        taken = {Path(name).resolve() for name in validation}
        train = {k: v for k, v in projects.items() if Path(k).resolve() not in taken}
        if not train:
            raise UserError("--val has every project, so none is left to train on.")
        roles = {
            path: f"{name in validation} {number} {list(project).index(build)} {path.base_name}"
            for number, (name, project) in enumerate({**train, **validation}.items())
            for build, paths in project.items()
            for path in paths
        }
        return _Builds(roles, settings, train, validation)
    listed = None if recipe.vocab.kind in KINDS else recipe.vocab.kind
    found = [find_sources(data, reading, "records")]
    (files,) = without_files(found, tokenizer_files(recipe.vocab))
    held = find_sources(val, reading, "records") if val else []
    if splits := named_splits(files) if settings.named_splits else {}:
        held = held or [path for path in files if splits.get(path) == "validation"]
        files = [path for path in files if path not in splits]
        tell_splits(splits, validates=not val)
    (files,) = without([files], held, "--val")
    roles = dict.fromkeys(files, "train") | dict.fromkeys(held, "held out")
    if isinstance(listed, str) and Path(listed).is_file():  # It says what the ids mean.
        roles[Source.of(Path(listed))] = "vocabulary"
    records = PairRecords(held, settings.reading) if held else None
    return _Records(roles, settings, PairRecords(files, settings.reading), records, listed)
