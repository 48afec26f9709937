"""CSV and TSV. The delimiter and the way of quoting are found from the file's beginning."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

from lmkiln.readers.records import LARGEST_RECORD, TOO_LARGE, Faults, Records, bounded_lines

Dialect = dict[str, Any]  # Keywords of `csv.reader`.

_EXCEL_HINT = re.compile(r"sep=(.)\n")
_LONE_BACKSLASH = re.compile(r'(\\["\\])|(\\)')


def find_dialect(head: str, whole: bool, tabs: bool) -> Dialect:
    """The first that splits `head` with the fewest bad rows. `head` may be the `whole` file."""
    if hint := _EXCEL_HINT.match(head):
        delimiters, head = hint[1], head[hint.end() :]
    else:
        first = re.sub(r'"[^"]*"', "", head.lstrip("\n")).partition("\n")[0]
        possible = "\t" if tabs else ",;\t|"
        delimiters = "".join(mark for mark in possible if mark in first) or possible[0]
    quotings: list[Dialect] = [{}]
    if '\\"' in head:  # Spark's. Elsewhere it would accept wrong quotes, and drop them.
        quotings.append({"escapechar": "\\", "doublequote": False})
    if "\t" in delimiters:
        quotings.append({"quoting": csv.QUOTE_NONE})
    best: tuple[int, Dialect] | None = None
    for quoting, delimiter in itertools.product(quotings, delimiters):
        dialect = {"delimiter": delimiter, **quoting}
        mark = re.escape(delimiter)
        if delimiter != "\t" and re.match(rf"[^\n{mark}]*{mark} ", head):
            dialect["skipinitialspace"] = True
        rows = [row for _, row in _rows(io.StringIO(head), dialect)][: None if whole else -1]
        bad = sum(isinstance(row, str) or len(row) != len(rows[0]) for row in rows)
        if not bad:
            return dialect
        if best is None or bad < best[0]:
            best = bad, dialect
    assert best
    return best[1]


def read_table(stream: TextIO, faults: Faults, dialect: Dialect, header: bool) -> Records:
    """Without a `header`, the columns are named 0, 1 and so on."""
    names: list[str] = []
    for number, row in _rows(stream, dialect):
        if isinstance(row, str):
            if not names:
                return faults.damage(number, row)
            faults.bad_record(number, row)
        elif row == [""] and len(names) != 1:
            continue
        elif header and not names:
            names = [name.strip() for name in row]
            for n, name in enumerate(names):  # A repeated name would hide a column.
                names[n] = f"{name}_{n}" if name in names[:n] else name
        elif len(row) == len(names := names or [str(n) for n in range(len(row))]):
            yield number, dict(zip(names, row, strict=True))
        else:
            faults.bad_record(
                number,
                f"it has {len(row)} column(s), and the first row has {len(names)}. Put text that "
                "holds the delimiter in quotes, and nothing above the header.",
            )


def _rows(stream: TextIO, dialect: Dialect) -> Iterator[tuple[int, list[str] | str]]:
    """The first line of each row that is not empty, with its cells or what is wrong with it."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    lines = _Lines(stream)
    source = map(_keep_backslashes, lines) if "escapechar" in dialect else lines
    reader = csv.reader(source, strict=True, **dialect)
    while True:
        number, lines.row_length = lines.count + 1, 0
        try:
            row = next(reader)
        except StopIteration:
            return
        except (csv.Error, OverflowError) as error:
            span = f" The row goes on to line {lines.count}." if lines.count > number else ""
            too_large = isinstance(error, OverflowError)
            yield number, (TOO_LARGE if too_large else f"its quotes are wrong ({error}).") + span
            continue
        if row == [""] or any(cell and not cell.isspace() for cell in row):  # That was "".
            yield number, row


def _keep_backslashes(line: str) -> str:
    """Spark escapes only quotes and backslashes, but `csv` would drop a backslash anywhere."""
    return _LONE_BACKSLASH.sub(r"\1\2\2", line)


class _Lines:
    """Counts lines, and bounds the rows that they make."""

    def __init__(self, stream: TextIO) -> None:
        self.count = self.row_length = 0
        self._lines = bounded_lines(stream)

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self.count, self.row_length = self.count + 1, self.row_length + len(line or "")
        if line is None or self.row_length > LARGEST_RECORD:
            raise OverflowError
        return "\n" if self.count == 1 and _EXCEL_HINT.fullmatch(line) else line
