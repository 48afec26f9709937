"""Parquet, a few rows at a time, and only the columns that are wanted."""

from collections.abc import Collection
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet, types

from lmkiln.readers.records import LARGEST_RECORD, TOO_LARGE, Faults, Records

_BATCH_BYTES = 2**22


def read_parquet(stream: BinaryIO, faults: Faults, fields: Collection[str] | None) -> Records:
    number = 0
    try:
        file = parquet.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        names = file.schema_arrow.names
        columns = [name for name in names if fields is None or name in fields] or names
        for group in range(file.num_row_groups):
            sizes = file.metadata.row_group(group)
            rows = _BATCH_BYTES * sizes.num_rows // max(1, sizes.total_byte_size)
            for batch in file.iter_batches(max(1, min(rows, 1024)), [group], columns, False):
                for values in zip(*map(_values, batch.columns), strict=True):
                    number += 1
                    if any(value is _OVERSIZED for value in values):
                        faults.bad_record(number, TOO_LARGE)
                    else:
                        yield number, dict(zip(batch.schema.names, values, strict=True))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        faults.damage(number + 1, f"the Parquet file is cut short or damaged ({cause}).")


_OVERSIZED = object()


def _values(column: Any) -> list[Any]:
    if types.is_temporal(column.type):  # Not text, and nanoseconds have no Python type.
        return [None] * len(column)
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
