"""Records as rows whose input is a tuple of texts, and whose output holds any labels or score."""

import itertools
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from more_itertools import mark_ends

from lmkiln.errors import UserError
from lmkiln.readers import fields, text_columns
from lmkiln.readers.detection import DataFile, examine
from lmkiln.readers.formats.parallel import read_sentences
from lmkiln.readers.numbers import NO_NUMBER, number_in
from lmkiln.readers.records import Faults, Records
from lmkiln.readers.rows import Row, Rows, json_key, sample_of
from lmkiln.readers.sources.source import Source
from lmkiln.readers.text_columns import Columns
from lmkiln.readers.text_field import Sample, listed, names_in

Label = str | tuple[str, ...]  # As it is written: a cell, or a list.

_LINES = 50  # That are looked at.
# A survey's header may be a question, but not this.
_STATEMENT = re.compile(r"(\S+\s+){3}.*\w[.!]")
_TOTAL = re.compile(
    r"((grand|sub) ?)?totals?:?|sum:?|average:?|mean:?|合计|总计|平均", re.IGNORECASE
)


class Numbered(NamedTuple):
    number: int
    record: Mapping[str, Any]


@dataclass(frozen=True)
class TextRows(Rows):
    """Without outputs, a row's texts may be blank."""

    counts: range = range(1, 3)  # Of the texts in a row.
    # From a label to a row's output, or to None for a row that has none. It may raise a FieldError.
    parse: Callable[[Label], Any] = lambda label: label or None
    keeps_records: bool = False  # Whether a row's key is a `Numbered`.

    def file_of(self, file: DataFile) -> DataFile:
        """As a table, if it is a text with tabs; and without a header, if it begins with data."""
        reading = self.corpus.reading
        if file.format == "text" and (self.with_output or self.counts[0] > 1 or reading.text_field):
            if not _has_tabs(file):
                raise UserError(
                    f"{file.source}: plain text, with no columns. Give a table or JSON lines, with "
                    "a row for each example."
                )
            file = examine(file.source, reading := replace(reading, format="tsv"))
        if file.header and reading.header and _begins_with_data(file):
            return examine(file.source, replace(reading, header=False))
        return file

    def columns(self, file: DataFile) -> Columns:
        numbered = {} if file.is_text or file.fault else file.sample()
        if not (sample := list(numbered.values())):
            return Columns(("text",))
        place, reading = file.faults(False).place(min(numbered)), self.corpus.reading
        given = (
            reading.text_field or reading.input_field,
            reading.label_field or reading.output_field,
        )
        texts, targets = (
            _named(name, flag, sample, place) if name else text_columns.named(known or "\0", sample)
            for name, known, flag in zip(given, self.remembered, _FLAGS, strict=True)
        )
        return self._completed(sample, texts or (), targets or (), place)

    def _completed(
        self, sample: Sample, texts: tuple[str, ...], targets: tuple[str, ...], place: str
    ) -> Columns:
        if not targets:
            options = text_columns.label_fields(sample, texts)
            if self.with_output and len(options) != 1:
                flags = " or ".join(
                    f"--label-field {shlex.quote(','.join(x))}" for x in options[:4]
                )
                raise UserError(
                    f"{place}: it is not plain which field is the label {listed(sample)}. "
                    f"Name it with {flags or '--label-field'}."
                )
            is_sure = options and (self.with_output or text_columns.is_named_as_label(options[0]))
            targets = options[0] if is_sure else ()
        texts = texts or text_columns.text_columns(sample, targets, self.counts, place)
        return Columns(self._counted(texts, place), targets if self.with_output else ())

    def _counted(self, texts: tuple[str, ...], place: str) -> tuple[str, ...]:
        if len(texts) not in self.counts:
            raise UserError(
                f"{place}: expected {' or '.join(map(str, self.counts))} text(s) in a row, and not "
                f"{len(texts)} ({', '.join(texts)}). Name them with --text-field, as in a,b."
            )
        return texts

    def _read(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        file = self.file_of(file)
        faults.remarks = file.remarks
        columns, encoding = self.columns(file), file.encoding or "utf-8"
        for _, is_last, (number, record) in mark_ends(self._records(file, faults)):
            try:
                named = fields.fields_of(record)
                named = {columns.texts[0]: record} if named is None else named
                if is_last and file.header and _is_total(named, columns):
                    finding = f"{faults.unit} {number} looks like a total, and was left out."
                    faults.remarks = [*faults.remarks, (finding, "")]
                    continue
                row = self._row_of(named, columns, encoding)
            except fields.FieldError as error:
                faults.bad_record(number, str(error))
                continue
            if row:
                yield row._replace(key=Numbered(number, named)) if self.keeps_records else row
            else:
                faults.empty_record(number)

    def _documents(self, source: Source) -> Iterator[Row]:
        for number, (text, *_) in enumerate(super()._documents(source), start=1):
            yield Row((str(text),), (), Numbered(number, {"text": text}))

    def _records(self, file: DataFile, faults: Faults) -> Records:
        if self.key_field and not text_columns.named(self.key_field, sample := sample_of(file)):
            raise UserError(f'{file.source}: no "{self.key_field}" field {listed(sample)}.')
        return enumerate(read_sentences(file, faults), 1) if file.is_text else file.records(faults)

    def _row_of(self, record: Mapping[str, Any], columns: Columns, encoding: str) -> Row | None:
        texts = tuple(self._text(fields.field_value(record, x), x, encoding) for x in columns.texts)
        key = None
        if self.key_field:
            key = json_key(fields.field_value(record, self.key_field), encoding)
        if not self.with_output:
            return Row(texts, (), key)
        if not self._is_whole(texts):
            return None
        if not columns.targets:
            return Row(texts, (), key)
        label = _label(record, columns.targets, encoding)
        output = None if label is None else self.parse(label)
        return None if output is None else Row(texts, output, key)

    def _text(self, value: Any, name: str, encoding: str) -> str:
        if not isinstance(text := fields.content(value, name, encoding), str):
            raise fields.FieldError(f'"{name}" holds a list of numbers, where text is needed.')
        return text

    def _is_whole(self, texts: tuple[str, ...]) -> bool:
        return any(map(str.strip, texts))


@dataclass(frozen=True)
class MatchRows(TextRows):
    """Two texts with a score; or an anchor, its positive, and perhaps a negative."""

    counts: range = range(2, 4)
    parse: Callable[[Label], Any] = lambda label: _score(label)

    def columns(self, file: DataFile) -> Columns:
        """--output-field names the positive, and not a score."""
        reading = self.corpus.reading
        if not (reading.input_field and reading.output_field):
            return super().columns(file)
        both = f"{reading.input_field},{reading.output_field}"
        reading = replace(reading, text_field=both, input_field=None, output_field=None)
        return replace(self, corpus=replace(self.corpus, reading=reading)).columns(file)

    def _completed(
        self, sample: Sample, texts: tuple[str, ...], targets: tuple[str, ...], place: str
    ) -> Columns:
        texts = texts or text_columns.text_columns(sample, targets, self.counts, place)
        score = None if texts[2:] else text_columns.score_field(sample, texts)
        if targets[1:] or (targets and texts[2:]):
            raise UserError(f"{place}: expected two texts and one score, or texts alone.")
        return Columns(self._counted(texts, place), targets or ((score,) if score else ()))

    def _text(self, value: Any, name: str, encoding: str) -> str:
        """Of a list of positives or negatives, the first."""
        value = fields.parsed_list(value)
        is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return super()._text(next(iter(value), "") if is_list else value, name, encoding)

    def _is_whole(self, texts: tuple[str, ...]) -> bool:
        return all(map(str.strip, texts[:2]))


_FLAGS = "--text-field", "--label-field"


def _named(name: str, flag: str, sample: Sample, place: str) -> tuple[str, ...]:
    if not (found := text_columns.named(name, sample)):
        raise UserError(f'{place}: no "{name}" field {listed(sample)}. Correct {flag}.')
    return found


def _has_tabs(file: DataFile) -> bool:
    with file.text() as stream:
        lines = list(itertools.islice(filter(str.strip, stream.read(2**16).split("\n")), _LINES))
    return 2 * sum("\t" in line for line in lines) > len(lines)


def _begins_with_data(file: DataFile) -> bool:
    """Whether the header's names are like the cells below them: a sentence or a number, or a label
    that comes again.
    """
    assert file.header
    sample = sample_of(file)
    recurs = (name in text_columns.values_of(name, sample) for name in names_in(sample))
    is_named = any(fields.plain(name) in fields.LABEL_NAMES for name in file.header.names)
    has_sentence = any(map(_STATEMENT.fullmatch, file.header.names))
    return not is_named and (file.header.is_doubtful or has_sentence or any(recurs))


def _is_total(record: Mapping[str, Any], columns: Columns) -> bool:
    """A word for it in place of the text, and numbers in place of the labels."""
    text = "".join(str(fields.field_value(record, name) or "") for name in columns.texts)
    numbers = [number_in(fields.field_value(record, name)) for name in columns.targets]
    return bool(_TOTAL.fullmatch(text.strip()) and numbers) and None not in numbers


def _label(record: Mapping[str, Any], names: tuple[str, ...], encoding: str) -> Label | None:
    values = [fields.field_value(record, name) for name in names]
    if names[1:]:
        flags = [text_columns.flag_in(0 if fields.is_blank(x) else x) for x in values]
        if None in flags:
            odd = flags.index(None)
            raise fields.FieldError(f'"{names[odd]}" holds {values[odd]!r}. Expected 0 or 1.')
        return (
            None if all(map(fields.is_blank, values)) else tuple(itertools.compress(names, flags))
        )
    value = values[0]
    if isinstance(value, np.ndarray):  # A TFRecord has only lists.
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, str) and fields.PRINTED_IDS.fullmatch(value) and value.startswith("["):
        value = fields.parsed_ids(value, names[0])
    value = fields.parsed_list(value)
    if isinstance(value, list):
        return tuple(filter(None, (_cell(item, names[0], encoding) for item in value)))
    return None if fields.is_null(value) else _cell(value, names[0], encoding)


def _cell(value: Any, name: str, encoding: str) -> str:
    if isinstance(value, dict | list):
        raise fields.FieldError(f'"{name}" holds {repr(value)[:40]}. Expected a label or a number.')
    if isinstance(value, str | bytes):
        return " ".join(str(fields.content(value, name, encoding)).split())
    return "" if fields.is_null(value) else str(value)


def _score(label: Label) -> tuple[float] | None:
    if NO_NUMBER.fullmatch(str(label)):
        return None
    flag = text_columns.flag_in(label)
    number = number_in(label) if flag is None else float(flag)
    if number is None:
        raise fields.FieldError(
            f"its score is {label!r}, which is no number. To learn labels, pass --recipe classify."
        )
    return (number,)
