"""The files of `--out`: a table with its predictions added, and an array of vectors."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.access import as_private_as
from lmkiln.errors import UserError
from lmkiln.files import atomic, check_creatable, explaining_writes
from lmkiln.readers import fields
from lmkiln.readers.detection import DataFile
from lmkiln.readers.rows import json_key
from lmkiln.readers.sources.source import Source, origins
from lmkiln.readers.text_rows import TextRows
from lmkiln.reports.escaping import for_csv
from lmkiln.terminal import say

Record = Mapping[str, Any]

_SHEET_ROWS = 2**20
_CELL_CHARACTERS = 2**15 - 1


def checked_out(out: str | os.PathLike[str], suffixes: Sequence[str]) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UserError(f"--out {path}: expected a name that ends in {' or '.join(suffixes)}.")
    if os.path.lexists(path):
        raise UserError(f"{path}: already exists. Choose another --out.")
    check_creatable(path)
    return path


@contextmanager
def _writing(path: Path, sources: Iterable[Source]) -> Iterator[Path]:
    with explaining_writes(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with as_private_as(origins(sources), path), atomic(path) as draft:
            yield draft


def write_vectors(
    path: Path, results: Iterable[Record], sources: Iterable[Source]
) -> Iterator[dict[str, Any]]:
    """As [N, W] fp32. Returns the rows, which are then read from the file."""
    rows = width = 0
    with _writing(path, sources) as draft, draft.open("wb") as stream:

        def write_header() -> None:  # NumPy leaves room in it for any number of rows.
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(stream, header)

        write_header()
        for result in results:
            rows, width = rows + 1, len(result["embedding"])
            stream.write(np.array(result["embedding"], "<f4").tobytes())
        stream.seek(0)
        write_header()
    say(f"{rows:,} vectors of {width:,} values are in {path}.")
    return ({"embedding": vector.tolist()} for vector in np.load(path, "r"))


def write_table(path: Path, rows: TextRows, results: Iterable[Record]) -> Iterator[dict[str, Any]]:
    """The records of `rows`, each with its label and its score. Returns the `results`."""
    whole = replace(rows, keeps_records=True, faults=[])
    own = list(dict.fromkeys(name for row in whole for name in row.key.record))
    added = ["label", "score"]
    while set(added) & set(map(fields.plain, own)):
        added = [f"predicted_{name}" for name in added]
    kept: list[dict[str, Any]] = []

    def records() -> Iterator[Record]:
        for row, result in zip(whole, results, strict=True):
            kept.append({**result})
            yield {**row.key.record, added[0]: result["label"], added[1]: result["score"]}

    first = rows.file_of(rows.corpus.examine(rows.corpus.files[0]))
    with _writing(path, rows.corpus.files) as draft:
        TABLE_WRITERS[path.suffix.lower()](draft, [*own, *added], records(), first)
    say(f'{len(kept):,} rows are in {path}, with "{added[0]}" and "{added[1]}" added.')
    return iter(kept)


def _plain(value: Any) -> Any:
    return json_key(value, "utf-8")


def _cell(value: Any) -> Any:
    """A list of labels or scores is joined, as `finetune` reads it."""
    value = _plain(value)
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return "|".join(map(str, value))
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, list | dict)
        else value
    )


def _delimited(
    path: Path, names: list[str], records: Iterable[Record], source: DataFile, delimiter: str
) -> None:
    """Excel reads UTF-8 only after a byte order mark. It has probably saved any other encoding."""
    encoding = "utf-8" if source.encoding in (None, "utf-8", "ascii") else "utf-8-sig"
    with path.open("w", encoding=encoding, newline="") as stream:
        writer = csv.writer(stream, delimiter=delimiter)
        if not source.header or source.header.end > source.header.skipped:
            writer.writerow(map(for_csv, names))
        for record in records:
            cells = (_cell(record.get(name)) for name in names)
            writer.writerow(for_csv(cell) if isinstance(cell, str) else cell for cell in cells)


def _csv(path: Path, names: list[str], records: Iterable[Record], source: DataFile) -> None:
    has_semicolons = source.dialect and source.dialect["delimiter"] == ";"
    _delimited(path, names, records, source, ";" if has_semicolons else ",")


def _tsv(path: Path, names: list[str], records: Iterable[Record], source: DataFile) -> None:
    _delimited(path, names, records, source, "\t")


def _jsonl(path: Path, names: list[str], records: Iterable[Record], source: DataFile) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for record in records:
            print(json.dumps(record, ensure_ascii=False, default=_plain), file=stream)


def _parquet(path: Path, names: list[str], records: Iterable[Record], source: DataFile) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    held = list(records)
    try:
        table = pa.table({name: [record.get(name) for record in held] for name in names})
    except (pa.ArrowException, OverflowError) as error:
        raise UserError(f"A field has values of several types ({error}). Write .jsonl.") from error
    pyarrow.parquet.write_table(table, path)


def _typed(cell: str) -> str | float | datetime:
    """A table is read as text. A number or a date becomes one again, if it is spelt as one."""
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d)?", cell):
            return datetime.fromisoformat(cell)
        if re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?", cell):
            return float(cell)
    return cell


def _xlsx(path: Path, names: list[str], records: Iterable[Record], source: DataFile) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def typed(value: Any) -> Any:
        if isinstance(value, str) and source.header:
            value = _typed(value)
        if not isinstance(value, str):
            return value
        if len(value) > _CELL_CHARACTERS:
            raise UserError(f"{value[:40]!r}... is too long for a sheet's cell. Write .csv.")
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"  # And not a formula.
        return cell

    sheet.append(list(map(typed, names)))
    for number, record in enumerate(records, start=2):
        if number > _SHEET_ROWS:
            raise UserError(f"A sheet has room for {_SHEET_ROWS:,} rows. Write .csv or .parquet.")
        sheet.append([typed(_cell(record.get(name))) for name in names])
    book.save(path)


TABLE_WRITERS = {".csv": _csv, ".tsv": _tsv, ".jsonl": _jsonl, ".parquet": _parquet, ".xlsx": _xlsx}
