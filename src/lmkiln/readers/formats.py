"""Finds out what a file is, by its content where that tells and else by its name, and opens it."""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from lmkiln.readers import arrays, compression, delimited, json_records
from lmkiln.readers.config import Format, Reading
from lmkiln.readers.decoding import as_text, choose_encoding, named_encoding
from lmkiln.readers.records import Faults, Records
from lmkiln.readers.tfrecord import is_tfrecord, read_tfrecord

_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
    ".tfrec": "tfrecord",
    ".npy": "npy",
    ".bin": "bin",
}
_MAGIC: dict[bytes, Format] = {b"PAR1\x15": "parquet", b"\x93NUMPY": "npy"}
_BINARY = "parquet", "tfrecord", "npy", "bin"
_HEAD_BYTES, _HEAD_CHARACTERS = 2**13, 2**22


@dataclass(frozen=True)
class DataFile:
    path: Path
    format: Format | None  # None is a binary file of no known kind.
    compression: str | None = None
    encoding: str | None = None
    dialect: delimited.Dialect | None = None
    header: bool = True

    def faults(self, skip_bad: bool) -> Faults:
        unit = "line" if self.format in ("text", "jsonl", "csv", "tsv") else "record"
        return Faults(self.path, unit, skip_bad)

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        assert self.encoding
        with compression.open_bytes(self.path, self.compression) as stream:
            yield as_text(stream, self.encoding)

    def records(self, faults: Faults, fields: Collection[str] | None = None) -> Records:
        """For any format but text. A record may have more fields than `fields`."""
        number = 0
        try:
            with compression.open_bytes(self.path, self.compression) as stream:
                for number, record in self._read(stream, faults, fields):
                    yield number, record
        except compression.READ_ERRORS as error:
            faults.damage(number + 1, compression.unreadable(error))

    def _read(self, stream: BinaryIO, faults: Faults, fields: Collection[str] | None) -> Records:
        match self.format:
            case "tfrecord":
                return read_tfrecord(stream, faults, fields)
            case "parquet":
                from lmkiln.readers.parquet import read_parquet  # pyarrow is slow to import.

                return read_parquet(stream, faults, fields)
            case "npy":
                return arrays.read_npy(stream, faults)
            case "bin":
                return arrays.read_bin(stream, faults)
        if self.encoding is None and stream.read(7).startswith((b"\x7fELF", b"!<arch>")):
            faults.damage(0, "compiled code, which is for --recipe similarity and lmkiln asm.")
            return iter(())
        if self.encoding is None:
            faults.damage(
                0,
                "neither a format that lmkiln reads, nor text in an encoding that it recognises. "
                "Unpack it if it is an archive, leave it out, or pass --encoding or --format.",
            )
            return iter(())
        text = as_text(stream, self.encoding)
        if self.dialect:
            return delimited.read_table(text, faults, self.dialect, self.header)
        read = json_records.read_jsonl if self.format == "jsonl" else json_records.read_json
        return read(text, faults)


def named_format(path: Path) -> Format | None:
    """What the suffixes suggest, as in a.jsonl.gz and a.tfrecord-00000-of-00008."""
    suffixes = [s for s in path.name.lower().split(".")[1:] if f".{s}" not in compression.SUFFIXES]
    return _SUFFIXES.get("." + suffixes[-1].partition("-")[0]) if suffixes else None


def examine(path: Path, reading: Reading) -> DataFile:
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    packing = None if is_tfrecord(head) else compression.find_compression(head)

    def scan() -> BinaryIO:
        return io.BufferedReader(compression.Probe(path, packing))

    if packing:
        with scan() as probe:
            head = probe.read(_HEAD_BYTES)
    marked = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
    kind = reading.format or ("tfrecord" if is_tfrecord(head) else marked or named_format(path))
    if kind in _BINARY:
        return DataFile(path, kind, packing, named_encoding(path, reading.encoding)[0])
    if (encoding := choose_encoding(path, head, scan, reading.encoding)) is None:
        return DataFile(path, None, packing)
    if kind == "text" or reading.format in ("json", "jsonl"):
        return DataFile(path, kind, packing, encoding)
    with as_text(scan(), encoding) as text:
        start = text.read(_HEAD_BYTES)
        if kind is None and not json_records.looks_like_json(start):
            return DataFile(path, "text", packing, encoding)
        start += text.read(_HEAD_CHARACTERS - len(start))
    if kind in ("csv", "tsv"):
        dialect = delimited.find_dialect(start, len(start) < _HEAD_CHARACTERS, tabs=kind == "tsv")
        return DataFile(path, kind, packing, encoding, dialect, reading.header)
    by_line = json_records.is_by_line(start) or (kind == "jsonl" and json_records.has_rows(start))
    return DataFile(path, "jsonl" if by_line else "json", packing, encoding)
