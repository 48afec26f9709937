"""A list of files as one stream of documents, whatever their formats."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.detection import DataFile, examine
from lmkiln.readers.formats.text import read_text
from lmkiln.readers.padding import Padding, find_flat_padding, find_padding
from lmkiln.readers.passages import Ids, Passage, passages_of

_SAMPLE_RECORDS, _SAMPLE_SIZE = 200, 2**22
_SENTENCE = re.compile(r".{60}|(\S+\s+){4}|.*[，。！？\n]|.*\S\s.*[.!?]$")


@dataclass(frozen=True)
class Corpus:
    """Can be read any number of times, always in the same order."""

    files: tuple[Path, ...]
    reading: Reading = field(default_factory=Reading)
    _examined: dict[Path, tuple[DataFile, str | None, Padding | None]] = field(
        default_factory=dict, compare=False
    )

    def __iter__(self) -> Iterator[Passage]:
        for path in self.files:
            yield from self.open(path)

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
        return {name for _, name, _ in self._examined.values() if name}

    def open(self, path: Path) -> "Documents":
        if path not in self._examined:
            file = examine(path, self.reading)
            name = _text_field(file, self.reading)
            self._examined[path] = file, name, _padding(file, name, self.reading)
        return Documents(*self._examined[path], self.reading)


class Documents:
    """One pass over one file."""

    def __init__(
        self, file: DataFile, text_field: str | None, padding: Padding | None, reading: Reading
    ) -> None:
        self.file, self.text_field, self._reading = file, text_field, reading
        self._padding = padding
        self.faults = file.faults(reading.skip_bad)
        self.number = 0  # Of the record that the last passage came from.
        self.padding_ids = Counter[int]()  # Those that have been left out.

    def __iter__(self) -> Iterator[Passage]:
        if self.file.format != "text":
            yield from self._records()
            return
        with self.file.text() as stream:
            yield from read_text(stream, self.faults, self._reading.documents)

    def _records(self) -> Iterator[Passage]:
        name, encoding = self.text_field, self.file.encoding or "utf-8"
        columns = {name, name.partition(".")[0]} if name else None
        waiting = None  # The latest part of a flat array, which may turn out to be its last.
        flat, position = None, 0
        for self.number, record in self.file.records(self.faults, columns):  # noqa: B020
            try:
                if (named := fields.fields_of(record)) is None:
                    document = fields.content(record, None, encoding)
                else:
                    value = fields.field_value(named, name or "text")
                    document = fields.content(value, name or "text", encoding)
            except fields.FieldError as error:
                self.faults.bad_record(self.number, str(error))
                continue
            if self.number:
                yield from passages_of(self._unpadded(document))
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


def _padding(file: DataFile, text_field: str | None, reading: Reading) -> Padding | None:
    if isinstance(reading.padding, int):
        return Padding(reading.padding)
    if reading.padding == "none" or file.format in (None, "text", "bin"):
        return None
    documents = Documents(file, text_field, None, replace(reading, skip_bad=True))
    with closing(iter(documents)) as passages:  # type: ignore[type-var]
        rows = (content for content, _ in passages)
        return find_padding(
            itertools.takewhile(lambda x: documents.number and not isinstance(x, str), rows)  # type: ignore[arg-type]
        )


def _text_field(file: DataFile, reading: Reading) -> str | None:
    """None where the first records have no fields."""
    if file.format in (None, "text", "npy", "bin"):
        return None
    numbered = sample_fields(file)
    if not (sample := list(numbered.values())):
        return reading.text_field
    place = file.faults(False).place(min(numbered))
    if name := reading.text_field:
        if not reading.skip_bad and not any(fields.has_field(record, name) for record in sample):
            raise UserError(f'{place}: no "{name}" field {fields.advice(sample)}')
        return name
    name = fields.find_text_field(sample)
    if not fields.is_usual_name(name) and (pair := fields.pair_in(sample[0])):
        raise UserError(
            f'{place}: has "{pair[0]}" and "{pair[1]}". To learn to write the one from the other, '
            f"pass --recipe seq2seq. To take one of them as text, pass --text-field {pair[1]}."
        )
    if file.dialect and file.header and _is_data(list(sample[0]), name):
        raise UserError(
            f"{file.path}: its first row looks like text, not like the names of columns. "
            "If it has no header, pass --no-header; otherwise name the column with --text-field."
        )
    if name is None and sample[0].keys() == {"id", "seg"}:
        raise UserError(f"{place}: a pair of functions. Train on these with --recipe uniasm.")
    if name is None:
        raise UserError(f"{place}: it is not plain which field is the text {fields.advice(sample)}")
    return name


def _is_data(header: list[str], name: str | None) -> bool:
    """A row's id gives it away too, unless the columns are numbered, as pandas may leave them."""
    has_id = header[0].isdigit() and not all(map(str.isdigit, header))
    return has_id or any(map(_SENTENCE.match, [name] if name else header))


def sample_fields(file: DataFile) -> dict[int, Mapping[str, Any]]:
    """The first records that have fields, by number. Faults are left for the real pass to find."""
    sample, size = {}, 0
    with closing(file.records(file.faults(skip_bad=True))) as records:  # type: ignore[type-var]
        for _, (number, record) in zip(range(_SAMPLE_RECORDS), records, strict=False):
            if named := fields.fields_of(record):
                sample[number] = named
                size += sum(len(value) for value in named.values() if hasattr(value, "__len__"))
                if size > _SAMPLE_SIZE:
                    break
    return sample
