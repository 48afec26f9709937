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
from lmkiln.readers.paths import Data, find_files
from lmkiln.settings import encode
from lmkiln.store.builds import Builds, Findings, find_projects
from lmkiln.store.function_records import PairRecords
from lmkiln.store.groups import Group, write_groups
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
    def _key(self) -> str:
        return fingerprint(["functions", *self.identity.values(), encode(self.settings)])

    def key(self, vocabulary: Vocabulary) -> str:
        return fingerprint([FORMAT, self._key, vocabulary.digest()])

    def store(self, vocabulary: Vocabulary) -> TokenStore:
        folder = cache_folder(self._key) / f"tokens-{self.key(vocabulary)[:16]}"
        return cached_store(folder, vocabulary, lambda: self.write(folder, vocabulary))

    def write(self, folder: Path, vocabulary: Vocabulary) -> None:
        with atomic(folder) as draft:
            draft.mkdir()
            counts = write_groups(draft, vocabulary, self._groups(vocabulary))
            if counts["train"].groups < 2:
                raise UserError("The data has under two pairs of functions to train on.")
            if counts["validation"].groups < 2:
                if self.settings.held_out != 0:
                    warn("Under two functions are left to validate on, so there is no validation.")
                del counts["validation"]
            key, dtype = self.key(vocabulary), id_type(len(vocabulary))
            finish_store(draft, vocabulary, StoreIndex(FORMAT, key, dtype, False, counts))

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
        elif settings.kind != "words":
            raise UserError(f"--vocab {settings.kind}: a token is an instruction. Leave it out.")
        else:
            chosen = self._built(settings.size or wanted.rows)
        return with_tokens(chosen, settings.add) if settings.add else chosen

    def _groups(self, vocabulary: Vocabulary) -> Iterator[tuple[str, Group]]:
        raise NotImplementedError

    def _built(self, size: int | None) -> Vocabulary:
        raise UserError("These are records of ids. Pass --vocab with the file that they came from.")


@dataclass(frozen=True)
class _Records(_Functions):
    train: PairRecords
    validation: PairRecords | None
    listed: str | tuple[str, ...] | None  # The vocabulary that the ids are of, if it was named.

    def _groups(self, vocabulary: Vocabulary) -> Iterator[tuple[str, Group]]:
        """Records do not say which project they are of, so they are held out by their place."""
        own = checked(load_vocabulary(self.listed, _LISTING) if self.listed else vocabulary)
        ids = checked(vocabulary).find(list(map(own.lines.word, range(len(own)))))
        if not self.listed:
            say("The records' ids are taken to be those of the model's own vocabulary.")
        share = 0.1 if self.settings.held_out is None else self.settings.held_out
        for number, group in enumerate(self.train.groups(own)):
            is_held = not self.validation and int((number + 1) * share) > int(number * share)
            yield "validation" if is_held else "train", [ids[form] for form in group]
        for group in self.validation.groups(own) if self.validation else ():
            yield "validation", [ids[form] for form in group]


@dataclass(frozen=True)
class _Builds(_Functions):
    builds: Builds

    @cached_property
    def _findings(self) -> Findings:
        """The same files in another place have the same findings, under other names."""
        names = fingerprint([*self.builds.train, *self.builds.validation])
        path = cache_folder(self._key) / f"findings-{names[:16]}.msgpack"
        return cached_record(path, Findings, self.builds.survey)

    def vocabulary(self, wanted: Wanted) -> Vocabulary:
        if held := self._findings.held:
            say(f"Validation is on {', '.join(held)}.")
        return super().vocabulary(wanted)

    def _groups(self, vocabulary: Vocabulary) -> Iterator[tuple[str, Group]]:
        for part, forms in self.builds.routed(self._findings):
            yield part, vocabulary.encode_batch(forms)
        if self._findings.duplicates:
            say(f"{self._findings.duplicates:,} duplicate function(s) are left out.")

    def _built(self, size: int | None) -> Vocabulary:
        """It has every constant: one that training never saw still tells functions apart."""
        if size is not None and size <= len(RESERVED):
            raise UserError(f"--vocab-size {size}: the first {len(RESERVED)} tokens are reserved.")
        seen = (token for token, n in self._findings.tokens.items() if n >= _FEWEST_FUNCTIONS)
        tokens = dict.fromkeys([*seen, *map(str, range(CONSTANTS))])
        return instruction_list(itertools.islice(tokens, size and size - len(RESERVED)))


Functions = _Builds | _Records


def functions_of(data: Data, val: Data | None, recipe: Recipe) -> Functions:
    settings = recipe.data
    if settings.weights:
        raise UserError("--weights is not for functions: an epoch has each of them once.")
    files, held = find_files(data, True), find_files(val, True) if val else []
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
        builds = Builds(train, validation, settings.held_out, settings.skip_bad)
        return _Builds(places, settings, builds)
    files = [path for path in files if path not in held] or files
    places = dict.fromkeys(files, "train") | dict.fromkeys(held, "held out")
    listed = None if recipe.vocab.kind in KINDS else recipe.vocab.kind
    if isinstance(listed, str) and Path(listed).is_file():  # It says what the ids mean.
        places = {path: x for path, x in places.items() if not path.samefile(listed)}
        files, places = [x for x in files if x in places], places | {Path(listed): "vocabulary"}
    records = PairRecords(held, settings.reading) if held else None
    return _Records(places, settings, PairRecords(files, settings.reading), records, listed)
