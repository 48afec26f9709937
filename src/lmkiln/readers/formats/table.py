"""The file formats. This imports none of them, so that the command line starts quickly."""

import os
import pkgutil
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from lmkiln.readers.records import Faults, Records

# Given the decompressed stream, where to report faults, and the fields that are wanted, if known.
Reader = Callable[[BinaryIO, Faults, Collection[str] | None], Records]
# Given the decompressed stream and its encoding, if it has one: the text, in pieces.
Extractor = Callable[[BinaryIO, str | None], Iterator[str]]

PACKED_SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zz", ".zlib", ".deflate"}

_PAGE = re.compile(rb"(?is)\W*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?(<!doctype html|<html)[\s>]")


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...] = ()
    # As "module:function". Formats of text have none: they share the detection of an encoding.
    reader: str | None = None
    recognises: Callable[[bytes], bool] = lambda head: False  # From the first 8 KiB.
    # For a document whose text needs extracting: the function, and the package that it needs.
    extractor: str | None = None
    package: str | None = None

    def load_reader(self) -> Reader:
        assert self.reader
        reader: Reader = pkgutil.resolve_name(self.reader)
        return reader

    def load_extractor(self) -> Extractor:
        assert self.extractor
        extractor: Extractor = pkgutil.resolve_name(self.extractor)
        return extractor


def _document(name: str, package: str, *suffixes: str, **options: Any) -> Format:
    extractor = f"lmkiln.readers.formats.documents:{name}_text"
    return Format((f".{name}", *suffixes), extractor=extractor, package=package, **options)


FORMATS = {
    "text": Format(),
    "ids": Format(),
    "jsonl": Format((".jsonl", ".ndjson")),
    "json": Format((".json",)),
    "csv": Format((".csv",)),
    "tsv": Format((".tsv", ".tab")),
    "tfrecord": Format(
        (".tfrecord", ".tfrecords", ".tfrec"),
        "lmkiln.readers.formats.tfrecord:read_tfrecord",
        lambda head: pkgutil.resolve_name("lmkiln.readers.formats.tfrecord:is_tfrecord")(head),
    ),
    "parquet": Format(
        (".parquet",),
        "lmkiln.readers.formats.arrow:read_parquet",
        lambda head: head.startswith(b"PAR1\x15"),
    ),
    "arrow": Format(
        (".arrow", ".arrows", ".feather"),
        "lmkiln.readers.formats.arrow:read_arrow",
        lambda head: bool(re.match(rb"(?s)ARROW1\0\0|\xff{4}...\0\x10\0\0\0", head)),
    ),
    "npy": Format(
        (".npy",),
        "lmkiln.readers.formats.arrays:read_npy",
        lambda head: head.startswith(b"\x93NUMPY"),
    ),
    "bin": Format((".bin",), "lmkiln.readers.formats.arrays:read_bin"),
    "html": _document(
        "html", "inscriptis", ".htm", ".xhtml", recognises=lambda head: bool(_PAGE.match(head))
    ),
    "epub": _document("epub", "inscriptis"),
    "docx": Format((".docx",), extractor="lmkiln.readers.formats.word:docx_text", package="docx"),
    "pdf": _document("pdf", "pypdfium2", recognises=lambda head: head.startswith(b"%PDF-")),
}


def suffix_of(name: str) -> str:
    """In lower case, and without that of any compression: .jsonl for a.JSONL.gz."""
    suffixes = [f".{part}" for part in os.path.basename(name).lower().split(".")[1:]]
    return next((suffix for suffix in reversed(suffixes) if suffix not in PACKED_SUFFIXES), "")


def named_format(name: str) -> str | None:
    """What the suffixes suggest, as in a.jsonl.gz and a.tfrecord-00000-of-00008."""
    suffix = suffix_of(name).partition("-")[0]
    return next((kind for kind, known in FORMATS.items() if suffix in known.suffixes), None)
