"""The extents of functions in .eh_frame, as the Linux Standard Base lays it out.

LIEF reads that table only through .eh_frame_hdr, which objects, static programs and PE files lack.
"""

import re
from collections.abc import Iterator, Mapping

_SIZES = {2: 2, 3: 4, 4: 8, 10: 2, 11: 4, 12: 8}  # By an encoding's low four bits; else a word.
_SIGNED, _PC_RELATIVE = 0x08, 0x10
_LEB128 = rb"[\x80-\xff]*[\x00-\x7f]"
# The version, the augmentation's letters, four numbers, and the augmentation's data.
_AUGMENTED = re.compile(rb"(?s).z([A-Z]*)\0(?:%b){4}(.*)" % _LEB128)


def extents(
    table: bytes, address: int, word: int, relocations: Mapping[int, int]
) -> Iterator[tuple[int, int]]:
    """The start and size of each frame description entry (FDE)."""
    encodings: dict[int, int] = {}  # By the offset of each common information entry (CIE).
    offset = 0
    while length := _number(table, offset, 4):
        body, end = offset + 8, offset + 4 + length
        if end > len(table):
            return
        distance = _number(table, offset + 4, 4)
        if not distance:
            encodings[offset] = _address_encoding(table[body:end], word)
        elif (encoding := encodings.get(offset + 4 - distance)) is not None:
            size = _SIZES.get(encoding & 15, word)
            start = _number(table, body, size, bool(encoding & _SIGNED))
            if encoding & _PC_RELATIVE:
                start = (start + address + body) % 2 ** (8 * word)
            yield relocations.get(address + body, start), _number(table, body + size, size)
        offset = end


def _address_encoding(entry: bytes, word: int) -> int:
    if not (augmented := _AUGMENTED.match(entry)):
        return 0
    letters, data = augmented.groups()
    for letter in letters.decode():
        if letter == "R":
            return data[0]
        if letter == "P":
            data = data[1 + _SIZES.get(data[0] & 15, word) :]
        elif letter == "L":
            data = data[1:]
    return 0


def _number(table: bytes, offset: int, size: int, signed: bool = False) -> int:
    return int.from_bytes(table[offset : offset + size], "little", signed=signed)
