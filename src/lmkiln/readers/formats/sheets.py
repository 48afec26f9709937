"""A sheet of a workbook, as it is unpacked: a JSON array of cells on each line."""

import itertools
from collections.abc import Iterator
from typing import TextIO

import msgspec

from lmkiln.config.reading import Reading
from lmkiln.readers.formats import headers
from lmkiln.readers.formats.headers import Header, Row
from lmkiln.readers.records import Faults, Records

FORMAT = "excel"

_SAMPLE_ROWS = 200


def find_header(stream: TextIO, reading: Reading) -> Header:
    rows = list(itertools.islice(_rows(stream), _SAMPLE_ROWS))
    width = max((len(cells) for _, cells in rows), default=0)
    return headers.find_header([(n, _fitted(cells, width)) for n, cells in rows], reading)


def read_sheet(stream: TextIO, faults: Faults, header: Header) -> Records:
    """A cell under no name is a note in the margin."""
    rows = ((number, _fitted(cells, len(header.names))) for number, cells in _rows(stream))
    return headers.named_cells(rows, header, faults)


def _rows(stream: TextIO) -> Iterator[Row]:
    for number, line in enumerate(stream, start=1):
        if cells := msgspec.json.decode(line):
            yield number, cells


def _fitted(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))
