"""Records as rows with an input and an output, each a text or a list of words or numbers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.compression import READ_ERRORS, unreadable
from lmkiln.readers.corpus import Corpus, sample_fields
from lmkiln.readers.detection import DataFile, examine
from lmkiln.readers.records import TOO_LARGE, Faults, Records, bounded_lines

Field = str | Sequence[str | int]

USUAL_NAMES = (*fields.PAIR_NAMES, ("0", "1"))
_INSTRUCTION = "the instruction"  # Alpaca has one before each input.
_ITEM = r"""\d++|'[^'\\\n]+'|"[^"\\\n]+\""""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM}),?\s*+)*+\]")  # As pandas writes one to CSV.


class Row(NamedTuple):
    input: Field
    output: Field = ""
    key: Any = None


@dataclass(frozen=True)
class Rows:
    """Can be read any number of times. `faults` are those of the last time."""

    corpus: Corpus
    with_output: bool = True
    key_field: str | None = None
    usual_names: Sequence[tuple[str, str]] = USUAL_NAMES  # The likeliest first.
    faults: list[Faults] = field(default_factory=list)

    def __iter__(self) -> Iterator[Row]:
        self.faults.clear()
        for path in self.corpus.files:
            yield from self._read(path)

    def _read(self, path: Path) -> Iterator[Row]:
        file = examine(path, self.corpus.reading)
        self.faults.append(faults := file.faults(self.corpus.reading.skip_bad))
        names, encoding = self.names(file), file.encoding or "utf-8"
        columns = {part for name in names.values() for part in (name, name.partition(".")[0])}
        if file.format == "text":
            is_named = self.corpus.reading.input_field or self.key_field
            records = _cells(file, faults, None if is_named else 2, blank=not self.with_output)
        else:
            records = file.records(faults, columns)
        plain = list(names) == ["--input-field", "--output-field"] and not file.dialect
        first, second = names["--input-field"], names.get("--output-field")
        for number, record in records:
            if plain and type(record) is dict:  # Most rows are two strings, and need no more.
                x, y = record.get(first), record.get(second)
                if type(x) is type(y) is str and x.isascii() and y.isascii():
                    yield Row(x, y)
                    continue
            named = fields.fields_of(record)
            if named is None:
                named = {"0": record}
            try:
                values = {flag: fields.field_value(named, x, flag) for flag, x in names.items()}
                key = _key(values.pop("--key-field", None), encoding)
                instruction = values.pop(_INSTRUCTION, None)
                if instruction and isinstance(given := values["--input-field"] or "", str):
                    values["--input-field"] = f"{instruction}\n\n{given}".strip()
                row = [_field(x, names[flag], encoding, file) for flag, x in values.items()]
            except fields.FieldError as error:
                reason = _NO_TAB if file.format == "text" and len(named) == 1 else str(error)
                faults.bad_record(number, reason)
                continue
            yield Row(row[0], row[1] if self.with_output else "", key)

    def names(self, file: DataFile) -> dict[str, str]:
        """The fields to read, by the flags that name them."""
        reading = self.corpus.reading
        sample = {} if file.format in (None, "text") else sample_fields(file)
        first: Mapping[str, Any] = next(iter(sample.values()), {"0": "", "1": ""})
        spelt = {name.lower(): name for name in first}
        pairs = [tuple(spelt.get(name, name) for name in pair) for pair in self.usual_names]
        ranked = sorted(pairs, key=lambda pair: (pair[0] not in first, pair[1] not in first))
        usual = ranked[0] if ranked[0][0] in first else self.usual_names[0]
        names = {
            "--input-field": reading.input_field or usual[0],
            "--output-field": (reading.output_field or usual[1]) if self.with_output else None,
            "--key-field": self.key_field,
        }
        if not reading.input_field and usual[0].lower() == "input":
            names[_INSTRUCTION] = spelt.get("instruction")
        for flag, name in names.items():
            if name and sample and not any(fields.has_field(x, name) for x in sample.values()):
                header = " If the first row is data, pass --no-header." if file.dialect else ""
                raise UserError(
                    f'{file.faults(False).place(min(sample))}: no "{name}" field (found: '
                    f"{', '.join(x[:40] for x in list(first)[:20])}). Name it with {flag}.{header}"
                )
        return {flag: name for flag, name in names.items() if name}


_NO_TAB = (
    "a row of a text file is an input, a tab and an output. For a table, pass --format csv; "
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
        if file.dialect and _PRINTED_LIST.fullmatch(text):
            return [item.strip("'\"") for item in re.findall(_ITEM, text)]
        return text
    if type(value) is int:  # A label or an item, where a list might be token ids.
        return str(value)
    items = value.tolist() if isinstance(value, np.ndarray) else value
    items = items if isinstance(items, list) else [items]
    kinds = set(map(type, items))
    if kinds <= {int}:
        return items
    if not kinds <= {int, str, bytes}:
        odd = next(item for item in items if type(item) not in (int, str, bytes))
        what = "null" if odd is None else repr(odd)[:40]
        raise fields.FieldError(
            f'"{name}" holds {what}. Expected text, a whole number, or a list of those.'
        )
    words = (str(x if type(x) is int else fields.content(x, name, encoding)) for x in items)
    return [part for word in words for part in word.split("\n") if part]


def _key(value: Any, encoding: str) -> Any:
    """As JSON can hold it."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
        value = value[0] if len(value) == 1 else value  # A TFRecord has only lists.
    if isinstance(value, str | bytes):
        return fields.content(value, "the key", encoding)
    if isinstance(value, list):
        return [_key(item, encoding) for item in value]
    return value if isinstance(value, int | float | dict | None) else str(value)
