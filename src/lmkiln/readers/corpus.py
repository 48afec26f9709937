"""A list of sources as one stream of documents, whatever their formats."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.detection import DataFile, examine
from lmkiln.readers.formats.text import read_decimal_ids, read_text
from lmkiln.readers.padding import Padding, find_flat_padding, find_padding
from lmkiln.readers.passages import Ids, Passage, passages_of
from lmkiln.readers.records import Faults
from lmkiln.readers.sources.source import Source
from lmkiln.readers.text_field import TextField, find_text_field

Trim = Callable[[Iterable[Passage]], Iterator[Passage]]


@dataclass(frozen=True)
class Corpus:
    """Can be read any number of times, always in the same order."""

    files: tuple[Source, ...]
    reading: Reading = field(default_factory=Reading)
    # For a file of which only a part is wanted: what makes that of its passages.
    trims: Mapping[Source, Trim] = field(default_factory=dict, compare=False)
    _examined: dict[Source, DataFile] = field(default_factory=dict, compare=False)
    _fields: dict[Source, tuple[TextField | None, Padding | None]] = field(
        default_factory=dict, compare=False
    )

    def __iter__(self) -> Iterator[Passage]:
        for source in self.files:
            yield from self.open(source)

    def __str__(self) -> str:
        more = len(self.files) - 1
        return f"{self.files[0]} and {more} more" if more else str(self.files[0])

    def texts(self) -> Iterator[str]:
        """Each document whole."""
        parts = []
        for content, ends_document in self:
            if not isinstance(content, str):
                raise UserError(f"{self}: holds token ids, where text is needed.")
            parts.append(content)
            if ends_document:
                yield "".join(parts)
                parts.clear()

    def text_fields(self) -> set[str]:
        """Those of the files read so far."""
        return {text_field.name for text_field, _ in self._fields.values() if text_field}

    def examine(self, source: Source) -> DataFile:
        if source not in self._examined:
            self._examined[source] = examine(source, self.reading)
        return self._examined[source]

    def open(self, source: Source) -> "Documents":
        file = self.examine(source)
        if source not in self._fields:
            has_fields = not (file.is_text or file.fault or file.format in ("npy", "bin"))
            text_field = find_text_field(file, self.reading) if has_fields else None
            self._fields[source] = text_field, _padding(file, text_field, self.reading)
        return Documents(file, *self._fields[source], self.reading, self.trims.get(source))


class Documents:
    """One pass over one file."""

    def __init__(
        self,
        file: DataFile,
        text_field: TextField | None,
        padding: Padding | None,
        reading: Reading,
        trim: Trim | None = None,
    ) -> None:
        self._trim = trim or iter
        self.file, self.text_field, self._reading = file, text_field, reading
        self._padding = padding
        self.faults = file.faults(reading.skip_bad)
        self.number = 0  # Of the record that the last passage came from.
        self.padding_ids = Counter[int]()  # Those that have been left out.

    def __iter__(self) -> Iterator[Passage]:
        passages = self._text() if self.file.is_text else self._records()
        if first := next(passages, None):
            yield from self._trim(itertools.chain([first], passages))
        else:
            name = self.text_field.name if self.text_field else None
            report_no_document(self.file, self.faults, f'"{name}"' if name else "the text")

    def _text(self) -> Iterator[Passage]:
        file, documents = self.file, self._reading.documents
        with file.text() as stream:
            if file.format == "ids":
                yield from read_decimal_ids(stream, self.faults, documents)
            else:
                is_literal = bool(self._reading.format or file.source.format or file.extracted)
                yield from read_text(stream, self.faults, documents, has_markers=not is_literal)

    def _records(self) -> Iterator[Passage]:
        text_field, encoding = self.text_field or TextField("text"), self.file.encoding or "utf-8"
        name = text_field.name
        columns = {name, name.partition(".")[0]} if self.text_field else None
        waiting = None  # The latest part of a flat array, which may turn out to be its last.
        flat, position = None, 0
        for self.number, record in self.file.records(self.faults, columns):  # noqa: B020
            try:
                if (named := fields.fields_of(record)) is None:
                    document = fields.content(record, None, encoding)
                else:
                    document = text_field.document(named, encoding)
            except fields.FieldError as error:
                self.faults.bad_record(self.number, str(error))
                continue
            if self.number:
                is_empty = True
                for passage in passages_of(self._unpadded(document)):
                    is_empty = False
                    yield passage
                if is_empty:
                    self.faults.empty_record(self.number)
                continue
            if not isinstance(document, str) and self._reading.padding != "none":
                flat = flat if position else find_flat_padding(document)
                start, position = position, position + len(document)
                if flat and self._reading.padding in ("auto", flat.token):
                    document = self._stripped(document, flat, start)
            if waiting is not None:
                yield Passage(waiting, ends_document=False)
            waiting = document
        if waiting is not None:
            if self._reading.padding == "auto" and not isinstance(waiting, str):
                self._padding = find_padding([waiting])
            yield Passage(self._unpadded(waiting), ends_document=True)

    def _unpadded(self, document: str | Ids) -> str | Ids:
        if self._padding is None or isinstance(document, str):
            return document
        return self._stripped(document, self._padding)

    def _stripped(self, ids: Ids, padding: Padding, start: int = 0) -> Ids:
        real = padding.strip(ids, start)
        self.padding_ids[padding.token] += len(ids) - len(real)
        return real


def report_no_document(file: DataFile, faults: Faults, wanted: str) -> None:
    """`wanted` is the field that its records lack, if it has any."""
    if faults.empty:
        reason = (
            f"no documents: {wanted} is null, missing or blank in all {faults.empty:,} record(s)."
        )
    elif file.header and file.header.names:
        reason = "no documents: it has a header, and no rows below it."
    elif file.format == "pdf":
        reason = "no documents: it has no text. If it is a scan, run OCR on it first."
    elif file.is_text:
        reason = "no documents: it is empty, apart from white space."
    else:
        reason = "no documents: it is empty of records."
    is_part = not file.source.is_named or file.source.base_name.startswith("part-")
    faults.no_document(reason, is_expected=is_part and not faults.empty)


def _padding(file: DataFile, text_field: TextField | None, reading: Reading) -> Padding | None:
    if isinstance(reading.padding, int):
        return Padding(reading.padding)
    if reading.padding == "none" or file.is_text or file.fault or file.format == "bin":
        return None
    documents = Documents(file, text_field, None, replace(reading, skip_bad=True))
    with closing(iter(documents)) as passages:  # type: ignore[type-var]
        rows = (content for content, _ in passages)
        return find_padding(
            itertools.takewhile(lambda x: documents.number and not isinstance(x, str), rows)  # type: ignore[arg-type]
        )
