from datetime import UTC, date, datetime

import pytest

from lmkiln.readers.fields import FieldError
from lmkiln.readers.times import read_time

DAY = datetime(2024, 3, 25, tzinfo=UTC).timestamp()
MOMENT = DAY + 13 * 3600 + 45 * 60


def meanings(value, order=None):
    time = read_time(value, order)
    return {time.day_first, time.month_first} - {None}


@pytest.mark.parametrize(
    "value",
    [
        *("2024-03-25", "2024/3/25", "2024.03.25", "20240325", 20240325, "25/03/2024", "3/25/24"),
        *("25.03.2024", "25.3.24", "03-25-2024", "25 Mar 2024", "March 25th, 2024", "25-MAR-24"),
        *("Monday, 25 March 2024", "2024年3月25日", "2024. 3. 25.", "03 25, 2024", 45376, "45376"),
        *("25032024", 25032024, "03252024", 3252024),
        date(2024, 3, 25),
    ],
)
def test_a_day_is_the_same_however_it_is_spelt(value):
    assert meanings(value) == {DAY}


@pytest.mark.parametrize(
    "value",
    [
        *("2024-03-25T13:45:00Z", "2024-03-25 13:45", "2024-03-25 15:45:00.000+02:00"),
        *("2024-03-25 13:45:00 UTC", "2024-03-25 08:45:00 -0500", "20240325T134500"),
        *("3/25/2024 1:45 PM", "3/25/2024, 1:45:00\u202fpm", "25.03.2024 13:45:00,0"),
        *("Mon, 25 Mar 2024 09:45:00 EDT", "Mon Mar 25 13:45:00 +0000 2024", "13:45 25/03/2024"),
        *("25/Mar/2024:06:45:00 -0700", "Mon Mar 25 2024 14:45:00 GMT+0100 (Central Europe)"),
        *("2024年3月25日 下午1:45", "2024年03月25日 13时45分00秒", "March 25, 2024 at 1:45 p.m."),
        *("25-MAR-24 01.45.00.000000 PM", "2024-03-25-13.45.00.000000", "25.3.2024 13.45"),
        *("25.03.2024, 13:45 Uhr", "2024. 3. 25. 오후 1:45:00", "2024年3月25日 午後1時45分"),
        *("2024-03-25 14:45:00 Europe/Berlin", "2024-03-25T14:45:00+01:00[Europe/Paris]"),
        *(MOMENT, f"{MOMENT}", f"{MOMENT:,.0f}", f"{MOMENT:.1f}".replace(".", ",")),
        *(int(MOMENT) * 10**digits for digits in (3, 6, 9)),
        *(45376 + 13.75 / 24, datetime(2024, 3, 25, 13, 45)),
    ],
)
def test_a_moment_is_the_same_however_it_is_spelt(value):
    assert meanings(value) == {MOMENT}


def test_midnight_is_twelve_am():
    assert meanings("3/25/2024 12:00 AM") == {DAY}
    assert meanings("3/25/2024 12:00 PM") == {DAY + 12 * 3600}


def test_a_date_that_reads_both_ways_has_both_readings_unless_the_order_is_given():
    assert read_time("01/02/2024")[:2] == (*meanings("2024-02-01"), *meanings("2024-01-02"))
    for order, iso in {"dmy": "2003-02-01", "mdy": "2003-01-02", "ymd": "2001-02-03"}.items():
        assert meanings("01/02/03", order) == meanings(iso)


@pytest.mark.parametrize("value", ["soon", "13:45", "Monday", "25 Mar", "31/31/2024", "inf", [1]])
def test_what_is_no_date_is_refused_and_never_completed(value):
    with pytest.raises(FieldError, match="date"):
        read_time(value)
