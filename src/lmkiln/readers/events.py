"""Records as events: which user had which item, and when."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from lmkiln.readers.times import Readings, at_time_of_day, read_time

_CLOCK_ALONE = re.compile(
    r"(?i)([01]?\d|2[0-4])(:\d\d(:[\d.,]+)?|(?=\s*[ap]))\s*([ap]\.? ?m\.?)?\s*(z|utc|[+-][\d:]+)?"
)
_AFTER_MIDNIGHT = re.compile(r"(?i)(?<![\d:+-])(?!(0?0:00(:00)?|12:00(:00)?\s*am)(?![:\d]))\d+:\d")
_DURATION = re.compile(r"(?i)watch|play|dwell|listen|spent|elapsed|duration")
_PANDAS_INDEX = "", "Unnamed: 0", "__index_level_0__"
_NULLS = {"", "null", "NULL", "NaN", "nan", "NaT", "NA", "N/A", "#N/A", "None", r"\N"}
_NULL_TIMES = None, "-", "n/a", "0000-00-00", "0000-00-00 00:00:00"  # The last two are MySQL's.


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
                if user is None or item is None or (times and times[0] in _NULL_TIMES):
                    faults.empty_record(number)
                    continue
                time = read_time(times[0] if times else 0, reading.date_order)
                if times[1:] and times[1] not in _NULL_TIMES:
                    time = at_time_of_day(time, times[1])
                yield Event(_id(user), str(_id(item)), time)
            except fields.FieldError as error:
                faults.bad_record(number, str(error))


def with_trained_fields(corpus: Corpus, trained: Reading) -> Corpus:
    """A field that was named for training is named again, if the first table has it."""
    remembered = {
        flag: name
        for flag in ("user_field", "item_field", "time_field")
        if (name := getattr(trained, flag)) and not getattr(corpus.reading, flag)
    }
    if not (remembered and corpus.files):
        return corpus
    named = replace(corpus, reading=replace(corpus.reading, **remembered))
    sample = sample_of(named.examine(corpus.files[0]))
    present = {
        flag: name
        for flag, name in remembered.items()
        if any(fields.has_field(record, name) for record in sample)
    }
    return replace(corpus, reading=replace(corpus.reading, **present))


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
    if file.header and not names[1:]:
        raise UserError(
            f"{file.source}: it has only one column. Separate the user, the item and the time "
            "by commas, semicolons, tabs or |."
        )
    if names in (["0", "1"], ["0", "1", "2"]) and not (reading.user_field or reading.item_field):
        return EventFields(
            "0", "1", tuple([reading.time_field] if reading.time_field else names[2:])
        )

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
    others = [name for name in names if name not in (user, item, *_PANDAS_INDEX)]
    if not (reading.time_field or others):
        return EventFields(user, item, ())
    clocks = [name for name in times_in(others) if _all(sample, name, _CLOCK_ALONE.fullmatch)]
    others = [name for name in others if name not in clocks]
    time = named(reading.time_field or _time_in(file, sample, others), None, "time")
    clocks = [name for name in clocks if name != time and not _DURATION.search(name)]
    if clocks and _all(sample, time, lambda text: not _AFTER_MIDNIGHT.search(text)):
        return EventFields(user, item, (time, clocks[0]))
    return EventFields(user, item, (time,))


def _time_in(file: DataFile, sample: Sample, names: Sequence[str]) -> str | None:
    found = times_in(names)
    usual = list(filter(is_usual_time, found))
    if usual and _all(sample, usual[0], _is_date):
        return usual[0]
    dates = [name for name in names if _all(sample, name, _is_date)]
    if usual:  # Beside a date, a "time" of 1345 may be a time of day, a duration or a counter.
        found = [usual[0], *(name for name in usual if name in dates)]
    else:  # Such as watch_time, which is no date.
        found = [name for name in found if name in dates] or dates or found
    if found[1:]:
        options = " and ".join(f'"{name}"' for name in found)
        raise UserError(
            f"{file.source}: {options} could each be the time. Choose with --time-field."
        )
    return next(iter(found), None)


def _all(sample: Sample, name: str, test: Any) -> bool:
    texts = [str(x[name]).strip() for x in sample if not fields.is_blank(x.get(name))]
    texts = [text for text in texts if text not in _NULLS and text not in _NULL_TIMES]
    return bool(texts) and all(map(test, texts))


def _is_date(text: str) -> bool:
    """Small numbers are likelier prices or ids than a spreadsheet's dates."""
    try:
        time = read_time(text)
    except fields.FieldError:
        return False
    return time.number is None or (time.number > 1e6 and bool(time.day_first or time.month_first))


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
