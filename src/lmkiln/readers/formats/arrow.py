"""Parquet and Arrow files, a few rows at a time, and only the columns that are wanted."""

from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import ipc, parquet, types

from lmkiln.readers.records import LARGEST_RECORD, TOO_LARGE, Faults, Records

_BATCH_BYTES, _BATCH_ROWS = 2**22, 1024


def read_parquet(stream: BinaryIO, faults: Faults, fields: Collection[str] | None) -> Records:
    return _records(_parquet_batches(stream, fields), faults, "Parquet")


def read_arrow(stream: BinaryIO, faults: Faults, fields: Collection[str] | None) -> Records:
    """Arrow's stream format, which `datasets` writes, or its file format, which is Feather."""
    return _records(_arrow_batches(stream, fields), faults, "Arrow")


def _parquet_batches(stream: BinaryIO, fields: Collection[str] | None) -> Iterator[Any]:
    file = parquet.ParquetFile(
        stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    columns = _wanted(file.schema_arrow.names, fields)
    for group in range(file.num_row_groups):
        sizes = file.metadata.row_group(group)
        rows = _batch_rows(sizes.num_rows, sizes.total_byte_size)
        yield from file.iter_batches(rows, [group], columns, False)


def _arrow_batches(stream: BinaryIO, fields: Collection[str] | None) -> Iterator[Any]:
    if stream.peek(6).startswith(b"ARROW1"):  # type: ignore[attr-defined]
        file = ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = ipc.open_stream(stream)
    for whole in batches:
        batch = whole.select(_wanted(whole.schema.names, fields))
        batch.validate(full=True)  # Unlike Parquet's, these buffers are used as they are found.
        rows = _batch_rows(len(batch), batch.nbytes)
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _wanted(names: list[str], fields: Collection[str] | None) -> list[str]:
    return [name for name in names if fields is None or name in fields] or names


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * rows // max(1, size)))


def _records(batches: Iterator[Any], faults: Faults, kind: str) -> Records:
    number = 0
    try:
        for batch in batches:
            names = batch.schema.names
            for values in zip(*map(_values, batch.columns), strict=True):
                number += 1
                if any(value is _OVERSIZED for value in values):
                    faults.bad_record(number, TOO_LARGE)
                else:
                    yield number, dict(zip(names, values, strict=True))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        faults.damage(number + 1, f"the {kind} file is cut short or damaged ({cause}).")


_OVERSIZED = object()


def _values(column: Any) -> list[Any]:
    if types.is_timestamp(column.type):  # As UTC. Nanoseconds have no Python type.
        column = column.cast(pa.timestamp("us"), safe=False)
    if column.nbytes <= LARGEST_RECORD:
        try:
            return list(column.to_pylist())
        except (ValueError, OverflowError):
            pass
    return [_value(column.slice(row, 1)) for row in range(len(column))]


def _value(row: Any) -> Any:
    if types.is_dictionary(row.type):
        row = row.dictionary_decode()
    if row.nbytes > LARGEST_RECORD:
        return _OVERSIZED
    try:
        return row[0].as_py()
    except (ValueError, OverflowError):  # As bytes, text that is not UTF-8 is reported later.
        is_text = types.is_string(row.type) or types.is_large_string(row.type)
        return row[0].as_buffer().to_pybytes() if is_text else None
