"""What every architecture gives: instructions with their flow of control, and their operations."""

import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from lmkiln.asm.formats.image import Image
from lmkiln.asm.formats.parser import PACKAGES
from lmkiln.errors import import_extra

Kind = TypeVar("Kind")


class Flow(enum.IntEnum):
    NEXT = enum.auto()
    PADDING = enum.auto()
    CALL = enum.auto()
    BRANCH = enum.auto()  # Conditional.
    # Control does not pass to the instruction after any of the rest.
    JUMP = enum.auto()
    RETURN = enum.auto()
    TRAP = enum.auto()
    INVALID = enum.auto()


class Instruction(NamedTuple):
    address: int
    size: int
    mnemonic: str
    operands: str
    flow: Flow
    target: int | None = None  # Of a direct call, branch or jump.
    cases: Sequence[int] = ()  # Of a jump through a table that lies among the instructions.


class Memory(NamedTuple):
    base: str = ""
    indexed_by: str = ""
    offset: int = 0
    size: int = 0


Operand = str | int | Memory  # A register goes by the name of its widest form.


class Operation(NamedTuple):
    """A step that is the same on every architecture, such as target = add(sources)."""

    kind: str
    target: str | Memory = ""
    sources: tuple[Operand, ...] = ()


STACK, PC = "sp", "pc"  # Those two registers, on any architecture.


class Machine(ABC):
    word: int
    parameters: Sequence[str]  # The registers of a call's arguments.
    result: str
    clobbered: Sequence[str]  # By a call.

    def __init__(self, image: Image) -> None:
        self.image = image

    @abstractmethod
    def sweep(self, start: int, end: int) -> Iterator[Instruction]:
        """Decodes linearly. It stops after bytes that are no instruction."""

    @abstractmethod
    def tokens(self, body: Sequence[Instruction]) -> list[str]:
        """In UniASM's manner."""

    @abstractmethod
    def lift(self, instruction: Instruction) -> Sequence[Operation]: ...

    @abstractmethod
    def pc(self, instruction: Instruction) -> int:
        """The value that the instruction reads from the program counter."""

    @abstractmethod
    def is_prologue(self, instruction: Instruction) -> bool:
        """Whether it is of a kind that only the first of a function tend to be."""

    @abstractmethod
    def is_epilogue(self, instruction: Instruction) -> bool:
        """Whether it frees the stack frame, so that a jump after it leaves the function."""

    def skip_padding(self, address: int, end: int) -> int:
        """Where the next function begins."""
        for instruction in self.sweep(address, min(end, address + 64)):
            if instruction.flow is not Flow.PADDING:
                return instruction.address
            address = instruction.address + instruction.size
        return address

    def relocation(self, address: int, size: int) -> int | None:
        """What the instruction there will refer to, once its object is linked."""
        relocations = self.image.relocations
        for field in range(address, address + size) if relocations else ():
            if field in relocations:
                return relocations[field]
        return None


def decode(
    architecture: str, mode: str, code: bytes, address: int
) -> Iterable[tuple[int, int, str, str]]:
    """The address, size, mnemonic and operands of each instruction, up to the first bad one.

    The architecture and the mode go by capstone's names, without their prefixes.
    """
    return _engine(architecture, mode).disasm_lite(code, address) if code else ()


@functools.cache
def _engine(architecture: str, mode: str) -> Any:
    capstone = import_extra("capstone", "Reading binaries", PACKAGES)
    engine = capstone.Cs(
        getattr(capstone, f"CS_ARCH_{architecture}"), getattr(capstone, f"CS_MODE_{mode}")
    )
    engine.imm_unsigned = architecture == "X86"
    return engine


def bit_test(*operands: Operand) -> list[Operation]:
    return [Operation("and", "flags", operands), Operation("compare", "", ("flags", 0))]


def by_mnemonic(kinds: dict[Kind, str]) -> dict[str, Kind]:
    return {mnemonic: kind for kind, mnemonics in kinds.items() for mnemonic in mnemonics.split()}
