"""ELF: executables, shared libraries and object files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lmkiln.asm.formats import eh_frame
from lmkiln.asm.formats.image import (
    FAR,
    Architecture,
    Image,
    Layout,
    Mapping,
    Section,
    Symbol,
    part_of,
    patch,
    text_of,
    unsupported,
)

_ARCHITECTURES: dict[tuple[str, int], Architecture] = {
    ("X86_64", 64): "x86-64",
    ("I386", 32): "x86",
    ("AARCH64", 64): "aarch64",
    ("ARM", 32): "arm",
}
_WRITABLE, _LOADED, _EXECUTABLE = 1, 2, 4  # A section's flags.
_EXECUTABLE_SEGMENT, _WRITABLE_SEGMENT = 1, 2
_MAPPING_SYMBOL = re.compile(r"\$([adtx])(\.|$)")
_MAPPINGS: dict[str, Mapping] = {"a": "code", "x": "code", "t": "thumb", "d": "data"}
_CANNOT_UNWIND = 1
_SHORTEST_HEADER = 52

_WIDE_FIELDS = re.compile(r"X86_64_(64|PC64|GOT\w*64|PLTOFF64)")
_FIELDS = re.compile(r"X86_(64_)?(32S?|PC32|PLT32|\w*GOT\w*|TLS\w*|D?TPOFF32)")
_THROUGH_GOT = re.compile(r"GOTPCREL|GOT32|_GOT_|GOTPAGE")


def read(lief: Any, content: bytes) -> Image:
    part_of(content, 0, _SHORTEST_HEADER)
    config = lief.ELF.ParserConfig()
    config.parse_notes = config.parse_overlay = config.parse_symbol_versions = False
    if (file := lief.ELF.parse(content, config)) is None:
        raise ValueError("its header cannot be read")
    header = file.header
    bits = 32 * content[4]
    is_big_endian = content[5] == 2
    machine = _name(header.machine_type)
    if is_big_endian or (machine, bits) not in _ARCHITECTURES:
        raise unsupported(f"{bits}-bit {'big-endian ' * is_big_endian}{machine or 'unknown'}")
    section_headers = header.numberof_sections * header.section_header_size
    part_of(content, header.section_header_offset, section_headers)
    kind = _name(header.file_type)
    image = Image("ELF", _ARCHITECTURES[machine, bits], kind == "REL", kind == "EXEC")
    _Elf(file, content, image, bits // 8, list(file.sections), Layout(image)).fill()
    return image


def _name(member: Any) -> str:
    """Of one of LIEF's enumerations, which give a number for what they do not list."""
    return str(getattr(member, "name", ""))


@dataclass
class _Elf:
    file: Any
    content: bytes
    image: Image
    word: int
    sections: list[Any]
    layout: Layout
    addresses: dict[int, int] = field(default_factory=dict)  # By the number of a loaded section.
    contents: dict[int, bytearray] = field(default_factory=dict)

    def fill(self) -> None:
        image = self.image
        for number, section in enumerate(self.sections):
            if section.flags & _LOADED and _name(section.type) != "NOBITS":
                self.contents[number] = bytearray(
                    part_of(self.content, section.offset, section.size)
                )
            if section.flags & _LOADED:
                placed = self.layout.place(section.size) if image.is_object else None
                self.addresses[number] = placed or section.virtual_address
        self._read_symbols()
        if image.is_object:
            self._relocate()
        found = self._loaded_sections() if self.sections else self._loaded_segments()
        image.sections = sorted(section for section in found if section.content)
        if not image.is_object:
            self._read_dynamic_tables()
        image.starts |= dict(self._unwound())
        image.remark = self._remark()

    def _loaded_sections(self) -> Iterator[Section]:
        for number, content in self.contents.items():
            section, address = self.sections[number], self.addresses[number]
            name = text_of(section.name)
            loaded = Section(address, bytes(content), "constants", address * self.image.is_object)
            if name == ".got":
                self.image.got = address, loaded.end
            if section.flags & _EXECUTABLE:
                is_stubs = name.startswith((".plt", ".iplt"))
                yield loaded._replace(kind="stubs" if is_stubs else "code")
            else:
                yield loaded._replace(kind="variables") if section.flags & _WRITABLE else loaded

    def _loaded_segments(self) -> Iterator[Section]:
        for segment in self._segments("LOAD"):
            content = part_of(self.content, segment.file_offset, segment.physical_size)
            loaded = Section(segment.virtual_address, content, "constants")
            if segment.raw_flags & _EXECUTABLE_SEGMENT:
                loaded = loaded._replace(kind="code")
            elif segment.raw_flags & _WRITABLE_SEGMENT:
                loaded = loaded._replace(kind="variables")
            yield loaded

    def _segments(self, kind: str) -> list[Any]:
        return [segment for segment in self.file.segments if _name(segment.type) == kind]

    def _address(self, symbol: Any) -> int | None:
        """None if the symbol is not defined here."""
        if not self.image.is_object:
            return int(symbol.value) if symbol.shndx else None
        start = self.addresses.get(symbol.shndx)
        return None if start is None else int(start + symbol.value)

    def _read_symbols(self) -> None:
        unit = ""
        for symbol in self.file.symtab_symbols or self.file.dynamic_symbols:
            name, kind = text_of(symbol.name), _name(symbol.type)
            if kind == "FILE":
                unit = name.rpartition("/")[2]
            elif not name or (address := self._address(symbol)) is None:
                continue
            elif kind in ("FUNC", "GNU_IFUNC"):
                is_local = _name(symbol.binding) == "LOCAL"
                own_unit = unit if is_local else ""
                self.image.symbols.append(Symbol(name, address, symbol.size, is_local, own_unit))
            elif mapping := _MAPPING_SYMBOL.match(name):
                self.image.mappings[address] = _MAPPINGS[mapping[1]]

    def _read_dynamic_tables(self) -> None:
        image = self.image
        image.starts[self.file.header.entrypoint] = 0
        image.starts.pop(0, None)
        for entry in self.file.dynamic_entries:
            if (tag := _name(entry.tag)) in ("INIT", "FINI"):
                image.starts[entry.value] = 0
            elif tag == "PLTGOT":
                image.got_base = entry.value
        for relocation in self.file.relocations:
            kind, slot = _name(relocation.type), relocation.address
            if kind.endswith("_RELATIVE"):
                image.pointers[slot] = relocation.addend or image.number(slot, self.word)
            elif kind.endswith(("GLOB_DAT", "JUMP_SLOT")) and relocation.has_symbol:
                if (address := self._address(relocation.symbol)) is None:
                    image.imports[slot] = text_of(relocation.symbol.name)
                else:
                    image.pointers[slot] = address

    def _relocate(self) -> None:
        """Of code and of unwind tables. Nothing else is read through its relocations."""
        numbers = {
            (section.offset, section.size): number
            for number, section in enumerate(self.sections)
            if number in self.contents
            if section.flags & _EXECUTABLE or section.name == ".eh_frame"
        }
        for relocation in self.file.object_relocations:
            if not (relocation.has_section and relocation.has_symbol):
                continue
            section = relocation.section
            if (number := numbers.get((section.offset, section.size))) is not None:
                self._apply(relocation, number)

    def _apply(self, relocation: Any, number: int) -> None:
        kind, symbol, offset = _name(relocation.type), relocation.symbol, relocation.address
        content, place = self.contents[number], self.addresses[number] + offset
        is_x86 = kind.startswith("X86")
        is_arm_word = kind in ("ARM_ABS32", "ARM_REL32")
        addend = relocation.addend
        if not relocation.is_rela and (is_x86 or is_arm_word):
            addend = int.from_bytes(content[offset : offset + 4], "little", signed=True)
        defined = self._address(symbol)
        start = self.layout.imported(text_of(symbol.name)) if defined is None else defined
        target = start + addend
        if not self.sections[number].flags & _EXECUTABLE:
            self.image.relocations[place] = target
        elif kind == "ARM_ABS32":
            self.image.pointers[place] = target
        elif kind == "ARM_REL32":
            patch(content, offset, 4, target - place)
        elif _THROUGH_GOT.search(kind):
            self.image.relocations[place] = self.layout.got_entry(start)
        elif kind != "ARM_V4BX":
            is_relative = is_x86 and kind.endswith(("_PC32", "_PLT32"))
            self.image.relocations[place] = target + 4 * is_relative  # From the field's end.
        if _FIELDS.fullmatch(kind) or _WIDE_FIELDS.fullmatch(kind):
            is_near = kind.endswith(("_PC32", "_PLT32")) and symbol.shndx == number
            size = 8 if _WIDE_FIELDS.fullmatch(kind) else 4
            if not kind.endswith("_CALL"):  # That one only marks an instruction.
                patch(content, offset, size, target - place if is_near else FAR)

    def _unwound(self) -> Iterator[tuple[int, int]]:
        image = self.image
        for segment in self._segments("ARM_EXIDX"):
            first = segment.virtual_address
            for entry in range(first, first + len(image.read(first, segment.physical_size)), 8):
                if image.number(entry + 4, 4) != _CANNOT_UNWIND:  # Those cover many functions.
                    distance = (image.number(entry, 4) + 2**30) % 2**31 - 2**30
                    yield entry + distance, 0
        tables = [self.addresses[n] for n in self.contents if self.sections[n].name == ".eh_frame"]
        for segment in () if tables else self._segments("GNU_EH_FRAME"):
            pointer = segment.virtual_address + 4
            tables.append(pointer + image.number(pointer, 4, signed=True))
        for address in tables:
            table = image.read(address, len(self.content))
            yield from eh_frame.extents(table, address, self.word, image.relocations)

    def _remark(self) -> str:
        kinds = {text_of(x.name).partition("_")[0]: _name(x.type) for x in self.sections}
        if not self.image.symbols and ".gnu.lto" in kinds:
            return "compiled with -flto, so it has no machine code until it is linked"
        if kinds.get(".text") == "NOBITS":
            return "holds debugging information, and not the code itself"
        return ""
