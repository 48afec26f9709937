"""Records as events: which user had which item, and when."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers import fields
from lmkiln.readers.corpus import Corpus, report_no_document
from lmkiln.readers.detection import DataFile
from lmkiln.readers.event_fields import is_usual_time, item_in, times_in, user_in
from lmkiln.readers.records import Faults
from lmkiln.readers.rows import json_key, sample_of
from lmkiln.readers.text_field import Sample, listed, names_in
from lmkiln.readers.times import Readings, read_time

_CLOCK_ALONE = re.compile(r"(?i)\d\d?:\d\d(:[\d.,]+)?\s*([ap]\.?m\.?)?")
_NULLS = {"", "null", "NULL", "NaN", "nan", "NaT", "NA", "N/A", "#N/A", "None", r"\N"}


class Event(NamedTuple):
    user: str | int
    item: str
    time: Readings


class EventFields(NamedTuple):
    user: str
    item: str
    time: tuple[str, ...]  # One; a date and a time of day; or none, if the rows are in order.

    def __str__(self) -> str:
        time = " and ".join(f'"{name}"' for name in self.time) or "the order of the rows"
        return f'the user is "{self.user}", the item "{self.item}", and the time {time}'


@dataclass(frozen=True)
class Events:
    """`faults` are those of the last reading."""

    corpus: Corpus
    faults: list[Faults] = field(default_factory=list)

    def __iter__(self) -> Iterator[Event]:
        self.faults.clear()
        for source in self.corpus.files:
            file = self.corpus.examine(source)
            self.faults.append(faults := file.faults(self.corpus.reading.skip_bad))
            events = self._read(file, faults)
            if first := next(events, None):
                yield first
                yield from events
            else:
                report_no_document(file, faults, "the user, the item or the time")

    def _read(self, file: DataFile, faults: Faults) -> Iterator[Event]:
        reading = self.corpus.reading
        names = event_fields(file, reading)
        wanted = [names.user, names.item, *names.time]
        columns = {part for name in wanted for part in (name, name.partition(".")[0])}
        encoding = file.encoding or "utf-8"
        for number, record in file.records(faults, columns):
            try:
                user, item, *times = _values(record, wanted, encoding)
                if user is None or item is None or times[:1] == [None]:
                    faults.empty_record(number)
                    continue
                time = " ".join(str(x) for x in times if x) if times[1:] else (*times, 0)[0]
                yield Event(_id(user), str(_id(item)), read_time(time, reading.date_order))
            except fields.FieldError as error:
                faults.bad_record(number, str(error))


def event_fields(file: DataFile, reading: Reading) -> EventFields:
    if file.is_text:
        raise UserError(
            f"{file.source}: expected a table with a user, an item and a time on each row. "
            "If it is one, pass --format csv."
        )
    sample = sample_of(file) or [{}]
    names = names_in(sample)
    if not names:  # Reading it says what is wrong.
        return EventFields("user", "item", ("time",))
    if names == ["0", "1", "2"] and not (reading.user_field or reading.item_field):
        return EventFields("0", "1", (reading.time_field or "2",))

    def named(given: str | None, usual: str | None, role: str) -> str:
        name = given or usual
        if name and any(fields.has_field(record, name) for record in sample):
            return fields.spelt_in(name, names) or name
        missing = f'no "{name}" field' if name else f"no field for the {role}"
        header = " If the first row is data, pass --no-header." if file.header else ""
        raise UserError(
            f"{file.source}: {missing} {listed(sample)}. Name it with --{role}-field.{header}"
        )

    user = named(reading.user_field, user_in(names), "user")
    item = named(reading.item_field, item_in(names), "item")
    others = [name for name in names if name not in (user, item)]
    if not (reading.time_field or others):
        return EventFields(user, item, ())
    if not reading.time_field and (time := _time_fields(file, sample, others)):
        return EventFields(user, item, time)
    return EventFields(user, item, (named(reading.time_field, None, "time"),))


def _time_fields(file: DataFile, sample: Sample, names: Sequence[str]) -> tuple[str, ...]:
    candidates = times_in(names)
    clocks = [name for name in candidates if _all(sample, name, _CLOCK_ALONE.fullmatch)]
    found = [name for name in candidates if name not in clocks]
    if not (found and is_usual_time(found[0])):  # Such as watch_time, which is no date.
        dates = [name for name in names if _all(sample, name, _is_date)]
        found = [name for name in found if name in dates] or dates or found
        if found[1:]:
            options = " and ".join(f'"{name}"' for name in found)
            raise UserError(
                f"{file.source}: {options} could each be the time. Choose with --time-field."
            )
    has_clock = bool(found) and _all(sample, found[0], lambda text: ":" in text)
    return (*found[:1], *clocks[: bool(found) and not has_clock])


def _all(sample: Sample, name: str, test: Any) -> bool:
    texts = [str(x[name]).strip() for x in sample if not fields.is_blank(x.get(name))]
    return bool(texts) and all(map(test, texts))


def _is_date(text: str) -> bool:
    """Small numbers are likelier prices or ids than a spreadsheet's dates."""
    try:
        time = read_time(text)
    except fields.FieldError:
        return False
    return time.number is None or (time.day_first is not None and time.number > 1e6)


def _values(record: Any, names: Sequence[str], encoding: str) -> list[Any]:
    """None for a null, however it is spelt."""
    named: Mapping[str, Any] | None = record if type(record) is dict else fields.fields_of(record)
    if named is None:
        raise fields.FieldError("expected an object with a user, an item and a time.")
    values = []
    for name in names:
        value = named[name] if name in named else fields.field_value(named, name)
        if not (type(value) is int or (type(value) is str and value.isascii())):
            value = json_key(value, encoding)
        if type(value) is str and (value := value.rstrip("\0").strip()) in _NULLS:
            value = None
        values.append(value)
    return values


def item_id(value: Any) -> str:
    """As a table's cell would give it."""
    try:
        return str(_id(*_values({"item": value}, ["item"], "utf-8")))
    except fields.FieldError as error:
        raise UserError(f"items: {error}") from error


def _id(value: Any) -> str | int:
    """pandas has floats for the whole numbers of a column with a null."""
    if type(value) is int:
        return value
    if type(value) is str and "\n" not in value:
        return value[:-2] if value.endswith(".0") and value[:-2].isdecimal() else value
    if type(value) is float:
        return int(value) if value.is_integer() else str(value)
    raise fields.FieldError(f"an id is a number or one line of text, not {repr(value)[:40]}.")
