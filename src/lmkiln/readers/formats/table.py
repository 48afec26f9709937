"""The file formats."""

import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import BinaryIO

from lmkiln.readers.formats.tfrecord import is_tfrecord
from lmkiln.readers.records import Faults, Records

# Given the decompressed stream, where to report faults, and the fields that are wanted, if known.
Reader = Callable[[BinaryIO, Faults, Collection[str] | None], Records]


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...] = ()
    # As "module:function". Formats of text have none: they share the detection of an encoding.
    reader: str | None = None
    recognises: Callable[[bytes], bool] = lambda head: False  # From the first 8 KiB.

    def load_reader(self) -> Reader:
        """Imported when it is needed, since some readers import large libraries."""
        assert self.reader
        reader: Reader = pkgutil.resolve_name(self.reader)
        return reader


FORMATS = {
    "text": Format(),
    "jsonl": Format((".jsonl", ".ndjson")),
    "json": Format((".json",)),
    "csv": Format((".csv",)),
    "tsv": Format((".tsv", ".tab")),
    "tfrecord": Format(
        (".tfrecord", ".tfrecords", ".tfrec"),
        "lmkiln.readers.formats.tfrecord:read_tfrecord",
        is_tfrecord,
    ),
    "parquet": Format(
        (".parquet",),
        "lmkiln.readers.formats.parquet:read_parquet",
        lambda head: head.startswith(b"PAR1\x15"),
    ),
    "npy": Format(
        (".npy",),
        "lmkiln.readers.formats.arrays:read_npy",
        lambda head: head.startswith(b"\x93NUMPY"),
    ),
    "bin": Format((".bin",), "lmkiln.readers.formats.arrays:read_bin"),
}
