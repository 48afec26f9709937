"""Mach-O: executables, libraries, bundles and object files, and universal files of several."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from lmkiln.asm.formats.image import (
    FAR,
    Architecture,
    Image,
    Layout,
    Section,
    Symbol,
    part_of,
    patch,
    text_of,
    unsupported,
)
from lmkiln.errors import UserError

_ARCHITECTURES: dict[int, Architecture] = {
    0x1000007: "x86-64",
    7: "x86",
    0x100000C: "aarch64",
    12: "arm",
}
# As Apple's tools name them: by the processor's type, or by its type and subtype.
_SLICE_NAMES = {0x1000007: "x86_64", 7: "i386", 0x100000C: "arm64", 12: "arm", 18: "ppc"}
_SUBTYPE_NAMES = {(0x1000007, 8): "x86_64h", (0x100000C, 2): "arm64e", (12, 11): "armv7s"}
_OBJECT_FILE, _DEBUGGING_FILE = 1, 10
_INSTRUCTIONS = 0x80000400  # A section's flags.
_DEBUGGING, _KIND, _IN_SECTION, _EXTERNAL, _PRIVATE = 0xE0, 0x0E, 0x0E, 0x01, 0x10  # Of a symbol.
_THUMB = 8
_ARM64_ADDEND = 10
_THROUGH_GOT = {"x86-64": (3, 4), "aarch64": (5, 6)}  # Types of relocations.


def is_universal(head: bytes) -> bool:
    """A Java class has the same magic, and then a version of 45 or more."""
    return bool(re.match(rb"\xca\xfe\xba[\xbe\xbf]\0\0\0[\x01-\x20]", head))


def slices(content: bytes, where: str) -> list[tuple[str, bytes]]:
    """Those of a universal file, by architecture. LIEF takes none that is an archive."""
    entry = struct.Struct(">IIQQII" if content[3] == 0xBF else ">IIIII")
    found = []
    try:
        table = part_of(content, 8, entry.size * content[7])
        for kind, subtype, offset, size, *_ in entry.iter_unpack(table):
            name = _SUBTYPE_NAMES.get((kind, subtype & 0xFF), _SLICE_NAMES.get(kind, hex(kind)))
            found.append((name, part_of(content, offset, size)))
    except ValueError as error:
        raise UserError(f"{where}: a damaged or cut-off universal file ({error}).") from error
    return found


def read(lief: Any, content: bytes) -> Image:
    config = lief.MachO.ParserConfig()
    config.parse_dyld_rebases = False
    files = lief.MachO.parse(content, config)
    if files is None or (file := files.at(0)) is None:
        raise ValueError("its header cannot be read")
    kind, _, file_type = struct.unpack_from("<III", content, 4)
    if kind not in _ARCHITECTURES:
        raise unsupported(getattr(file.header.cpu_type, "name", "unknown"))
    image = Image("Mach-O", _ARCHITECTURES[kind], is_object=file_type == _OBJECT_FILE)
    if file_type == _DEBUGGING_FILE:
        image.remark = "holds debugging information, and not the code itself"
        return image
    if file.has_encryption_info and file.encryption_info.crypt_id:
        image.remark = "is encrypted, so its code cannot be read"
        return image
    for segment in file.segments:
        part_of(content, segment.file_offset, segment.file_size)
    layout = Layout(image)
    shift = layout.place(len(content)) if image.is_object else 0
    for section in file.sections:
        if section.offset and section.size:  # The others are filled with zeros.
            image.sections.append(_section(section, content, shift, layout))
    image.sections.sort()
    image.symbols = list(_symbols(file, shift))
    for entry in file.data_in_code.entries if file.has_data_in_code else ():
        start = (shift or file.imagebase) + entry.offset
        image.mappings.setdefault(start + entry.length, "code")
        image.mappings[start] = "data"
    if image.is_object:
        return image
    if file.has_entrypoint:
        image.starts[file.entrypoint] = 0
    if file.has_function_starts and (starts := file.function_starts.functions):
        image.starts = {file.imagebase + start: 0 for start in starts}
        image.lists_every_start = True
    defined = {symbol.name for symbol in image.symbols}
    for binding in file.bindings:
        if binding.has_symbol and (name := _c_name(binding.symbol)) not in defined:
            image.imports[binding.address] = name
    return image


def _c_name(symbol: Any) -> str:
    return text_of(symbol.name).removeprefix("_")


def _section(section: Any, file: bytes, shift: int, layout: Layout) -> Section:
    image, name = layout.image, text_of(section.name)
    address = shift + section.virtual_address
    content = bytearray(part_of(file, section.offset, section.size))
    origin = address * image.is_object
    if name == "__got":
        image.got = address, address + len(content)
    if not section.flags.value & _INSTRUCTIONS:
        is_constant = section.segment_name == "__TEXT"
        return Section(address, bytes(content), "constants" if is_constant else "variables")
    for relocation in section.relocations if image.is_object else ():
        if image.architecture == "aarch64" and relocation.type == _ARM64_ADDEND:
            continue
        offset = relocation.address - section.offset
        stored = int.from_bytes(content[offset : offset + 4], "little", signed=True)
        is_x86 = image.architecture.startswith("x86")
        if not relocation.has_symbol:  # The field holds the target's address in this file.
            continue
        symbol = relocation.symbol
        is_defined = symbol.raw_type & _KIND == _IN_SECTION
        target = shift + symbol.value if is_defined else layout.imported(_c_name(symbol))
        if relocation.type in _THROUGH_GOT.get(image.architecture, ()):
            target = layout.got_entry(target)
        elif image.architecture == "x86-64":
            target += stored
        image.relocations[address + offset] = target
        if is_x86:
            patch(content, offset, 4, FAR)
    return Section(address, bytes(content), "stubs" if "stub" in name else "code", origin)


def _symbols(file: Any, shift: int) -> Iterator[Symbol]:
    """A symbol does not say whether it is a function, so these are all that lie in code."""
    code = {n for n, x in enumerate(file.sections, start=1) if x.flags.value & _INSTRUCTIONS}
    for symbol in file.symbols:
        kind, name = symbol.raw_type, text_of(symbol.name)
        is_label = name.startswith(("l", "L")) or name.endswith("_mh_execute_header")
        is_defined = kind & (_DEBUGGING | _KIND) == _IN_SECTION
        if is_defined and symbol.numberof_sections in code and not is_label:
            address = shift + symbol.value | bool(symbol.description & _THUMB)
            yield Symbol(_c_name(symbol), address, 0, not kind & (_EXTERNAL | _PRIVATE))
