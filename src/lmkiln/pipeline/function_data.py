"""The data of a similarity run: folders of builds, or UniASM's records."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lmkiln.asm.extraction import holds_code
from lmkiln.asm.tokens import CONSTANTS
from lmkiln.cache import cache_folder, content_hashes, fingerprint
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.pipeline.choosing import Wanted
from lmkiln.pipeline.recipe import DataSettings, Recipe
from lmkiln.readers.named_splits import named_splits, tell_splits
from lmkiln.readers.paths import Data, find_files
from lmkiln.settings import encode
from lmkiln.store.builds import Project, find_projects, paired_functions
from lmkiln.store.function_records import PairRecords
from lmkiln.store.function_split import Findings, FunctionFiles, Named
from lmkiln.store.groups import write_groups
from lmkiln.store.prepare import cached_store, finish_store
from lmkiln.store.survey import cached_record
from lmkiln.store.tokens import FORMAT, StoreIndex, TokenStore, id_type
from lmkiln.terminal import say, warn
from lmkiln.vocab.build import KINDS
from lmkiln.vocab.extend import with_tokens
from lmkiln.vocab.instructions import RESERVED, checked, instruction_list
from lmkiln.vocab.load import Listing, load_vocabulary
from lmkiln.vocab.vocabulary import Vocabulary

_LISTING = Listing(words_only=True)
_FEWEST_FUNCTIONS = 2  # A token of fewer is unknown, so that the unknown token is trained too.


@dataclass(frozen=True)
class _Functions:
    """What builds and records share."""

    files: Mapping[Path, str]  # With the place that each has in the data.
    settings: DataSettings

    @cached_property
    def identity(self) -> Mapping[str, str]:
        hashes = content_hashes(list(self.files))
        return {
            str(path): f"{x} {self.files[path]}" for path, x in zip(self.files, hashes, strict=True)
        }

    @property
    def paths(self) -> list[Path]:
        return list(self.files)

    @property
    def _key(self) -> str:
        return fingerprint(["functions", *self.identity.values(), encode(self.settings)])

    def key(self, vocabulary: Vocabulary) -> str:
        return fingerprint([FORMAT, self._key, vocabulary.digest()])

    def store(self, vocabulary: Vocabulary) -> TokenStore:
        folder = cache_folder(self._key) / f"tokens-{self.key(vocabulary)[:16]}"
        return cached_store(folder, vocabulary, lambda: self.write(folder, vocabulary))

    def functions(self, vocabulary: Vocabulary) -> Iterator[Named]:
        """All that were read, but for those of --val."""
        self._findings(vocabulary)
        return self._spool(vocabulary).read("train")

    def write(self, folder: Path, vocabulary: Vocabulary) -> None:
        found = self._findings(vocabulary)
        if found.duplicates:
            say(f"{found.duplicates:,} duplicate function(s) are left out.")
        if found.split.dropped:
            say(f"{found.split.dropped:,} function(s) like those of validation are not trained on.")
        routed = self._spool(vocabulary).routed(found.split)
        with atomic(folder) as draft:
            draft.mkdir()
            groups = ((part, vocabulary.encode_batch(forms)) for part, forms in routed)
            counts = write_groups(draft, vocabulary, groups)
            if counts["train"].groups < 2:
                raise UserError("The data has under two pairs of functions to train on.")
            if counts["validation"].groups < 2:
                if self.settings.held_out != 0:
                    warn("Under two functions are left to validate on, so there is no validation.")
                del counts["validation"]
            index = StoreIndex(
                FORMAT, self.key(vocabulary), id_type(len(vocabulary)), False, counts
            )
            finish_store(draft, vocabulary, index, found.split.seen)

    def vocabulary(self, wanted: Wanted) -> Vocabulary:
        settings, old = wanted.settings, wanted.inherited
        if old is not None and old.kind != "numbers":
            if settings.kind not in KINDS and isinstance(self, _Builds):
                say("The model brings its own vocabulary, so --vocab has no effect.")
            chosen: Vocabulary = checked(old)
        elif settings.kind not in KINDS:
            chosen = checked(load_vocabulary(settings.kind, _LISTING))
        elif old is not None:
            raise UserError("--from: the model has no vocabulary. Pass --vocab with its tokens.")
        elif settings.kind not in ("words", "auto"):
            raise UserError(f"--vocab {settings.kind}: a token is an instruction. Leave it out.")
        else:
            chosen = self._built(settings.size or wanted.rows)
        return with_tokens(chosen, settings.add) if settings.add else chosen

    def _findings(self, vocabulary: Vocabulary | None) -> Findings:
        spool = self._spool(vocabulary)
        path = spool.folder / "findings.msgpack"
        if not spool.exist():
            path.unlink(missing_ok=True)
        return cached_record(path, Findings, lambda: self._survey(spool, vocabulary))

    def _spool(self, vocabulary: Vocabulary | None) -> FunctionFiles:
        return FunctionFiles(cache_folder(self._key) / "functions")

    def _survey(self, spool: FunctionFiles, vocabulary: Vocabulary | None) -> Findings:
        raise NotImplementedError

    def _built(self, size: int | None) -> Vocabulary:
        raise UserError("These are records of ids. Pass --vocab with the file that they came from.")


@dataclass(frozen=True)
class _Records(_Functions):
    train: PairRecords
    validation: PairRecords | None
    listed: str | tuple[str, ...] | None  # The vocabulary that the ids are of, if it was named.

    def _spool(self, vocabulary: Vocabulary | None) -> FunctionFiles:
        assert vocabulary
        return FunctionFiles(cache_folder(self._key) / f"functions-{vocabulary.digest()[:16]}")

    def _survey(self, spool: FunctionFiles, vocabulary: Vocabulary | None) -> Findings:
        assert vocabulary
        own = checked(load_vocabulary(self.listed, _LISTING) if self.listed else vocabulary)
        if not self.listed:
            say("The records' ids are taken to be those of the model's own vocabulary.")

        def functions(records: PairRecords) -> Iterator[Named]:
            """Records have no names, so a pair goes by one of its forms."""
            for group in records.groups(own):
                forms = [own.decode(ids.tolist()) for ids in group]
                yield min(forms), forms

        given = functions(self.validation) if self.validation else None
        return spool.survey(functions(self.train), given, self.settings.held_out, False)


@dataclass(frozen=True)
class _Builds(_Functions):
    train: Mapping[str, Project]
    validation: Mapping[str, Project]

    def _survey(self, spool: FunctionFiles, vocabulary: Vocabulary | None) -> Findings:
        skip_bad = self.settings.skip_bad
        given = paired_functions(self.validation, skip_bad) if self.validation else None
        train = paired_functions(self.train, skip_bad)
        return spool.survey(train, given, self.settings.held_out, deduplicates=True)

    def _built(self, size: int | None) -> Vocabulary:
        """It has every constant: one that training never saw still tells functions apart."""
        if size is not None and size <= len(RESERVED):
            raise UserError(f"--vocab-size {size}: the first {len(RESERVED)} tokens are reserved.")
        counts = self._findings(None).tokens
        seen = (token for token, n in counts.items() if n >= _FEWEST_FUNCTIONS)
        tokens = dict.fromkeys([*seen, *map(str, range(CONSTANTS))])
        return instruction_list(itertools.islice(tokens, size and size - len(RESERVED)))


Functions = _Builds | _Records


def functions_of(data: Data, val: Data | None, recipe: Recipe) -> Functions:
    settings = recipe.data
    if settings.weights:
        raise UserError("--weights is not for functions: an epoch has each of them once.")
    files, held = find_files(data, is_code=True), find_files(val, is_code=True) if val else []
    if any(map(holds_code, files)):
        validation = find_projects(val) if val else {}
        taken = {Path(name).resolve() for name in validation}
        train = {k: v for k, v in find_projects(data).items() if Path(k).resolve() not in taken}
        if not train:
            raise UserError("--val has every project, so none is left to train on.")
        places = {
            path: f"{name in validation} {number} {list(project).index(build)} {path.name}"
            for number, (name, project) in enumerate({**train, **validation}.items())
            for build, paths in project.items()
            for path in paths
        }
        return _Builds(places, settings, train, validation)
    if splits := named_splits(files) if settings.named_splits else {}:
        held = held or [path for path in files if splits.get(path) == "validation"]
        files = [path for path in files if path not in splits]
        tell_splits(splits, validates=not val)
    files = [path for path in files if path not in held] or files
    places = dict.fromkeys(files, "train") | dict.fromkeys(held, "held out")
    listed = None if recipe.vocab.kind in KINDS else recipe.vocab.kind
    if isinstance(listed, str) and Path(listed).is_file():  # It says what the ids mean.
        places = {path: x for path, x in places.items() if not path.samefile(listed)}
        files, places = [x for x in files if x in places], places | {Path(listed): "vocabulary"}
    records = PairRecords(held, settings.reading) if held else None
    return _Records(places, settings, PairRecords(files, settings.reading), records, listed)
