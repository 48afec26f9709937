"""Excel workbooks. Each visible sheet is a member, in the form that `formats.sheets` reads."""

import datetime
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec

from lmkiln.errors import UserError
from lmkiln.readers.compression import open_bytes, peek
from lmkiln.readers.sources.source import Source
from lmkiln.readers.sources.unpacking import Allowance, DamageError, Members, check_office_file

_MOST_ROWS = 2**20  # Excel's own limit.
_ERRORS = {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}


def xlsx_sheets(source: Source, allowance: Allowance) -> Members:
    import openpyxl

    with _damage(), open_bytes(source, peek(source)[0]) as stream:
        check_office_file(source, stream)
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some programs record them wrongly.
                    yield sheet.title, _lines(sheet.iter_rows(values_only=True), allowance)


def xls_sheets(source: Source, allowance: Allowance) -> Members:
    import xlrd

    with _damage(), open_bytes(source, peek(source)[0]) as stream:
        options = {"on_demand": True, "ragged_rows": True, "logfile": io.StringIO()}
        book = xlrd.open_workbook(file_contents=stream.read(), **options)
        for sheet in book:
            rows = (
                [None if cell.ctype == xlrd.XL_CELL_ERROR else cell.value for cell in row]
                for row in sheet.get_rows()
            )
            if not sheet.visibility:
                yield sheet.name, _lines(rows, allowance)
            book.unload_sheet(sheet.name)


def _lines(rows: Iterable[Iterable[Any]], allowance: Allowance) -> Iterator[bytes]:
    """One string can fill any number of cells, so their size counts too."""
    empty = 0
    with _damage():
        for row in itertools.islice(rows, _MOST_ROWS):
            cells = [_text(value) for value in row]
            while cells and not cells[-1].strip():
                cells.pop()
            if not cells:
                empty += 1
                continue
            allowance.spend(sum(map(len, cells)) + len(cells), members=0)
            yield b"[]\n" * empty + msgspec.json.encode(cells) + b"\n"
            empty = 0


def _text(value: Any) -> str:
    """As it would be in a CSV file."""
    if isinstance(value, str):
        value = value.replace("_x000D_", "\r").replace("\r\n", "\n")
        return "" if value in _ERRORS else str(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)


@contextmanager
def _damage() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like that it drops.
            yield
    except (UserError, DamageError, MemoryError):
        raise
    except Exception as error:  # The libraries' errors have no common base.
        cause = str(error).partition("\n")[0].removesuffix(".")[:200]
        raise DamageError(f"the workbook is damaged, or has a password ({cause}).") from error
