"""TFRecord files without TensorFlow. A record is a length, its checksum, a payload and its own."""

import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import BinaryIO

from google_crc32c import value as crc32c
from numpy.typing import ArrayLike

from lmkiln.readers.compression import READ_ERRORS
from lmkiln.readers.formats.tf_example import ExampleDecoder, encode_example
from lmkiln.readers.records import LARGEST_RECORD, Faults, Records

_BLOCK = 2**15  # With more, malloc maps fresh pages for the arrays of each block of ids.
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


def is_tfrecord(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _length(head[: _HEADER.size]) is not None


def read_tfrecord(
    stream: BinaryIO, faults: Faults, fields: Collection[str] | None = None
) -> Records:
    """Each Example or SequenceExample as a dict of its features, or of those among `fields`."""
    decoder, blocks = ExampleDecoder(fields), _blocks(stream)
    block, size, number = b"", _HEADER.size, 1
    while len(block := _extend(block, size, blocks)) >= size:
        payloads, damaged, block = _split(block)
        rows = decoder.decode(payloads)
        for index in damaged:
            rows[index] = "its checksum does not match, so it is damaged."
        for row in rows:
            if isinstance(row, str):
                faults.bad_record(number, row)
            else:
                yield number, row
            number += 1
        if len(block) < _HEADER.size:
            size = _HEADER.size
        elif (length := _length(block[: _HEADER.size])) is None:
            faults.damage(number, "the checksum of its length does not match, so it is damaged.")
            return
        elif length > LARGEST_RECORD:
            faults.damage(number, f"it claims {length:,} bytes; the limit is {LARGEST_RECORD:,}.")
            return
        else:
            size = _HEADER.size + length + _FOOTER.size
    if block:
        faults.damage(number, "the file ends inside it, so it was cut short.")


def write_tfrecord(stream: BinaryIO, rows: Iterable[Mapping[str, ArrayLike]]) -> int:
    """Writes each row as an Example of int64 features, and returns how many there were."""
    count = 0
    for row in rows:
        payload = encode_example(row)
        header = _HEADER.pack(len(payload), _checksum(len(payload).to_bytes(8, "little")))
        stream.write(header + payload + _FOOTER.pack(_checksum(payload)))
        count += 1
    return count


def _split(block: bytes) -> tuple[list[bytes], list[int], bytes]:
    """The whole payloads that begin `block`, the indices of the damaged ones, and what is left."""
    payloads: list[bytes] = []
    damaged = []
    header, footer = _HEADER.size, _FOOTER.size
    start, last = 0, len(block) - footer
    while start + header <= last:
        length = _length(block[start : start + header])
        if length is None or (end := start + header + length) > last:
            break
        payload = block[start + header : end]
        if _checksum(payload) != _FOOTER.unpack_from(block, end)[0]:
            damaged.append(len(payloads))
        payloads.append(payload)
        start = end + footer
    return payloads, damaged, block[start:]


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    """Where a compressed stream fails, `read` would drop the good bytes that it had gathered."""
    read = getattr(stream, "read1", stream.read)
    block = b""
    try:
        while part := read(_BLOCK):
            block += part
            if len(block) >= _BLOCK // 2:
                yield block
                block = b""
    except READ_ERRORS:
        yield block
        raise
    yield block


def _extend(rest: bytes, size: int, blocks: Iterator[bytes]) -> bytes:
    """At least `size` bytes, if there are as many. By blocks, so a false size allocates nothing."""
    parts, held = [rest], len(rest)
    while held < size and (block := next(blocks, None)) is not None:
        parts.append(block)
        held += len(block)
    return b"".join(parts)


@lru_cache(maxsize=2**13)  # Lengths recur, and a look-up is quicker than their checksum.
def _length(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


def _checksum(data: bytes) -> int:
    """CRC32C, masked as TensorFlow does it."""
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
