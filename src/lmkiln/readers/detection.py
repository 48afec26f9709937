"""Finds out what a file is, by its content where that tells and else by its name, and opens it."""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import compression
from lmkiln.readers.decoding import as_text, choose_encoding, named_encoding
from lmkiln.readers.formats import delimited, json_records
from lmkiln.readers.formats.table import FORMATS
from lmkiln.readers.formats.tfrecord import is_tfrecord
from lmkiln.readers.records import Faults, Records

_HEAD_BYTES, _HEAD_CHARACTERS = 2**13, 2**22


@dataclass(frozen=True)
class DataFile:
    path: Path
    format: str | None  # None is a binary file of no known kind.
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
        if self.format and FORMATS[self.format].reader:
            return FORMATS[self.format].load_reader()(stream, faults, fields)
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


def named_format(path: Path) -> str | None:
    """What the suffixes suggest, as in a.jsonl.gz and a.tfrecord-00000-of-00008."""
    suffixes = [s for s in path.name.lower().split(".")[1:] if f".{s}" not in compression.SUFFIXES]
    suffix = "." + suffixes[-1].partition("-")[0] if suffixes else None
    return next((name for name, known in FORMATS.items() if suffix in known.suffixes), None)


def examine(path: Path, reading: Reading) -> DataFile:
    if reading.format and reading.format not in FORMATS:
        raise UserError(f"--format: expected {' or '.join(FORMATS)}, not {reading.format!r}.")
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    packing = None if is_tfrecord(head) else compression.find_compression(head)

    def scan() -> BinaryIO:
        return io.BufferedReader(compression.Probe(path, packing))

    if packing:
        with scan() as probe:
            head = probe.read(_HEAD_BYTES)
    marked = next((name for name, known in FORMATS.items() if known.recognises(head)), None)
    kind = reading.format or marked or named_format(path)
    if kind and FORMATS[kind].reader:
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
