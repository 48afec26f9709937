"""Records as rows with an input and an output, each a text or a list of words or numbers."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.compression import READ_ERRORS, unreadable
from lmkiln.readers.corpus import Corpus, report_no_document
from lmkiln.readers.detection import DataFile
from lmkiln.readers.formats.parallel import read_parallel, read_sentences
from lmkiln.readers.messages import text_in
from lmkiln.readers.records import TOO_LARGE, Faults, Records, bounded_lines
from lmkiln.readers.sources.source import PARALLEL, Source
from lmkiln.readers.text_field import guess_text_field, listed, names_in

Field = str | Sequence[str | int]

USUAL_NAMES = (*fields.PAIR_NAMES, ("0", "1"))
_INPUT, _OUTPUT, _KEY = "--input-field", "--output-field", "--key-field"
_ITEM = r"""\d++|'[^'\\\n]+'|"[^"\\\n]+\""""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM}),?\s*+)*+\]")  # As pandas writes one to CSV.


class Row(NamedTuple):
    input: Field
    output: Field = ""
    key: Any = None


@dataclass(frozen=True)
class Rows:
    """Can be read any number of times. `faults` are those of the last time.

    Without outputs no record is passed over for being empty, so that each gets its result.
    """

    corpus: Corpus
    with_output: bool = True
    key_field: str | None = None
    usual_names: Sequence[tuple[str, str]] = USUAL_NAMES  # The likeliest first.
    remembered: tuple[str | None, str | None] = None, None  # The fields named for training.
    by_line: bool = True  # Otherwise the inputs in a text file are its documents.
    faults: list[Faults] = field(default_factory=list)

    def __iter__(self) -> Iterator[Row]:
        self.faults.clear()
        for source in self.corpus.files:
            file = self.corpus.examine(source)
            if file.is_text and not self.by_line:
                yield from self._documents(source)
                continue
            self.faults.append(faults := file.faults(self.corpus.reading.skip_bad))
            rows = self._read(file, faults)
            if first := next(rows, None):
                yield first
                yield from rows
            else:
                report_no_document(file, faults, "the input or the output")

    def _documents(self, source: Source) -> Iterator[Row]:
        documents = self.corpus.open(source)
        self.faults.append(documents.faults)
        parts = []
        for content, ends_document in documents:
            parts.append(str(content))
            if ends_document:
                yield Row("".join(parts).strip("\n"))
                parts.clear()

    def _read(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        if file.source.format == PARALLEL:
            yield from self._parallel(file, faults)
            return
        names, encoding = self.names(file), file.encoding or "utf-8"
        columns = {part for name in names.values() for part in (name, name.partition(".")[0])}
        reading = self.corpus.reading
        given, reply = self.given(file)
        reply = names.get(_OUTPUT, reply)
        joins = not (given or file.is_text)
        if joins:
            columns.update(
                fields.prompt_parts(names[_INPUT], reply, tuple(names_in(sample_of(file))))
            )
        if file.is_text:
            is_named = reading.input_field or reading.text_field or self.key_field
            records = _cells(file, faults, None if is_named else 2, blank=not self.with_output)
        else:
            records = file.records(faults, columns)
        plain = list(names) == [_INPUT, _OUTPUT] and not file.header
        first, second = names[_INPUT], names.get(_OUTPUT)
        for number, record in records:
            is_dict = type(record) is dict
            has_parts = joins and is_dict and fields.prompt_parts(first, reply, tuple(record))[1:]
            if plain and is_dict and not has_parts:  # Most rows are two strings, and need no more.
                x, y = record.get(first), record.get(second)
                if type(x) is type(y) is str and x.isascii() and y.isascii():
                    yield Row(x, y)
                    continue
            try:
                if has_parts:
                    record = _with_whole_prompt(record, first, reply, encoding)
                row = self._row(record, names, file, encoding)
            except fields.FieldError as error:
                faults.bad_record(number, str(error))
                continue
            if row:
                yield row
            else:
                faults.empty_record(number)

    def _parallel(self, file: DataFile, faults: Faults) -> Iterator[Row]:
        if file.source.outputs is None:
            return map(Row, read_sentences(file, faults))
        outputs = self.corpus.examine(replace(file.source.outputs, format=PARALLEL))
        self.faults.append(output_faults := outputs.faults(faults.skip_bad))
        return itertools.starmap(Row, read_parallel(file, outputs, faults, output_faults))

    def _row(
        self, record: Any, names: Mapping[str, str], file: DataFile, encoding: str
    ) -> Row | None:
        """None if its input or its output is null or missing."""
        named = fields.fields_of(record)
        if named is None:
            if self.with_output and not fields.is_null(record):
                raise fields.FieldError(
                    "expected an object or an array, with an input and an output."
                )
            named = {names[_INPUT]: record}
        values = {flag: fields.field_value(named, name) for flag, name in names.items()}
        key = json_key(values.pop(_KEY, None), encoding)
        if missing := [names[flag] for flag, value in values.items() if fields.is_null(value)]:
            if file.is_text:
                reason = f'it has no column "{missing[0]}". They are numbered from 0.'
                raise fields.FieldError(_NO_TAB if len(named) == 1 else reason)
            return None if self.with_output else Row("", "", key)
        if file.header and self.with_output and not all(x.strip() for x in values.values()):
            return None  # A table has no other way to write a null.
        row = [_field(value, names[flag], encoding, file) for flag, value in values.items()]
        return Row(row[0], row[1] if self.with_output else "", key)

    def given(self, file: DataFile) -> tuple[str | None, str | None]:
        """The input's field and the output's, if a flag names them or named them for training."""
        reading = self.corpus.reading
        sample = sample_of(file) if any(self.remembered) else []
        first, second = (
            name if name and any(fields.has_field(record, name) for record in sample) else None
            for name in self.remembered
        )
        text_field = None if self.with_output else reading.text_field
        return reading.input_field or text_field or first, reading.output_field or second

    def names(self, file: DataFile) -> dict[str, str]:
        """The fields to read, by the flags that name them."""
        given, reply = self.given(file)
        wanted = (reply if self.with_output else None) or given
        numbered = {} if file.is_text or file.fault else file.sample(wanted)
        sample = list(numbered.values())
        usual = self._usual_pair(sample or [{"0": "", "1": ""}])
        names = {
            _INPUT: given or usual[0],
            _OUTPUT: (reply or usual[1]) if self.with_output else None,
            _KEY: self.key_field,
        }
        present = names_in(sample)
        is_doubtful = bool(file.header and file.header.is_doubtful)
        if sample and not (self.with_output or given or usual[0] in present or is_doubtful):
            names[_INPUT] = guess_text_field(sample) or usual[0]
        for flag, name in names.items():
            if name and sample and not any(fields.has_field(record, name) for record in sample):
                header = " If the first row is data, pass --no-header." if file.header else ""
                raise UserError(
                    f'{file.faults(False).place(min(numbered))}: no "{name}" field '
                    f"{listed(sample)}. Name it with {flag}.{header}"
                )
        return {flag: fields.spelt_in(x, present) or x for flag, x in names.items() if x}

    def _usual_pair(self, sample: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
        """As the records spell it. One that they have both fields of is likelier."""

        def spelt(name: str) -> str | None:
            has = any(fields.has_field(record, name) for record in sample[:20])
            return (fields.spelt_in(name, names_in(sample[:20])) or name) if has else None

        for needs_both in (True, False):
            for first, second in self.usual_names:
                if (own := spelt(first)) and (spelt(second) or not needs_both):
                    return own, spelt(second) or second
        return self.usual_names[0]


def sample_of(file: DataFile) -> list[Mapping[str, Any]]:
    return [] if file.is_text or file.fault else list(file.sample().values())


def _with_whole_prompt(
    record: dict[str, Any], prompt: str, reply: str | None, encoding: str
) -> dict[str, Any]:
    """An input that is a list of words or numbers stands alone."""
    parts = fields.prompt_values(record, prompt, reply)
    if parts.keys() <= {prompt} or isinstance(parts.get(prompt), list | np.ndarray):
        return record
    texts = (text_in(value, name, encoding) for name, value in parts.items())
    return record | {prompt: "\n\n".join(texts).strip()}


_NO_TAB = (
    "a row of a text file is an input, a tab and an output. For parallel text, name the "
    "source's file and then the target's; for a table, pass --format csv; "
    "for several files of words, put the glob after --vocab in quotes."
)
_MANY_TABS = "it has more than two columns. Name two, as in --input-field 1 --output-field 2."


def _cells(file: DataFile, faults: Faults, widest: int | None, blank: bool) -> Records:
    """Of each line. With `blank`, blank lines count too, so that each line gets its result."""
    number = 0
    try:
        with file.text() as stream:
            for number, line in enumerate(bounded_lines(stream), start=1):
                if line is None:
                    faults.bad_record(number, TOO_LARGE)
                elif widest and line.rstrip().count("\t") >= widest:
                    faults.bad_record(number, _MANY_TABS)
                elif blank or not line.isspace():
                    yield number, line.removesuffix("\n").split("\t")
    except READ_ERRORS as error:
        faults.damage(number + 1, unreadable(error))


def _field(value: Any, name: str, encoding: str, file: DataFile) -> Field:
    if isinstance(value, str | bytes):
        text = str(fields.content(value, name, encoding))
        if file.header and fields.PRINTED_IDS.fullmatch(text) and text.startswith("["):
            return fields.parsed_ids(text, name)  # type: ignore[no-any-return]
        if file.header and _PRINTED_LIST.fullmatch(text):
            return [item.strip("'\"") for item in re.findall(_ITEM, text)]
        return text
    if type(value) is float:  # pandas has floats for the whole numbers of a column with a null.
        return str(int(value) if value.is_integer() and abs(value) < 2**53 else value)
    if type(value) is int:  # A label or an item, where a list might be token ids.
        return str(value)
    items = value.tolist() if isinstance(value, np.ndarray) else value
    items = items if isinstance(items, list) else [items]
    kinds = set(map(type, items))
    if kinds <= {int}:
        return items
    if dict in kinds:  # A text in parts.
        return str(fields.content(value, name, encoding))
    if not kinds <= {int, str, bytes}:
        odd = next(item for item in items if type(item) not in (int, str, bytes))
        what = "null" if odd is None else repr(odd)[:40]
        raise fields.FieldError(
            f'"{name}" holds {what}. Expected text, a whole number, or a list of those.'
        )
    words = (str(x if type(x) is int else fields.content(x, name, encoding)) for x in items)
    return [part for word in words for part in word.split("\n") if part]


def json_key(value: Any, encoding: str) -> Any:
    """As JSON can hold it."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
        value = value[0] if len(value) == 1 else value  # A TFRecord has only lists.
    if isinstance(value, str | bytes):
        return fields.content(value, "the key", encoding)
    if isinstance(value, list):
        return [json_key(item, encoding) for item in value]
    if fields.is_null(value):
        return None
    return value if isinstance(value, int | float | dict) else str(value)
