"""CSV and TSV. The delimiter and the way of quoting are found from the file's beginning.

`csv.Sniffer` cannot find them: it judges by characters and not by rows, so it takes the commas of
prose for delimiters, and gives up on a single column.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from lmkiln.config.reading import Reading
from lmkiln.readers.formats import headers
from lmkiln.readers.formats.headers import DEEPEST_HEADER, Header, Row
from lmkiln.readers.records import LARGEST_RECORD, TOO_LARGE, Faults, Records, bounded_lines

Dialect = dict[str, Any]  # Keywords of `csv.reader`.
Rows = list[tuple[int, list[str] | str]]  # In place of its cells, a row may have its fault.

_DELIMITERS, _NO_DELIMITER = ",;\t|", "\0"
_SAMPLE_ROWS = 2000
_REGULAR = 0.8  # The fraction of rows that a true delimiter splits alike.
_EXCEL_HINT = re.compile(r"sep=(.)\n")
_LONE_BACKSLASH = re.compile(r'(\\["\\])|(\\)')


def find_layout(head: str, whole: bool, tabs: bool, reading: Reading) -> tuple[Dialect, Header]:
    """`head` may be the `whole` file."""
    hint = _EXCEL_HINT.match(head)
    marks = hint[1] if hint else "\t" * tabs + _DELIMITERS.replace("\t" * tabs, "")
    tried = [_quoted(head, whole, mark) for mark in marks if mark in head]
    tables = [(dialect, _good(rows)) for dialect, rows in tried]
    tables = [(dialect, rows) for dialect, rows in tables if _has_columns(rows, dialect, reading)]
    if tabs:  # Commas are part of the text, unless they separate known names.
        tables = [x for x in tables if x[0]["delimiter"] == "\t" or _rank(x[1], reading)]
    if tables:
        # Where semicolons split the rows as evenly as commas do, the commas are decimal ones.
        dialect, rows = max(
            tables,
            key=lambda x: (
                _rank(x[1], reading),
                _regularity(x[1]),
                x[0]["delimiter"] == ";" and not tabs,
            ),
        )
    else:
        dialect, found = _quoted(head, whole, _NO_DELIMITER)
        rows = _good(found)
    return dialect, headers.find_header(rows, reading)


def looks_like_table(head: str, reading: Reading) -> bool:
    """For a file whose name does not say so: whether a header of known names begins it."""
    first = head.lstrip("\n").partition("\n")[0]
    for mark in _DELIMITERS:
        names = [name.strip(' "') for name in first.split(mark)]
        are_names = names[1:] and all(re.fullmatch(r"([\w.-]+ ?){0,3}", x[:64]) for x in names)
        if are_names and headers.rank_as_header(names, reading):
            rows = _good(_quoted(head, len(head) < 2**13, mark)[1])
            return sum(len(cells) == len(names) for _, cells in rows) >= _REGULAR * len(rows)
    return False


def is_plainly_table(head: str) -> bool:
    """For data without a suffix: whether one-word names head even rows of numbers and text."""
    first = head.partition("\n")[0]
    for mark in _DELIMITERS:
        names = [name.strip('"') for name in first.split(mark)]
        if not names[1:] or not all(re.fullmatch(r"([^\W\d][\w.-]*)?", x) for x in names):
            continue
        rows = [cells for _, cells in _quoted(head, len(head) < 2**13, mark)[1][1:]]
        if len(rows) < 3 or any(isinstance(x, str) or len(x) != len(names) for x in rows):
            continue
        has_numbers = any(all(map(headers.is_number_or_date, x)) for x in zip(*rows, strict=True))
        has_text = any(len(cell.split()) > 2 for cells in rows for cell in cells)
        return has_text and (has_numbers or any(map(headers.is_column_name, names)))
    return False


def _quoted(head: str, whole: bool, delimiter: str) -> tuple[Dialect, Rows]:
    """The first way of quoting that splits `head` with the fewest bad rows, and those rows."""
    quotings: list[Dialect] = [{}]
    if '\\"' in head:  # Spark's. Elsewhere it would accept wrong quotes, and drop them.
        quotings.append({"escapechar": "\\", "doublequote": False})
    if delimiter in ("\t", _NO_DELIMITER):
        quotings.append({"quoting": csv.QUOTE_NONE})
    tried = []
    for quoting in quotings:
        dialect = {"delimiter": delimiter, **quoting}
        rows = _sample(head, whole, dialect)
        if delimiter != "\t" and _is_spaced(head, delimiter, rows):
            dialect["skipinitialspace"] = True
            rows = _sample(head, whole, dialect)
        width = headers.usual_width(good) if (good := _good(rows)) else 0
        bad = sum(isinstance(cells, str) or len(cells) != width for _, cells in rows)
        tried.append((bad, dialect, rows))
        if not bad:
            break
    return min(tried, key=lambda attempt: attempt[0])[1:]


def _sample(head: str, whole: bool, dialect: Dialect) -> Rows:
    rows = list(itertools.islice(_rows(io.StringIO(head), dialect), _SAMPLE_ROWS))
    return rows if whole or len(rows) < 2 else rows[:-1]


def _is_spaced(head: str, delimiter: str, rows: Rows) -> bool:
    """Whether the rows have a space after their first delimiter."""
    lines = head.split("\n", rows[:DEEPEST_HEADER][-1][0] if rows else 0)
    starts = [lines[number - 1] for number, _ in rows[:DEEPEST_HEADER]]
    rests = [re.sub(r'^"(?:[^"]|"")*+"?', "", line).partition(delimiter)[2] for line in starts]
    return any(rests) and all(rest.startswith(" ") for rest in rests if rest)


def _good(rows: Rows) -> list[Row]:
    return [(number, cells) for number, cells in rows if isinstance(cells, list) and any(cells)]


def _rank(rows: Sequence[Row], reading: Reading) -> int:
    """That of the best known names in a row of several cells."""
    tops = (cells for _, cells in rows[:DEEPEST_HEADER] if cells[1:])
    named = (cells for cells in tops if not any(len(cell.split()) > 4 for cell in cells))
    return max((headers.rank_as_header(cells, reading) for cells in named), default=0)


def _regularity(rows: Sequence[Row]) -> float:
    """The fraction of the rows that have the usual width, from the first that has."""
    width = headers.usual_width(rows)
    table = list(itertools.dropwhile(lambda row: len(row[1]) != width, rows))
    return sum(len(cells) == width for _, cells in table) / len(table) if width > 1 else 0


def _has_columns(rows: Sequence[Row], dialect: Dialect, reading: Reading) -> bool:
    """Otherwise the delimiter is a part of the text in a single column."""
    if not any(cells[1:] for _, cells in rows):
        return False
    first = rows[0][1]
    if reading.header and not first[1:] and headers.rank_as_header(first, reading):
        return _rank(rows[1:3], reading) > 0
    if reading.header and _rank(rows, reading) and (first[1:] or _regularity(rows) >= _REGULAR):
        return True
    if reading.header and not first[1:] and rows[1][0] == rows[0][0] + 1 and _is_name(first[0]):
        return False
    header = headers.find_header(rows, reading)
    if not header.names[1:]:
        return False
    if reading.header and not header.is_doubtful and not header.skipped:
        return True
    # In prose a space follows the comma, and what stands before it is no number.
    firsts = [cells[0] for number, cells in rows if number > header.end]
    is_prose = "skipinitialspace" in dialect and not any(map(headers.is_number_or_date, firsts))
    is_named = reading.header and not header.is_doubtful
    return _regularity(rows) >= _REGULAR and not is_prose and (is_named or header.skipped < 3)


def _is_name(cell: str) -> bool:
    """A title may have a column's name too, but then has more words."""
    return len(cell.split()) == 1 and headers.is_column_name(cell)


def read_table(stream: TextIO, faults: Faults, dialect: Dialect, header: Header) -> Records:
    return headers.named_cells(_rows(stream, dialect, len(header.names)), header, faults)


def _rows(
    stream: TextIO, dialect: Dialect, width: int = 0
) -> Iterator[tuple[int, list[str] | str]]:
    """The first line of each row that is not empty, with its cells or what is wrong with it."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    is_quoted_tsv = dialect == {"delimiter": "\t"}
    lines = _Lines(stream, tabs=width - 1 if is_quoted_tsv else 0)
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
    """Counts lines, and bounds the rows that they make.

    Many TSV files are written without quoting. So where a line with a whole row's `tabs` has a
    quote that is wrong, or that would join it to another such line, that quote is text.
    """

    def __init__(self, stream: TextIO, tabs: int) -> None:
        self.count = self.row_length = 0
        self._lines = itertools.pairwise(itertools.chain(bounded_lines(stream), [""]))
        self._tabs = tabs

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line, following = next(self._lines)
        begins_row = not self.row_length
        self.count += 1
        self.row_length += len(line or "")
        if line is None or self.row_length > LARGEST_RECORD:
            raise OverflowError
        if self.count == 1 and _EXCEL_HINT.fullmatch(line):
            return "\n"
        if self._tabs and begins_row and '"' in line and self._has_stray_quote(line, following):
            cells = line.removesuffix("\n").replace('"', '""').split("\t")
            return "\t".join(f'"{cell}"' for cell in cells) + "\n"
        return line

    def _has_stray_quote(self, line: str, following: str | None) -> bool:
        if line.count("\t") != self._tabs:
            return False
        try:
            next(csv.reader([line], delimiter="\t", strict=True))
        except csv.Error as error:
            if not following or "end of data" not in str(error):
                return True
            return following.count("\t") == self._tabs and not following.startswith("\t")
        return False
