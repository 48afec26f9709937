"""store.json, which lists a token store's splits, their columns, and each column's files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from lmkiln.config.reading import LabelKind
from lmkiln.errors import UserError
from lmkiln.files import check_format, read_json, write_json
from lmkiln.readers.sources.paths import STORE_INDEX

FORMAT = 2
MAIN = "ids"  # The column that every split has.

# packed: one stream of ids, in which EOS ends a document. ragged: values, with where each example
# ends. scalar: one value an example.
Layout = Literal["packed", "ragged", "scalar"]


@dataclass
class Shard:
    """A file of a column. It is written apart from the others, so its ends count from its start."""

    file: str
    values: int = 0
    ends_file: str | None = None
    examples: int = 0


@dataclass
class ColumnIndex:
    layout: Layout
    dtype: str
    shards: list[Shard] = field(default_factory=list)
    documents: int = 0
    sources: list[int] = field(default_factory=list)  # Where each ends, in values.
    unknown: int = 0  # Ids that are the unknown token.
    bytes: int = 0  # Of the text as UTF-8; 0 where any of it came as ids.
    lost: int | None = None  # Bytes of the text that the ids do not give back, if that is known.


Splits = dict[str, dict[str, ColumnIndex]]  # By split, then by column.


@dataclass
class StoreIndex:
    key: str  # A hash of all that the store was made from.
    schema: str
    splits: Splits
    weights: tuple[float, ...] = ()  # Of the training split's sources.
    given_validation: bool = False
    input_field: str | None = None  # These two, if the user named them.
    output_field: str | None = None
    label_kind: LabelKind | None = None
    labels: tuple[str, ...] = ()  # Their names, by id.
    format: int = FORMAT  # Version 1 has no checksums.

    def save(self, folder: Path) -> None:
        write_json(folder / STORE_INDEX, msgspec.to_builtins(self))


def id_type(size: int) -> str:
    return "<u1" if size <= 2**8 else "<u2" if size <= 2**16 else "<u4"


def read_index(folder: Path) -> StoreIndex:
    found = read_json(path := folder / STORE_INDEX)
    try:
        if found["format"] == 1:
            return msgspec.convert(found, _FirstIndex).migrated()
        check_format(path, found["format"], FORMAT)
        return msgspec.convert(found, StoreIndex)
    except (KeyError, msgspec.ValidationError) as error:
        raise UserError(f"{path}: damaged, or not lmkiln's ({error}).") from error


@dataclass
class _FirstPart:
    ids: int
    documents: int
    bytes: int
    unknown: int
    sources: list[int]
    groups: int = 0


@dataclass
class _FirstIndex:
    """Version 1, in which the inputs of pairs were a part of their own, as in "train-inputs"."""

    key: str
    dtype: str
    packed: bool
    parts: dict[str, _FirstPart]
    weights: tuple[float, ...] = ()
    given_validation: bool = False
    paired: bool = False

    def migrated(self) -> StoreIndex:
        splits: Splits = {}
        for name, part in self.parts.items():
            split, _, column = name.partition("-")
            shard = Shard(f"{name}.bin", part.ids)
            if not self.packed:
                shard.ends_file, shard.examples = f"{name}.ends", part.documents
            columns = splits.setdefault(split, {})
            columns[column or MAIN] = ColumnIndex(
                layout="packed" if self.packed else "ragged",
                dtype=self.dtype,
                shards=[shard],
                documents=part.documents,
                sources=part.sources,
                unknown=part.unknown,
                bytes=part.bytes,
            )
            if part.groups:
                groups = Shard(f"{name}.groups", part.groups)
                columns["groups"] = ColumnIndex("scalar", "<i8", [groups])
        schema = "pairs" if self.paired else "documents"
        schema = "functions" if "groups" in splits["train"] else schema
        return StoreIndex(self.key, schema, splits, self.weights, self.given_validation, format=1)
