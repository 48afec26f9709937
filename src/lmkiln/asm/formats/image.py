"""A binary as it would lie in memory, with what its tables say of its functions."""

import bisect
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lmkiln.errors import UserError

Architecture = Literal["x86-64", "x86", "aarch64", "arm"]
Mapping = Literal["code", "thumb", "data"]

# An object's code is read as if it had been linked: at some address, with all else far from it.
FAR = 2**30
_OBJECT_BASE, _IMPORTS_BASE = 2**20, 2**29


class Section(NamedTuple):
    address: int
    content: bytes
    kind: Literal["code", "stubs", "constants", "variables"]
    origin: int = 0  # The address from which the user counts: in an object, the section's own.

    @property
    def end(self) -> int:
        return self.address + len(self.content)


class Symbol(NamedTuple):
    name: str
    address: int  # Of Thumb code it is odd, here and wherever a function's start is meant.
    size: int = 0  # 0 if it is not known.
    is_local: bool = False
    unit: str = ""


@dataclass
class Image:
    format: Literal["ELF", "PE", "Mach-O"]
    architecture: Architecture
    is_object: bool = False
    has_absolute_addresses: bool = False  # Whether an instruction's constant can be an address.
    sections: list[Section] = field(default_factory=list)  # In the order of their addresses.
    symbols: list[Symbol] = field(default_factory=list)  # Of functions.
    starts: dict[int, int] = field(default_factory=dict)  # Functions in other tables, with sizes.
    lists_every_start: bool = False
    mappings: dict[int, Mapping] = field(default_factory=dict)  # What begins at these addresses.
    imports: dict[int, str] = field(default_factory=dict)  # By the address of their slots.
    pointers: dict[int, int] = field(default_factory=dict)  # What the loader writes, and where.
    relocations: dict[int, int] = field(default_factory=dict)  # An object's fields, and targets.
    got: tuple[int, int] = (0, 0)  # Where the global offset table begins and ends.
    got_base: int = 0  # What 32-bit x86 code keeps in ebx.
    remark: str = ""

    @property
    def address_mask(self) -> int:
        """Drops the bit that marks Thumb code."""
        return ~1 if self.architecture == "arm" else ~0

    def section_at(self, address: int) -> Section | None:
        number = bisect.bisect(self.sections, address, key=lambda x: x.address) - 1
        if number >= 0 and address < self.sections[number].end:
            return self.sections[number]
        return None

    def read(self, address: int, size: int) -> bytes:
        """Fewer bytes, or none, where the section ends."""
        if (section := self.section_at(address)) is None:
            return b""
        start = address - section.address
        return section.content[start : start + size]

    def number(self, address: int, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=signed)


@dataclass
class Layout:
    """Gives addresses to an object's sections and imports, as a linker would."""

    image: Image
    _next: int = _OBJECT_BASE
    _slots: dict[str | int, int] = field(default_factory=dict)

    def place(self, size: int) -> int:
        address = self._next
        self._next += (size // 4096 + 2) * 4096
        return address

    def imported(self, name: str) -> int:
        address = self._slot(name)
        self.image.imports[address] = name
        return address

    def got_entry(self, target: int) -> int:
        if target in self.image.imports:
            return target
        address = self._slot(target)
        self.image.pointers[address] = target
        self.image.got = _IMPORTS_BASE, address + 1
        return address

    def _slot(self, key: str | int) -> int:
        return self._slots.setdefault(key, _IMPORTS_BASE + 16 * len(self._slots))


def patch(content: bytearray, offset: int, size: int, value: int) -> None:
    if not 0 <= offset <= len(content) - size:
        raise ValueError("a relocation lies outside its section")
    content[offset : offset + size] = (value % 2 ** (8 * size)).to_bytes(size, "little")


def part_of(content: bytes, offset: int, size: int) -> bytes:
    if size and offset + size > len(content):
        raise ValueError("a part of it lies past its end")
    return content[offset : offset + size]


def text_of(name: str | bytes) -> str:
    """LIEF gives a name that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def unsupported(architecture: str) -> UserError:
    return UserError(
        f"its architecture is {architecture}. "
        "lmkiln reads x86-64, x86, and little-endian AArch64 and ARM."
    )
