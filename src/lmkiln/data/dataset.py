"""A run's data. A `Schema` opens the user's files as a `Dataset`, which ends as a token store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from lmkiln.config.recipe import DataSettings, Recipe, TokenizerSettings
from lmkiln.data.store.index import read_index
from lmkiln.data.store.ledger import LedgerIndex, has_ledger, write_ledger
from lmkiln.data.store.parts import check_parts, open_parts, stores_in
from lmkiln.data.store.store import TokenStore
from lmkiln.errors import UserError
from lmkiln.readers.sources.inputs import Data, inputs_of
from lmkiln.readers.sources.paths import expand_glob, names_of
from lmkiln.terminal import warn
from lmkiln.tokenizer.build import KINDS
from lmkiln.tokenizer.framing import marks_in
from lmkiln.tokenizer.load import saved_tokenizer
from lmkiln.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenizerRequest:
    """What decides the tokenizer, besides the data."""

    settings: TokenizerSettings
    size_for: Callable[[int], int]  # The vocabulary size that suits a corpus of so many bytes.
    model_size: int | None = None  # The model's vocabulary size, where that is fixed.
    inherited: Tokenizer | None = None  # That of the model being continued.
    needs_sentinels: bool = False
    needs_marks: bool = False  # Whether a tokenizer that no model brings gets [CLS], [SEP], [MASK].
    has_reserved_ids: bool = False  # Whether that model may have ids before those of a word list.


class Dataset(ABC):
    @property
    def reads_files(self) -> bool:
        """Whether lmkiln splits and tokenizes it, which a later version may do otherwise."""
        return isinstance(self, RawDataset)

    @property
    def skipped(self) -> int:
        """The records that reading has passed over."""
        return 0

    @property
    @abstractmethod
    def identity(self) -> Mapping[str, str]:
        """A fingerprint of each file, by its name."""

    @property
    @abstractmethod
    def paths(self) -> list[Path]:
        """The user's own files, whose permissions the results inherit."""

    @abstractmethod
    def tokenizer(self, request: TokenizerRequest) -> Tokenizer: ...

    @abstractmethod
    def store(self, tokenizer: Tokenizer) -> TokenStore: ...

    def restricted_to(self, fingerprints: Sequence[str]) -> "Dataset":
        """Without the files that have been added since it had that `identity`, if it can be."""
        return self

    def keep_ledger(self, store: TokenStore, own: Path, of_base: Path) -> None:
        """Writes which documents a run has, for a later run that begins from it."""
        folders = [store.folder, *store.other_parts]
        if all(map(has_ledger, folders)):
            write_ledger(own, folders, folders, LedgerIndex())


class RawDataset(Dataset):
    """Files that are yet to be split and tokenized."""

    @abstractmethod
    def store_key(self, tokenizer: Tokenizer) -> str:
        """A hash of all that its store depends on."""

    @abstractmethod
    def write_store(self, folder: Path, tokenizer: Tokenizer) -> None:
        """Creates `folder` in one move."""

    @abstractmethod
    def summary(self, store: TokenStore) -> dict[str, Any]:
        """Counts for `lmkiln prepare --json`."""


class Schema(ABC):
    """What a record holds, and under which usual field names."""

    name: ClassVar[str]  # A token store records it.
    has_named_fields: ClassVar[bool] = False  # Whether --input-field and --output-field apply.
    has_labels: ClassVar[bool] = False

    def check(self, settings: DataSettings) -> None:
        if (settings.input_field or settings.output_field) and not self.has_named_fields:
            raise UserError(
                "--input-field and --output-field need --recipe seq2seq or sft. Pass that too."
            )
        if (settings.label_field or settings.label_kind) and not self.has_labels:
            raise UserError("--label-field and --label-kind need --recipe classify. Pass that too.")

    @abstractmethod
    def open(self, data: Data, val: Data | None, recipe: Recipe) -> RawDataset: ...


@dataclass(frozen=True)
class PreparedDataset(Dataset):
    """One store that `lmkiln prepare` wrote, or several."""

    folders: Sequence[Path]
    schema: Schema

    @property
    def folder(self) -> Path:
        """All have its tokenizer and its schema."""
        return self.folders[0]

    @cached_property
    def identity(self) -> Mapping[str, str]:
        return {str(folder): read_index(folder).key for folder in self.folders}

    @property
    def paths(self) -> list[Path]:
        return [folder / "train.bin" for folder in self.folders]

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        return open_parts(self.folders, tokenizer)

    def restricted_to(self, fingerprints: Sequence[str]) -> Dataset:
        folders = [x for x in self.folders if self.identity[str(x)] in fingerprints]
        return replace(self, folders=folders) if len(folders) == len(fingerprints) else self

    def tokenizer(self, request: TokenizerRequest) -> Tokenizer:
        own = saved_tokenizer(self.folder)
        inherited = request.inherited
        lacks_sentinels = request.needs_sentinels and not own.sentinel_ids
        lacks_marks = request.needs_marks and not (inherited or marks_in(own.special))
        if read_index(self.folder).schema != self.schema.name or lacks_sentinels or lacks_marks:
            raise UserError(
                f"{self.folder}: made for another task. Give prepare and train one --recipe."
            )
        if inherited is None or inherited.kind == "numbers":
            return own
        if not own.begins_with(inherited):
            raise UserError(
                f"{self.folder}: its tokenizer is not that of --from. "
                "Prepare it again, with that model as --vocab."
            )
        # An encoder's [CLS] is put before each sequence later, as batches are made.
        is_of_encoder = bool(inherited.template(None).after)
        if own.bos_id is None and inherited.bos_id is not None and not is_of_encoder:
            warn(
                f"{self.folder}: its texts lack the BOS that the model of --from expects. "
                "Prepare it again, with that model as --vocab."
            )
        return own.with_configs(own.configs.over(inherited.configs))


def open_dataset(data: Data, val: Data | None, schema: Schema, recipe: Recipe) -> Dataset:
    inputs = inputs_of(data)
    if not (folders := stores_in(inputs)):
        return schema.open(inputs, val, recipe)
    if val is not None:
        raise UserError(
            f"--val: {folders[0]} has its own validation split. Pass it to lmkiln prepare."
        )
    check_parts(folders)
    return PreparedDataset(folders, schema)


def tokenizer_files(settings: TokenizerSettings) -> set[Path]:
    """All that --vocab names, which may lie in the data's folder. This refuses nothing: they may
    be on the Hub, or gone by the time a run resumes.
    """
    names = names_of(settings.kind) if settings.kind not in KINDS else []
    found = {Path(name).expanduser() for name in names}
    found |= {match for path in found for match in expand_glob(str(path))}
    return {inner for path in found for inner in (path.rglob("*") if path.is_dir() else [path])}
