"""The time in a cell, as people and programs spell it."""

import math
import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from dateutil import parser

from lmkiln.readers.fields import FieldError

_DAY = 86_400
_UNIX_EPOCH = datetime(1970, 1, 1)
_EPOCHS = 631_152_000, 4_102_444_800  # Seconds from 1970 to 1990, and to 2100.
_SERIALS = 32_874, 73_051  # The same years in a spreadsheet, which counts days from 1899.
_SERIAL_OF_1970 = 25_569
_GROUPED = re.compile(r"\d{1,3}(?P<gap>[,. '’\u00a0\u202f])\d{3}((?P=gap)\d{3})*([.,]\d+)?")
_CLOCK = re.compile(
    r"(?i)((?P<before>[上下]午|午[前後]|오[전후])\s*)?"
    r"(?<![\d+-])(?P<hour>\d\d?)[:时時點点](?P<minute>\d\d?)分?"
    r"(:?(?P<second>\d\d?([.,]\d+)?)秒?)?(\s*(?P<after>[ap])\.? ?m\b\.?|\s*Uhr)?"
)
_AFTERNOON = "p", "下午", "午後", "오후"
# As in 31-JAN-24 01.45.00 PM of Oracle, 2024-01-31-13.45.00 of Db2, and Finnish.
_DOTTED_CLOCK = re.compile(r"^(\d+([./-])\w+\2\d+),?[ -](\d\d?)\.(\d\d)(?:\.(\d\d))?")
_ZONE_NAME = re.compile(r"\[?\b([A-Z][a-z]+(/[A-Z][\w-]+)+)\]?$")  # Such as Europe/Berlin.
_YEAR_FIRST = re.compile(r"\W*\d{4}")
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8}
_ZONE_HOURS |= {"PDT": -7, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}


class Readings(NamedTuple):
    """What a cell may mean. Only its whole column tells which is right."""

    day_first: float | None  # Seconds since 1970, if 01/02/2024 is in February.
    month_first: float | None
    dotted_month_first: float | None = None  # Dots mean the day first, unless a date rules it out.
    year_first: float | None = None  # If 01/02/03 is in 2001.
    number: float | None = None  # Any number orders events, even one that is no date.


def _certain(seconds: float | None, number: float | None = None) -> Readings:
    return Readings(seconds, seconds, seconds, None, number)


def _later(time: Readings, seconds: float) -> Readings:
    day, month, dotted, year, number = time
    dates = [None if x is None else x + seconds for x in (day, month, dotted, year)]
    return Readings._make([*dates, None if number is None else number + seconds / _DAY])


def at_time_of_day(day: Readings, clock: Any) -> Readings:
    """For a date and a time of day that are in two columns."""
    try:
        seconds = read_time(f"1970-01-01 {clock}").day_first
    except FieldError as error:
        raise FieldError(f"{str(clock)[:40]!r} is not a time of day, like 13:45.") from error
    assert seconds is not None
    return _later(day, seconds)


def read_time(value: Any, order: str | None = None) -> Readings:
    """`order` is that of a date's numbers, such as "dmy". A time without a zone counts as UTC."""
    if isinstance(value, date):
        value = value.isoformat()
    if isinstance(value, str):
        text = value.strip()
        if ":" in text or (value := _number(text)) is None:
            return _of_text(text, order)
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise FieldError(f"expected a date or a number for the time, not {repr(value)[:40]}.")
    if 1e6 < value < 32e6 and 1990 <= value % 10_000 < 2100:  # As 31012024, or 01312024.
        digits = f"{int(value):08}"
        return _midnights(f"{digits[:2]}/{digits[2:4]}/{digits[4:]}", order)._replace(number=value)
    return _certain(_seconds_of_number(value), float(value))


def _number(text: str) -> float | None:
    if text.isdecimal():
        return float(text)
    if grouped := _GROUPED.fullmatch(text):
        is_fraction = grouped["gap"] == "." and text.count(".") == 1 and "," not in text
        text = text if is_fraction else text.replace(grouped["gap"], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _seconds_of_number(number: float) -> float | None:
    """If it is a likely date: by Unix time in any unit, a spreadsheet's serial, or as 20240131."""
    for unit in (1, 1e3, 1e6, 1e9):
        if _EPOCHS[0] <= number / unit < _EPOCHS[1]:
            return number / unit
    if _SERIALS[0] <= number < _SERIALS[1]:
        return round((number - _SERIAL_OF_1970) * _DAY, 3)
    if 19_900_101 <= number < 21_000_101 and number == math.floor(number):
        with suppress(ValueError):
            return _seconds(datetime.fromisoformat(str(int(number))))
    return None


def _of_text(text: str, order: str | None) -> Readings:
    try:
        return _certain(_seconds(datetime.fromisoformat(text)))
    except ValueError:
        return _of_any_spelling(text, order)


def _of_any_spelling(text: str, order: str | None) -> Readings:
    """dateutil is slow, so it gets the date alone, which many rows share."""
    rest, seconds = text if len(text) < 100 else "", 0.0
    if ":" not in rest and (dotted := _DOTTED_CLOCK.match(rest)):
        rest = f"{dotted[1]} {dotted[3]}:{dotted[4]}:{dotted[5] or '00'}{rest[dotted.end() :]}"
    if clock := _CLOCK.search(rest):
        rest = f"{rest[: clock.start()].rstrip(':T_')} 00:00:00 {rest[clock.end() :]}"
        seconds = _seconds_of_clock(clock)
    midnights = _midnights(rest, order)
    if midnights == _certain(None):
        as_order = f" in the order {order}" if order else ""
        raise FieldError(
            f"{text[:40]!r} is not a date{as_order} that lmkiln can read. "
            "Write it like 2024-01-31 13:45, or name another field with --time-field."
        )
    return _later(midnights, seconds)


def _seconds_of_clock(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    if half := (clock["after"] or clock["before"] or "").lower():
        hour = hour % 12 + 12 * (half in _AFTERNOON)
    second = float((clock["second"] or "0").replace(",", "."))
    return 3600 * hour + 60 * int(clock["minute"]) + second


@lru_cache(maxsize=2**16)
def _midnights(text: str, order: str | None) -> Readings:
    """None where a reading gives no date."""
    text = re.sub(r"\s*[年月년월]\s*", "-", re.sub("[日号일]", " ", text))
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)|\(.*\)", "", text)  # dateutil reverses GMT+1.
    numbers = re.match(r"\W*(\d\d?)([./ -])\s*(\d\d?)\2\s*(\d\d+)", text)
    if not numbers or order == "ymd":
        return _certain(_parsed(text, yearfirst=order == "ymd" or bool(_YEAR_FIRST.match(text))))
    day_first = _parsed(text, dayfirst=True) if int(numbers[3]) <= 12 else None
    month_first = _parsed(text) if int(numbers[1]) <= 12 else None
    if order:
        return _certain(month_first if order == "mdy" else day_first)
    has_short_year = len(numbers[4]) == 2 and int(numbers[3]) <= 12
    year_first = _parsed(text, yearfirst=True) if has_short_year else None
    return Readings(
        day_first, day_first if numbers[2] == "." else month_first, month_first, year_first
    )


def _parsed(text: str, **order: bool) -> float | None:
    """dateutil fills in what a text lacks. Two defaults show whether it had a year and a month."""

    def offset(zone: str | None, seconds: int | None) -> int:
        return 3600 * _ZONE_HOURS.get(zone or "", 0) if seconds is None else seconds

    region = _ZONE_NAME.search(text)
    text = text[: region.start()] if region else text
    try:
        first, second = (
            parser.parse(text, default=default, tzinfos=offset, **order)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 1))
        )
        if first != second:
            return None
        if region and not re.search(r"[+-]\d\d:?\d\d\s*$", text):
            first = first.replace(tzinfo=ZoneInfo(region[1]))
        return _seconds(first)
    except (ValueError, OverflowError, KeyError):
        return None


def _seconds(moment: datetime) -> float:
    return moment.timestamp() if moment.tzinfo else (moment - _UNIX_EPOCH).total_seconds()
