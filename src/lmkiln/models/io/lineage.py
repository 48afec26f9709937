"""lineage.json: the models that a model was trained from, and the versions that made each."""

import hashlib
import platform
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import msgspec

from lmkiln.files import read_record, write_json

LINEAGE = "lineage.json"
FORMAT = 1

Versions = dict[str, list[str]]  # A run that has resumed may have had several of a package.


@dataclass(frozen=True)
class Parent:
    name: str  # On the Hub. A local one has none, since its path is private.
    weights_sha256: str  # Of its files of weights, laid end to end.
    data_hash: str = ""
    versions: Versions = field(default_factory=dict)


@dataclass(frozen=True)
class Lineage:
    data_hash: str = ""
    versions: Versions = field(default_factory=dict)
    parents: list[Parent] = field(default_factory=list)  # The nearest first.
    format: int = FORMAT

    def of_child(self, name: str, weight_files: Iterable[Path]) -> "Lineage":
        """For a run that begins from the model that has this lineage."""
        digest = hashlib.sha256()
        for path in weight_files:
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        parent = Parent(name, digest.hexdigest(), self.data_hash, self.versions)
        return Lineage(parents=[parent, *self.parents])

    def with_present_versions(self) -> "Lineage":
        present = {name: version(name) for name in ("lmkiln", "torch", "tokenizers")}
        present["Python"] = platform.python_version()
        versions = {
            k: list(dict.fromkeys([*self.versions.get(k, []), x])) for k, x in present.items()
        }
        return replace(self, versions=versions)

    def save(self, folder: Path) -> None:
        write_json(folder / LINEAGE, msgspec.to_builtins(self))


def read_lineage(folder: Path) -> Lineage:
    """Empty where the folder has none."""
    path = folder / LINEAGE
    return read_record(path, Lineage, FORMAT) if path.is_file() else Lineage()
