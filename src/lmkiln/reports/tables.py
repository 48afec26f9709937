"""A ranking's table, for a terminal, a page, a spreadsheet and Markdown."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

from lmkiln.reports.escaping import for_markdown, for_spreadsheet
from lmkiln.reports.ranking import value_text
from lmkiln.terminal import printable

Rows = Sequence[Mapping[str, Any]]  # Those of `Ranking.rows`.

_FIRST_COLUMN, _LAST_COLUMNS = "rank", ["std", "seeds", "status"]


def cells(rows: Rows, digits: int = 4) -> list[list[str]]:
    """With a header. Runs that no setting tells apart are known by their first folder."""
    names = list(rows[0]["settings"])
    is_clear = len({repr(row["settings"]) for row in rows}) == len(rows)
    metric = (rows[0]["metric"] or "score").replace("_", " ")
    table = [[_FIRST_COLUMN, *names, *["run"] * (not is_clear), metric, *_LAST_COLUMNS]]
    for rank, row in enumerate(rows, start=1):
        own = [value_text(row["settings"].get(name)) for name in names]
        own += row["runs"][: int(not is_clear)]
        numbers = ("" if x is None else f"{x:.{digits}f}" for x in (row["mean"], row["std"]))
        is_partial = row["status"] in ("stopped", "running")
        status = f"{row['status']} at {row['done']:.0%}" if is_partial else row["status"]
        table.append([str(rank), *own, *numbers, str(len(row["runs"])), status])
    return table


def is_header(line: str) -> bool:
    """Of `as_csv` or `as_markdown`. A user's own table may begin with the same column."""
    names = line.strip("| ").replace(" | ", ",").split(",")
    return names[0] == _FIRST_COLUMN and names[-len(_LAST_COLUMNS) :] == _LAST_COLUMNS


def as_text(rows: Rows) -> str:
    table = [list(map(printable, row)) for row in cells(rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def as_csv(rows: Rows) -> str:
    stream = io.StringIO()
    table = (map(for_spreadsheet, row) for row in cells(rows, digits=6))
    csv.writer(stream, lineterminator="\n").writerows(table)
    return stream.getvalue()


def as_markdown(rows: Rows, notes: Sequence[str]) -> str:
    header, *body = ([for_markdown(cell) for cell in row] for row in cells(rows))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    return "\n".join([*lines, "", " ".join(map(for_markdown, notes))]).rstrip() + "\n"
