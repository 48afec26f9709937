"""Sorts events by user and time, and counts their items. DuckDB spills what does not fit in memory.

It writes two Parquet files. `EVENTS` has `user`, `is_number` (whether the user's id was one),
`item`, `time`, `is_timed` (or else `time` is the row's number) and `is_given` (whether it came from
--val). `ITEMS` has `item`, the most popular first.
"""

import glob
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from more_itertools import chunked
from pyarrow import parquet

from lmkiln.errors import UserError
from lmkiln.readers.events import Event
from lmkiln.readers.times import Readings

EVENTS, ITEMS = "events.parquet", "items.parquet"
FORMAT = 1  # Of those files, and of how events are read into them.
BATCH_ROWS = 2**16

_CONVERTED_ROWS = 512  # More tuples at a time would keep Python's garbage collector busy.
_MEMORY, _THREADS = "1GB", 4  # Each thread needs about an eighth of that memory.
_READ = pa.schema(
    [
        ("user", pa.string()),
        ("is_number", pa.bool_()),
        ("item", pa.string()),
        ("is_given", pa.bool_()),
        ("row", pa.int64()),
        *((name, pa.float64()) for name in Readings._fields),
    ]
)


def sort_events(events: Iterable[Event], given: Iterable[Event], folder: Path, name: str) -> None:
    """`name` is the data's, for messages. An event that is listed twice counts once, and events
    at the same time stay in the order of their rows.
    """
    settings: dict[str, Any] = {"memory_limit": _MEMORY, "threads": min(_THREADS, pa.cpu_count())}
    settings |= {"temp_directory": str(folder / "spilt"), "autoinstall_known_extensions": False}
    try:
        with duckdb.connect(config=settings) as database:
            database.execute("SET enable_progress_bar = false")
            database.from_arrow(_READ.empty_table()).create("events")
            for some in chunked(_batches(events, given), BATCH_ROWS // _CONVERTED_ROWS):
                database.from_arrow(pa.concat_tables(some).combine_chunks()).insert_into("events")
            time = _time_column(database, name)
            # Rows without a time all have 0, and then only their number tells them apart.
            is_timed = bool(_span(database, time))
            order = time if is_timed else "row::DOUBLE"
            ordered = f"""
                SELECT "user", bool_and(is_number) AS is_number, item, {order} AS time,
                    {is_timed} AS is_timed, bool_and(is_given) AS is_given
                FROM events GROUP BY "user", item, {order} ORDER BY "user", time, min(row)"""
            _write(database, ordered, folder / EVENTS)
            database.execute("DROP TABLE events")
            _write_items(database, folder)
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise OSError(0, str(error).partition("\n")[0]) from error


def _batches(events: Iterable[Event], given: Iterable[Event]) -> Iterator[Any]:
    count = 0
    for is_given, own in enumerate((events, given)):
        for batch in chunked(own, _CONVERTED_ROWS):
            users, items, times = zip(*batch, strict=True)
            are_numbers = [type(user) is int for user in users]
            rows = range(count, count := count + len(batch))
            columns = list(map(str, users)), are_numbers, items, [bool(is_given)] * len(batch), rows
            yield pa.table([*columns, *zip(*times, strict=True)], schema=_READ)


def _time_column(database: duckdb.DuckDBPyConnection, name: str) -> str:
    """The reading of the times that suits every row."""
    counts = ", ".join(f"count({reading}) = count(*)" for reading in Readings._fields)
    (are_whole,) = database.sql(f"SELECT {counts} FROM events").fetchall()
    suited = list(itertools.compress(Readings._fields, are_whole))
    if not suited:
        raise UserError(
            f"{name}: the times cannot be put in one order: some dates have the day first and some "
            "the month, or dates are mixed with numbers that are none. Write all like "
            "2024-01-31 13:45."
        )
    time = suited[0]
    # Most dates such as 24/01/31 read both ways, but days that are taken for years span decades.
    is_shorter = "year_first" in suited and _span(database, "year_first") < _span(database, time)
    if is_shorter and _orders_differ(database, time, "year_first"):
        raise UserError(
            f"{name}: no date shows whether the year comes first or last, as in 24/01/25. "
            "Pass --date-order ymd, dmy or mdy."
        )
    if "month_first" in suited[1:] and _orders_differ(database, time, "month_first"):
        raise UserError(
            f"{name}: no date shows whether the day or the month comes first, as in 01/02/2024. "
            "Pass --date-order dmy or --date-order mdy."
        )
    return time


def _span(database: duckdb.DuckDBPyConnection, time: str) -> float:
    ((span,),) = database.sql(f"SELECT max({time}) - min({time}) FROM events").fetchall()
    return float(span or 0)


def _orders_differ(database: duckdb.DuckDBPyConnection, time: str, other: str) -> bool:
    if not database.sql(f"SELECT 1 FROM events WHERE {time} != {other} LIMIT 1").fetchall():
        return False
    earlier = f"""
        SELECT {other} < lag({other}) OVER (ORDER BY {time}, {other}) AS is_earlier
        FROM (SELECT DISTINCT {time}, {other} FROM events)"""
    return bool(database.sql(f"SELECT bool_or(is_earlier) FROM ({earlier})").fetchall()[0][0])


def _write_items(database: duckdb.DuckDBPyConnection, folder: Path) -> None:
    """No event that may be held out is counted. An item's place in the list decides whether
    --vocab-size keeps it, and breaks the baseline's ties.
    """
    counted = """
        SELECT item FROM (
            SELECT item, is_given, "user" = lag("user") OVER () AS has_earlier,
                "user" = lead("user") OVER () AS has_later
            FROM sorted)
        GROUP BY item
        ORDER BY count(*) FILTER (NOT is_given AND (has_later OR has_earlier IS NOT TRUE)) DESC,
            item"""
    database.read_parquet(glob.escape(str(folder / EVENTS))).create_view("sorted")
    _write(database, counted, folder / ITEMS)


def _write(database: duckdb.DuckDBPyConnection, query: str, path: Path) -> None:
    batches = database.sql(query).to_arrow_reader(BATCH_ROWS)
    with parquet.ParquetWriter(path, batches.schema, write_page_checksum=True) as writer:
        for batch in batches:
            writer.write_batch(batch)
