"""Finds a table's header among its first rows, below any title, and names the cells under it."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from lmkiln.config.reading import Reading
from lmkiln.readers import fields
from lmkiln.readers.event_fields import item_in, user_in
from lmkiln.readers.records import Faults, Records

Row = tuple[int, list[str]]  # The line that it begins on, and its cells.

DEEPEST_HEADER = 50  # Rows.
_MOST_HEADER_ROWS = 3
_FEWEST_NUMBERS = 3  # That show a column to be one of numbers.

_MONTH = r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_DATE_WORDS = re.compile(
    rf"(?i){_MONTH}|\b([ap]m|utc|gmt|[ecmp][sd]t|ces?t)\b|(?<=\d)(st|nd|rd|th|[tze]|[年月日时分秒])"
)
_NULL = re.compile(r"(?i)-?|n/?a|nan|null|none|nil|unknown|#\w+/?\w*[!?]?|\?")
_UNIT = re.compile(r"\(.*\)|\[.*\]|\{.*\}|[%$€£¥]")
_SENTENCE = re.compile(r".{60}|(\S+\s+){4}|.*[，。！？\n]|.*\S\s.*[.!?]$")
_COLUMN_NAME = re.compile(
    r"(.*_)?(text|sentence|review|comment|tweet|message|line|prompt|input|question|poem|lyric|title|headline"
    r"|description|feedback|summary|name|word|post|note|remark|abstract|story|smiles|sequence)s?"
    r"(_?\d)?|0|文本|内容|正文|句子|评论"
)


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    end: int = 0  # The last line that is not data.
    skipped: int = 0  # Rows of titles, comments and further names.
    is_doubtful: bool = False  # Whether the names may be data.


def is_number_or_date(text: str) -> bool:
    rest = _DATE_WORDS.sub("", text) if len(text) < 64 else text
    return bool(re.fullmatch(r"\W*+\d[\d\W]*+", rest))


def rank_as_header(cells: Sequence[str], reading: Reading) -> int:
    """How well known its names are: 0 not at all, 1 usual, 2 the user's own."""
    names = {fields.plain(cell.lstrip("#")) for cell in cells if len(cell) < 256}
    several = (name.split(",") for name in (reading.text_field, reading.label_field) if name)
    named = (
        reading.text_field,
        *itertools.chain(*several),
        reading.input_field,
        reading.output_field,
    )
    given = filter(None, [*named, reading.user_field, reading.item_field, reading.time_field])
    if any(fields.plain(name) in names and not name.isdigit() for name in given):
        return 2
    is_labelled = names & {*fields.LABEL_NAMES} and any(map(is_column_name, names))
    is_pair = fields.pair_in(names) or fields.pair_in(names, fields.TEXT_PAIR_NAMES)
    is_known = is_pair or is_labelled or (user_in(names) and item_in(names))
    return int(bool(is_known) or any(map(fields.is_usual_name, names)))


def usual_width(rows: Sequence[Row]) -> int:
    """Of two that are as common, that of the later row: titles come first."""
    return Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]


def find_header(rows: Sequence[Row], reading: Reading) -> Header:
    """`rows` are the first ones that are not empty."""
    if not rows:
        return Header(())
    width = usual_width(rows)
    start = _named_row(rows, reading) if reading.header else None
    is_known = start is not None
    if start is None:
        start = next(n for n, (_, cells) in enumerate(rows) if len(cells) == width)
        start = _below_titles(rows, start) if reading.header else start
    line, cells = rows[start]
    if not reading.header or (width == 1 and not is_known and _is_line_of_text(cells[0])):
        return Header(tuple(map(str, range(len(cells)))), line - 1, start)
    labels = _label_rows(rows[start:])
    end = start + max(1, labels)
    if not is_known:  # Of several rows of names, the fullest and last.
        cells = max((row for _, row in reversed(rows[start:end])), key=lambda row: len(set(row)))
    is_doubtful = not (is_known or labels) and _may_be_data(cells, rows[end:])
    names = [re.sub(r"^#\s*(?=\w)", "", cells[0].strip()), *map(str.strip, cells[1:])]
    return Header(distinct(names), rows[end - 1][0], end - 1, is_doubtful)


def _named_row(rows: Sequence[Row], reading: Reading) -> int | None:
    """The row that has the best known names. Only a few rows like data can stand above it."""
    width, ranked, like_data = usual_width(rows), [], 0
    for index, (line, cells) in enumerate(rows[:DEEPEST_HEADER]):
        if index and _follows_a_gap(rows, index):
            like_data = 0
        has_values = any(is_number_or_date(x) or _SENTENCE.match(x) for x in cells)
        rank = rank_as_header(cells, reading)
        repeats = _recurs(cells, rows[1:]) or (width > 1 and len(set(cells)) == 1)
        is_data = rank == 1 and like_data and (has_values or repeats)
        if rank and like_data < _MOST_HEADER_ROWS and not is_data:
            ranked.append((len(cells) == width, rank, not cells[0].startswith("#"), -line, index))
        like_data += len(cells) == width and not _is_title(rows, index)
    return max(ranked)[-1] if ranked else None


def _recurs(cells: Sequence[str], rows: Sequence[Row]) -> bool:
    """Whether a cell comes again in its column, as a class such as "text" does."""
    others = (row for _, row in rows if row != cells)
    return any(x and x == y for row in others for x, y in zip(cells, row, strict=False))


def _below_titles(rows: Sequence[Row], start: int) -> int:
    """Rows as wide as the table are taken for titles only if plain names come after them."""
    width = len(rows[start][1])
    for index in range(start, min(len(rows), DEEPEST_HEADER)):
        cells, below = rows[index][1], rows[index + 1 :]
        if len(cells) != width or _is_title(rows, index):
            continue
        if index > start and _may_be_data(cells, below):
            return start
        start = index
        break
    gap = next((n for n in range(start + 1, len(rows) - 1) if _follows_a_gap(rows, n)), None)
    if gap is None or gap > start + _MOST_HEADER_ROWS or len(rows[gap][1]) != width:
        return start
    above, cells = rows[start][1], rows[gap][1]
    if width == 1:
        return gap if is_column_name(cells[0]) and not is_column_name(above[0]) else start
    are_names = _label_rows(rows[gap:]) or _are_words_over_text(cells, rows[gap + 1 :])
    is_title = are_names and not _label_rows(rows[start:gap])
    return gap if is_title and not _may_be_data(cells, rows[gap + 1 :]) else start


def _follows_a_gap(rows: Sequence[Row], index: int) -> bool:
    line, cells = rows[index - 1]
    return rows[index][0] > line + 1 + sum(cell.count("\n") for cell in cells)


def _is_title(rows: Sequence[Row], index: int) -> bool:
    """Whether it is a comment, or fills few of the columns that the rows below it do."""
    cells, below = rows[index][1], [row for _, row in rows[index + 1 :][: 2 * DEEPEST_HEADER]]
    if re.match(r"#[#\s]", cells[0]):
        rest = next((row for row in below if not row[0].startswith("#")), None)
        # NumPy writes the header itself as a comment, and then data comes next.
        return rest is not None and (rest is not below[0] or not _may_be_data(rest, []))
    filled, usual = _filled(cells), statistics.median_low(map(_filled, below or [[]]))
    has_only_an_index_unnamed = not cells[0].strip() and filled == len(cells) - 1
    return filled <= usual / 2 and not has_only_an_index_unnamed


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _label_rows(rows: Sequence[Row]) -> int:
    """How many rows at the top have words over the columns of numbers or dates.

    "Free" over a column of prices may be data, so a row after the first needs a further sign.
    """
    width = len(rows[0][1])
    table = [row for row in rows[:200] if len(row[1]) == width]
    top = min(_MOST_HEADER_ROWS, len(table) - 1)
    columns = list(zip(*(cells for _, cells in table[max(1, top) :]), strict=True))
    typed = [n for n, column in enumerate(columns) if _holds_numbers(column)]
    count = 0
    for index, (_, cells) in enumerate(table[:top] if typed else ()):
        labels = {n: cells[n].strip() for n in typed if not _NULL.fullmatch(cells[n].strip())}
        if any(map(is_number_or_date, labels.values())):
            break
        if index and not _is_further_header(cells, labels, table[index + 1 :]):
            # Words in a row of data show that those above it may be data too.
            return 1 if labels else count
        count += 1
    return count


def _is_further_header(
    cells: Sequence[str], labels: Mapping[int, str], body: Sequence[Row]
) -> bool:
    """`labels` are its words over numbers, by column."""
    if len(labels) != 1:
        return bool(labels) and not _recurs(cells, body)
    ((column, label),) = labels.items()
    if _UNIT.fullmatch(label):
        return all(_UNIT.fullmatch(x.strip()) or len(x.split()) < 2 for x in cells)
    numbers = [row[column] for _, row in body if is_number_or_date(row[column])]
    if len(numbers) < _FEWEST_NUMBERS or _SENTENCE.match(label):
        return False
    is_index = not _filled(cells[:column]) and _counts_rows(numbers)
    return is_index or _are_words_over_text(cells, body)


def _counts_rows(cells: Sequence[str]) -> bool:
    numbers = [int(cell) for cell in cells if re.fullmatch(r"\d{1,18}", cell)]
    return len(numbers) > 1 and all(y == x + 1 for x, y in itertools.pairwise(numbers))


def _are_words_over_text(cells: Sequence[str], below: Sequence[Row]) -> bool:
    """Whether each is one word, where the rows below have several in a cell."""
    has_words = (any(len(cell.split()) > 2 for cell in row) for _, row in below[:20])
    return (
        all(re.fullmatch(r"\s*[\w.-]*\s*", x) for x in cells)
        and sum(has_words) > len(below[:20]) / 2
    )


def _holds_numbers(cells: Iterable[str]) -> bool:
    values = [cell for cell in cells if not _NULL.fullmatch(cell.strip())]
    return bool(values) and all(map(is_number_or_date, values))


def _may_be_data(cells: Sequence[str], below: Sequence[Row]) -> bool:
    if len(cells) == 1:
        return not _names_one_column(cells[0], [row[0] for _, row in below])
    is_numbered = [cell for cell in cells if cell] == [str(n) for n in range(_filled(cells))]
    return not is_numbered and any(is_number_or_date(x) or _SENTENCE.match(x) for x in cells)


def _names_one_column(name: str, texts: Sequence[str]) -> bool:
    """Nothing but its looks tells a lone name from a first text."""
    if _SENTENCE.match(name) or not name.strip()[-1:].isalnum():
        return False
    is_shorter = bool(texts) and all(
        len(text.split()) > 2 or _SENTENCE.match(text) for text in texts
    )
    return is_column_name(name) or (len(name.split()) == 1 and is_shorter)


def is_column_name(cell: str) -> bool:
    return len(cell.split()) < 3 and bool(_COLUMN_NAME.fullmatch(fields.plain(cell)))


def _is_line_of_text(first: str) -> bool:
    """Whether one column begins with a sentence, as no header does."""
    is_question = first.rstrip().endswith(("?", "？"))  # A survey heads its answers with it.
    return bool(_SENTENCE.match(first)) and not is_question


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """A repeated name would hide a column."""
    found: dict[str, None] = {}
    for n, name in enumerate(names):
        found[f"{name}_{n}" if name in found else name] = None
    return tuple(found)


def named_cells(
    rows: Iterable[tuple[int, list[str] | str]], header: Header, faults: Faults
) -> Records:
    """In place of its cells, a row may have what is wrong with it."""
    names = header.names
    width, repeated = len(names), list(names) if header.end else None
    for number, cells in rows:
        if number <= header.end:
            continue
        if isinstance(cells, str):
            faults.bad_record(number, cells)
        elif len(cells) == width or (len(cells) > width and not _filled(cells[width:])):
            if cells != repeated or width == 1:  # Joined files have a header each.
                yield number, dict(zip(names, cells, strict=False))
        elif cells != [""] and not cells[0].startswith("# "):
            faults.bad_record(
                number,
                f"it has {len(cells)} column(s), and the table has {width}. "
                "Put text that holds the delimiter or a line end in quotes.",
            )
