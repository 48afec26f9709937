"""Finds the code of each function in an x86-64 ELF file, by its symbols and its unwind table."""

import bisect
import io
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lmkiln.asm.function import ANONYMOUS
from lmkiln.errors import UserError, import_extra

MAGIC = b"\x7fELF"

_X86_64 = 62
_EXECUTABLE_SECTION, _EXECUTABLE_SEGMENT = 4, 1
_FUNCTION_TYPES, _FILE_TYPE = (2, 10), 4  # The second is a GNU indirect function.
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")

# An object's code is read as if it had been linked: at some address, with all else far from it.
_BASE, _FAR = 2**20, 2**30
_FIELD_BYTES = dict.fromkeys([2, 3, 4, 9, 10, 11, 19, 20, 21, 22, 23, 26, 34, 41, 42], 4)
_FIELD_BYTES |= dict.fromkeys([1, 24, 25, 27, 28, 29, 30, 31], 8)
_PC_RELATIVE = 2, 4


class Code(NamedTuple):
    name: str
    unit: str
    address: int
    loaded_at: int
    content: memoryview


class _Symbol(NamedTuple):
    name: str
    unit: str
    is_local: bool
    is_function: bool
    section: int
    address: int
    size: int


class _Region(NamedTuple):
    """A section or a segment of code."""

    address: int
    content: bytearray


def function_code(content: bytes, where: str) -> tuple[list[Code], str | None]:
    """The functions in the order of their addresses, and a remark if some code was not read."""
    module = import_extra("elftools.elf.elffile", "Reading binaries", '"capstone<6" pyelftools')
    try:
        file = module.ELFFile(io.BytesIO(content))
        if content[18:20] != _X86_64.to_bytes(2, "little") or file.elfclass != 64:
            kind = f"{file.elfclass}-bit {file.get_machine_arch().replace('<unknown>', 'code')}"
            raise UserError(f"{where}: its architecture is {kind}. lmkiln reads only x86-64.")
        elf = _Elf(file, content)
        found = list(elf.functions())
        return found, elf.remark(found)
    except UserError:
        raise
    except Exception as error:  # A damaged table can make the parser raise anything.
        cause = str(error).partition("\n")[0][:80] or type(error).__name__
        raise UserError(f"{where}: a damaged or cut-off ELF file ({cause}).") from error


@dataclass
class _Elf:
    file: Any
    content: bytes

    def functions(self) -> Iterator[Code]:
        regions = self._regions
        starts: dict[int, dict[int, _Symbol]] = defaultdict(dict)  # By region, then by address.
        named = [symbol for symbol in self._symbols if symbol.is_function and symbol.name]
        # Of several names for one address, the last in this order stays.
        named.sort(key=lambda x: (x.size > 0, not x.is_local, -len(x.name), x.name))
        is_stripped = not any(symbol.is_local for symbol in named)
        for symbol in [*(self._unwound() if is_stripped else ()), *named]:
            if (number := self._region_of(symbol, regions)) is not None:
                unwound = starts[number].get(symbol.address, symbol)
                starts[number][symbol.address] = symbol._replace(size=symbol.size or unwound.size)
        for number, symbols in sorted(starts.items()):
            first, content = regions[number]
            bounds = [*sorted(symbols), first + len(content)]
            for address, symbol in sorted(symbols.items()):
                after = bounds[bisect.bisect(bounds, address)]
                end = address + symbol.size if symbol.size else after
                code = memoryview(content)[address - first : end - first]
                name = symbol.name or f"{ANONYMOUS}{address:08x}"
                loaded_at = address + _BASE if self._is_object else address
                yield Code(name, symbol.unit, address, loaded_at, code)

    def remark(self, found: list[Code]) -> str | None:
        kinds = {part.name.partition("_")[0]: part["sh_type"] for part in self._sections}
        if not found and ".gnu.lto" in kinds:
            return "compiled with -flto, so it has no machine code until it is linked"
        if kinds.get(".text") == "SHT_NOBITS":
            return "holds debugging information, and not the code itself"
        whole = sum(len(region.content) for region in self._regions.values())
        unread = whole - sum(len(x.content) for x in found)
        if self._sections and unread > max(512, whole / 2):
            return f"{unread / whole:.0%} of its code has neither a symbol nor an unwind entry"
        return None

    @cached_property
    def _is_object(self) -> bool:
        return bool(self.file["e_type"] == "ET_REL")

    @cached_property
    def _sections(self) -> list[Any]:
        return list(self.file.iter_sections())

    def _bytes(self, offset: int, size: int) -> bytes:
        if offset + size > len(self.content):
            raise ValueError("a part of it lies past its end")
        return self.content[offset : offset + size]

    def _section_bytes(self, section: Any) -> bytes:
        """A file of debugging information lists sections that it does not hold."""
        size = 0 if section["sh_type"] == "SHT_NOBITS" else section["sh_size"]
        return self._bytes(section["sh_offset"], size) if size else b""

    def _segments(self, kind: str) -> Iterator[tuple[Any, bytes]]:
        for part in self.file.iter_segments(kind):
            yield part, self._bytes(part["p_offset"], part["p_filesz"])

    @cached_property
    def _regions(self) -> dict[int, _Region]:
        """By the number of their section. The linker's stubs are not functions."""
        if not self._sections:
            return {
                number: _Region(part["p_vaddr"], bytearray(content))
                for number, (part, content) in enumerate(self._segments("PT_LOAD"))
                if part["p_flags"] & _EXECUTABLE_SEGMENT
            }
        regions = {
            number: _Region(part["sh_addr"], bytearray(self._section_bytes(part)))
            for number, part in enumerate(self._sections)
            if part["sh_flags"] & _EXECUTABLE_SECTION and not part.name.startswith(".plt")
        }
        for number, (_, content) in regions.items():
            for offset, kind, symbol, addend in self._relocations[number]:
                is_near = kind in _PC_RELATIVE and symbol.section == number
                value = symbol.address + addend - offset if is_near else _FAR
                size = _FIELD_BYTES.get(kind, 0)
                content[offset : offset + size] = (value % 2**64).to_bytes(8, "little")[:size]
        return regions

    def _region_of(self, symbol: _Symbol, regions: dict[int, _Region]) -> int | None:
        for number in {symbol.section} & regions.keys() if self._is_object else regions:
            if 0 <= symbol.address - regions[number].address < len(regions[number].content):
                return number
        return None

    @cached_property
    def _symbols(self) -> list[_Symbol]:
        """A large program has 100,000, and unpacking them here is 30 times as quick."""
        tables = {part["sh_type"]: part for part in self._sections}
        if (table := tables.get("SHT_SYMTAB", tables.get("SHT_DYNSYM"))) is None:
            return []
        names = self._section_bytes(self._sections[table["sh_link"]])
        unit = ""
        symbols = []
        for start, info, _, section, *extent in _SYMBOL.iter_unpack(self._section_bytes(table)):
            name = names[start : names.index(0, start)].decode(errors="backslashreplace")
            is_local = info >> 4 == 0
            kind = info & 15
            unit = name.rpartition("/")[2] if kind == _FILE_TYPE else unit
            is_function = kind in _FUNCTION_TYPES and section > 0
            own_unit = unit if is_local else ""
            symbols.append(_Symbol(name, own_unit, is_local, is_function, section, *extent))
        return symbols

    @cached_property
    def _relocations(self) -> dict[int, list[tuple[int, int, _Symbol, int]]]:
        """For each section of an object: the offset, type, symbol and addend of each."""
        found = defaultdict(list)
        for part in self._sections if self._is_object else ():
            if part["sh_type"] == "SHT_RELA" and not part.name.startswith(".rela.debug"):
                entries = _RELOCATION.iter_unpack(self._section_bytes(part))
                found[part["sh_info"]] = [(a, b, self._symbols[n], c) for a, b, n, c in entries]
        return found

    def _unwound(self) -> Iterator[_Symbol]:
        """The functions that .eh_frame has an entry for."""
        from elftools.dwarf.callframe import FDE, CallFrameInfo
        from elftools.dwarf.structs import DWARFStructs

        number, address, table = self._unwind_table()
        targets = {offset: (x, addend) for offset, _, x, addend in self._relocations[number]}
        structs = DWARFStructs(little_endian=True, dwarf_format=32, address_size=8)
        frames = CallFrameInfo(io.BytesIO(table), len(table), address, structs, for_eh_frame=True)
        for entry in frames.get_entries():
            if not isinstance(entry, FDE):
                continue
            section, start = 0, entry["initial_location"]
            if target := targets.get(entry.offset + 8):
                section, start = target[0].section, target[0].address + target[1]
            yield _Symbol("", "", True, True, section, start, entry["address_range"])

    def _unwind_table(self) -> tuple[int, int, bytes]:
        """The number of its section, its address and its content."""
        for number, part in enumerate(self._sections):
            if part.name == ".eh_frame":
                return number, part["sh_addr"], self._section_bytes(part)
        for header, content in self._segments("PT_GNU_EH_FRAME"):  # Without section headers.
            address = header["p_vaddr"] + 4 + int.from_bytes(content[4:8], "little", signed=True)
            for part, loaded in self._segments("PT_LOAD"):
                if 0 <= (start := address - part["p_vaddr"]) < len(loaded):
                    end = start
                    while length := int.from_bytes(loaded[end : end + 4], "little"):
                        end += 4 + length
                    return 0, address, loaded[start:end]
        return 0, 0, b""
