"""Finds out what a file is, by its content where that tells and else by its name, and opens it."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TextIO

from lmkiln.config.reading import Reading
from lmkiln.errors import MissingExtraError, UserError
from lmkiln.readers import compression, fields
from lmkiln.readers.decoding import as_text, choose_encoding, is_unicode, named_encoding
from lmkiln.readers.extraction import ExtractionError, extracted
from lmkiln.readers.formats import delimited, json_records, sheets
from lmkiln.readers.formats.headers import Header
from lmkiln.readers.formats.json_shapes import Shape, find_shape
from lmkiln.readers.formats.table import FORMATS, named_format, suffix_of
from lmkiln.readers.records import Faults, Records
from lmkiln.readers.sources.source import PARALLEL, Source

LFS_POINTER = re.compile(rb"\W*version https://git-lfs\.github\.com/spec/v\d+\s")

_HEAD_CHARACTERS = 2**22
_SAMPLE_RECORDS, _SAMPLE_SIZE, _SEARCHED_RECORDS = 200, 2**22, 100_000
_NOT_TEXT = (
    "neither a format that lmkiln reads, nor text in an encoding that it recognises. "
    "Leave it out, or pass --encoding or --format."
)
# By their first bytes.
_FOREIGN = {
    rb"\x7fELF|!<arch>": "compiled code, which is for --recipe similarity and lmkiln asm.",
    rb"7z\xbc\xaf|Rar!": "a kind of archive that lmkiln does not open. Unpack it first.",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": (
        "a kind of document or package that lmkiln does not read, or one with a password. "
        "Save it as .docx, .xlsx, .csv or text."
    ),
    rb"\x80[\2-\5]": "a pickle, which can run code. Save the data as Parquet or JSON.",
    rb"SQLite format 3": "an SQLite database. Export its table as CSV or JSON.",
}


@dataclass(frozen=True)
class DataFile:
    source: Source
    format: str | None  # None is a binary file of no known kind.
    compression: str | None = None
    encoding: str | None = None
    fault: str | None = None  # Why it cannot be read.
    extracted: Source | None = None  # The text of a web page, a PDF or the like.
    dialect: delimited.Dialect | None = None
    header: Header | None = None
    shape: Shape | None = None
    remarks: tuple[tuple[str, str], ...] = ()

    @property
    def is_text(self) -> bool:
        """Otherwise it has records, or a fault."""
        return self.format in ("text", "ids", PARALLEL) or self.extracted is not None

    def faults(self, skip_bad: bool) -> Faults:
        by_line = self.is_text or self.format in ("jsonl", "csv", "tsv")
        unit = "row" if self.format == sheets.FORMAT else "line" if by_line else "record"
        return Faults(self.source.name, unit, skip_bad, remarks=self.remarks)

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        if self.extracted:
            with self.extracted.open() as stream:
                yield as_text(stream, "utf-8")
        else:
            assert self.encoding
            with compression.open_bytes(self.source, self.compression) as stream:
                yield as_text(stream, self.encoding)

    def records(self, faults: Faults, fields: Collection[str] | None = None) -> Records:
        """For any format but text. A record may have more fields than `fields`."""
        number = 0
        try:
            for number, record in self._read(faults, fields):
                yield number, record
        except compression.READ_ERRORS as error:
            faults.damage(number + 1, compression.unreadable(error))

    def sample(self, wanted: str | None = None) -> dict[int, Mapping[str, Any]]:
        """The first records that have fields, by number. Faults are left for the real pass.

        Spark leaves a null out, so a field that is `wanted` is sought in many more.
        """
        sample: dict[int, Mapping[str, Any]] = {}
        size = 0
        with closing(self.records(self.faults(skip_bad=True))) as records:  # type: ignore[type-var]
            for count, (number, record) in enumerate(itertools.islice(records, _SEARCHED_RECORDS)):
                is_full = count >= _SAMPLE_RECORDS or size > _SAMPLE_SIZE
                if is_full and not (wanted and sample):
                    break
                named = fields.fields_of(record) or {}
                if wanted and fields.has_field(named, wanted):
                    is_full, wanted = False, None
                if named and not is_full:
                    sample[max(number, next(reversed(sample), 0) + 1)] = named
                    size += sum(len(value) for value in named.values() if hasattr(value, "__len__"))
        return sample

    def _read(self, faults: Faults, fields: Collection[str] | None) -> Records:
        if self.fault or not self.format:
            faults.damage(0, self.fault or _NOT_TEXT)
        elif self.shape:
            yield from json_records.read_json(self.text, faults, self.shape, fields)
        elif self.format in FORMATS and FORMATS[self.format].reader:
            with compression.open_bytes(self.source, self.compression) as stream:
                yield from FORMATS[self.format].load_reader()(stream, faults, fields)
        else:
            with self.text() as text:
                if self.dialect and self.header:
                    yield from delimited.read_table(text, faults, self.dialect, self.header)
                elif self.header:
                    yield from sheets.read_sheet(text, faults, self.header)
                else:
                    yield from json_records.read_jsonl(text, faults)


def examine(source: Source, reading: Reading) -> DataFile:
    if reading.format and reading.format not in FORMATS:
        raise UserError(f"--format: expected {' or '.join(FORMATS)}, not {reading.format!r}.")
    if source.format == sheets.FORMAT:
        sheet = DataFile(source, sheets.FORMAT, encoding="utf-8")
        with sheet.text() as text:
            return _with_header(sheet, sheets.find_header(text, reading))
    packing, head = compression.peek(source)
    given, named = reading.format or source.format, named_format(source.name)
    marked = next((name for name, known in FORMATS.items() if known.recognises(head)), None)
    file = DataFile(source, given or marked or named, packing)
    if LFS_POINTER.match(head):
        return replace(file, fault="a Git LFS pointer, not the data. Fetch that with git lfs pull.")
    if source.format == PARALLEL:
        return _with_encoding(replace(file, format=PARALLEL), head, reading)
    if not given and marked == "html" and named not in (None, "html"):
        return replace(file, fault=f"a web page, not {named.upper()}. Download the raw file.")
    kind = FORMATS[file.format or "text"]
    if kind.reader:
        return replace(file, encoding=named_encoding(source.name, reading.encoding)[0])
    if not kind.extractor or file.format == "html":
        file = _with_encoding(file, head, reading)
    if file.fault or file.is_text:
        return file
    return _with_text(file, reading) if kind.extractor else _with_records(file, reading)


def _with_encoding(file: DataFile, head: bytes, reading: Reading) -> DataFile:
    with compression.probe(file.source, file.compression) as stream:
        page = head if file.format == "html" else b""
        encoding = choose_encoding(file.source.name, stream, reading.encoding, page)
    if encoding is None:
        foreign = (what for magic, what in _FOREIGN.items() if re.match(magic, head))
        return replace(file, format=None, fault=next(foreign, _NOT_TEXT))
    if is_unicode(encoding) or named_encoding(file.source.name, reading.encoding)[0]:
        return replace(file, encoding=encoding)
    remark = f"read as {encoding}.", "If that garbles the text, pass --encoding."
    return replace(file, encoding=encoding, remarks=(remark,))


def _with_text(file: DataFile, reading: Reading) -> DataFile:
    try:
        text = extracted(file.source, str(file.format), file.compression, file.encoding)
    except ExtractionError as error:
        return replace(file, fault=str(error))
    except MissingExtraError as error:
        if not reading.skip_bad:
            raise
        return replace(file, fault=str(error).removeprefix(f"{file.source}: "))
    return replace(file, extracted=text)


def _with_records(file: DataFile, reading: Reading) -> DataFile:
    """A table, JSON, or a file whose name does not say what it is."""
    assert file.encoding
    kind = file.format
    with as_text(compression.probe(file.source, file.compression), file.encoding) as text:
        head = text.read(compression.HEAD)
        if kind is None and json_records.looks_like_json(head):
            kind = "json"
        elif kind is None and _is_table(file.source, head, reading):
            kind = "tsv" if "\t" in head.lstrip().partition("\n")[0] else "csv"
        elif kind is None:
            return replace(file, format="text")
        head += text.read(_HEAD_CHARACTERS - len(head))
    if kind in ("csv", "tsv"):
        whole = len(head) < _HEAD_CHARACTERS
        dialect, header = delimited.find_layout(head, whole, kind == "tsv", reading)
        return _with_header(replace(file, format=kind, dialect=dialect), header)
    is_given = (reading.format or file.source.format) == kind
    if (kind == "jsonl") if is_given else json_records.is_by_line(head, kind == "jsonl"):
        return replace(file, format="jsonl")
    with as_text(compression.probe(file.source, file.compression), file.encoding) as text:
        return replace(file, format="json", shape=find_shape(text, file.source.name, reading))


def _is_table(source: Source, head: str, reading: Reading) -> bool:
    if delimited.looks_like_table(head, reading):
        return True
    return not suffix_of(source.name) and delimited.is_plainly_table(head)


def _with_header(file: DataFile, header: Header) -> DataFile:
    remarks = file.remarks
    if header.skipped:
        remark = f"{header.skipped} row(s) at the top are taken for titles, comments or units.", ""
        remarks += (remark,)
    return replace(file, header=header, remarks=remarks)
