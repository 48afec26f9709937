"""Pre-tokenized data: NumPy's .npy, and the headerless .bin of nanoGPT."""

import io
import tokenize
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from lmkiln.readers.passages import PASSAGE_LENGTH
from lmkiln.readers.records import LARGEST_RECORD, TOO_LARGE, Faults

# The number of a row, or 0 for a part of the one document that a flat array is; and its ids.
Arrays = Iterator[tuple[int, NDArray[Any]]]

_LLM_C_MAGIC, _LLM_C_HEADER = (20240520, 20240801), 1024
_LONGEST_HEADER = 2**13
_LARGEST_ID = 2**26


def read_npy(stream: BinaryIO, faults: Faults, fields: object = None) -> Arrays:
    """One dimension is one document; of two, each row is one."""
    try:
        shape, by_column, dtype = _header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, RecursionError):
        return faults.damage(0, "not a NumPy array, or its header is damaged.")
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        return faults.damage(
            0,
            f"it holds {dtype.name} of shape {shape}. Token ids are integers in 1 or 2 dimensions.",
        )
    if len(shape) == 1 or shape[1] == 1:
        yield from _flat(stream, faults, dtype, b"", shape[0])
    elif by_column:
        faults.damage(0, "it is in Fortran order. Save numpy.ascontiguousarray of it.")
    elif shape[1] * dtype.itemsize > LARGEST_RECORD:
        faults.damage(1, TOO_LARGE)
    elif size := shape[1] * dtype.itemsize:
        for number in range(1, shape[0] + 1):
            if len(row := stream.read(size)) < size:
                return faults.damage(number, f"the file is cut short of its {shape[0]:,} rows.")
            yield number, np.frombuffer(row, dtype)


def _header(stream: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first = npy.read_magic(stream)[0] == 1
    length = stream.read(2 if first else 4)
    header = io.BytesIO(
        length + stream.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
    )
    return npy.read_array_header_1_0(header) if first else npy.read_array_header_2_0(header)


def read_bin(stream: BinaryIO, faults: Faults, fields: object = None) -> Arrays:
    """Ids of 16, 32 or 64 bits."""
    head = stream.read(2**14)
    if head.startswith(b"PK\x03\x04"):
        faults.damage(0, "a zip archive, such as torch.save writes, not token ids. Leave it out.")
        return iter(())
    if int.from_bytes(head[:4], "little") in _LLM_C_MAGIC:
        head = head[_LLM_C_HEADER:]
    return _flat(stream, faults, _id_type(head), head, None)


def _id_type(head: bytes) -> np.dtype[Any]:
    """The widest in which all are small enough for ids. Read too wide, they would be huge."""
    wide = np.frombuffer(head, "<u8", len(head) // 8)
    if len(wide) > 1 and len(head) % 8 == 0 and 0 < wide.max() < _LARGEST_ID:
        return wide.dtype
    halves = np.frombuffer(head, "<u2", len(head) // 4 * 2)
    low, high = halves[::2], halves[1::2]
    if len(low) < 4 or len(head) % 4 or not low.any():
        return np.dtype("<u2")
    # Among the 16-bit ids of a tiny vocabulary, every second one is as small as a high half.
    most = int(high.max())
    is_wide = not most or (most < 16 and len(high) >= 16 and np.median(low) > 4 * most)
    return np.dtype("<u4" if is_wide else "<u2")


def _flat(
    stream: BinaryIO, faults: Faults, dtype: np.dtype[Any], head: bytes, length: int | None
) -> Arrays:
    found, odd_bytes = 0, 0
    while length is None or found < length:
        wanted = PASSAGE_LENGTH if length is None else min(PASSAGE_LENGTH, length - found)
        data, head = head + stream.read(wanted * dtype.itemsize - len(head)), b""
        count, odd_bytes = divmod(len(data), dtype.itemsize)
        found += count
        if count:
            yield 0, np.frombuffer(data, dtype, count)
        if count < wanted:
            break
    if odd_bytes or (length is not None and found < length):
        faults.damage(0, f"the file is cut short after {found:,} ids of {dtype.itemsize} bytes.")
