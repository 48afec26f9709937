"""What a function does, apart from where it and all that it refers to lie."""

import bisect
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from lmkiln.asm.dataflow import CONSTANT, Trace, Tracer
from lmkiln.asm.diff.references import references
from lmkiln.asm.extraction import Extractor
from lmkiln.asm.function import ANONYMOUS, Function
from lmkiln.asm.machines.machine import Flow, Instruction
from lmkiln.asm.program import Disassembled
from lmkiln.readers.sources.inputs import Inputs
from lmkiln.readers.sources.source import Source

_DISTANCE = re.compile(r"(PTR\S*)( \d+)+")
_STRING = re.compile(rb"(?:[\t\n\r -~]\0){2,}\0\0|[\a-\r\x1b -~\x80-\xf4]*\0")  # UTF-16 or 8.
_LONGEST_STRING = 2**14
_STUB_BYTES = 16


class Variable(NamedTuple):
    file: str
    address: int
    is_accessed: bool  # Otherwise only its address is taken.


class Body(NamedTuple):
    function: Function
    code: str  # Equal for functions whose instructions, constants, strings and imports are.
    callees: tuple[int, ...]  # The functions that it refers to, as positions in the same list.
    instructions: int
    variables: tuple[Variable, ...] = ()  # Those that it refers to, and tables of constants.
    mnemonics: str = ""  # Equal if only operands differ. A listing has none.
    is_thumb: bool | None = None  # None unless it is for 32-bit ARM.

    @property
    def is_named(self) -> bool:
        return not self.function.name.startswith(ANONYMOUS)


class _Disassembly(NamedTuple):
    function: Function
    instructions: Sequence[Instruction]
    trace: Trace


def read_bodies(data: Inputs, skip_bad: bool) -> list[Body]:
    """However short, in the order of the files and of their addresses."""
    extractor = Extractor(min_instructions=1, skip_bad=skip_bad)
    bodies: list[Body] = []
    for file in extractor.files(data):
        bodies += _of_file(file, extractor, first=len(bodies))
    if not bodies:
        raise extractor.nothing_in(data)
    extractor.tell_losses()
    return bodies


def _of_file(file: Source, extractor: Extractor, first: int) -> list[Body]:
    bodies: list[Body] = []

    def visit(tracer: Tracer, functions: Sequence[Disassembled]) -> None:
        found = [
            _Disassembly(function._replace(file=f"{file}{function.file}"), *code)
            for function, _, code in functions
            if function and code
        ]
        bodies.extend(map(_Binary(tracer, found, first + len(bodies)).body, found))

    functions = extractor.read(file, visit) or []
    return bodies or list(map(_of_listing, functions))


def _of_listing(function: Function) -> Body:
    """It has only its tokens."""
    instructions = sum(not token.isdigit() for token in function.tokens)
    return Body(function, _DISTANCE.sub(r"\1", function.text), (), instructions)


def _digest(lines: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\n".join(lines).encode())


class _Binary:
    """`functions` are in the order of their addresses, and the first has the position `first`."""

    def __init__(self, tracer: Tracer, functions: Sequence[_Disassembly], first: int) -> None:
        self._tracer, self._image = tracer, tracer.machine.image
        self._functions, self._first = functions, first
        self._starts = [x.instructions[0].address for x in functions]

    def body(self, disassembly: _Disassembly) -> Body:
        function, instructions, trace = disassembly
        found = references(instructions, self._tracer.machine)
        kept = [x for x in instructions if x.flow is not Flow.PADDING]
        addresses = [x.address for x in kept]
        tables = {switch.table for switch in trace.switches.values()}
        lines, callees, variables = [], [], []
        for instruction in kept:
            operands, address, size = found[instruction.address]
            address = self._resolved(address, is_target=instruction.target is not None)
            if address is None or address in tables:
                what = ""
            elif instructions[0].address <= address <= instructions[-1].address:
                what = f"instruction {bisect.bisect_left(addresses, address)}"
            elif address in self._image.imports:
                what = f"import {self._image.imports[address]}"
            elif (callee := self._function_at(address)) is not None:
                what = "function"
                callees.append(self._first + callee)
            elif content := self._constant(address, size):
                what = f"constant {content!r}"
            else:
                what = "variable"
                variables.append(Variable(function.file, address, size > 0))
            mnemonic = instruction.mnemonic.replace("adrp", "adr")  # A linker may swap the two.
            lines.append(f"{mnemonic} {operands} {what}")
        mnemonics = _digest(line.partition(" ")[0] for line in lines)
        is_thumb = None
        if self._image.architecture == "arm":
            is_thumb = bool(instructions[0].address & 1)
            # What its literal pools hold, and the imports that it reaches through them.
            lines += [repr(x.text or x) for x in trace.steps if x.text or x.kind == CONSTANT]
        return Body(
            function,
            _digest(lines),
            tuple(callees),
            len(kept),
            tuple(variables),
            mnemonics,
            is_thumb,
        )

    def _resolved(self, address: int | None, is_target: bool) -> int | None:
        """Through the linker's stubs and its global offset table."""
        if address is None or self._function_at(address) is not None:
            return address
        if is_target:
            return self._behind_stub(address)
        is_slot = self._image.got[0] <= address < self._image.got[1]
        return self._image.pointers.get(address, address) if is_slot else address

    def _behind_stub(self, address: int) -> int:
        """A shared library calls its own exported functions through stubs too."""
        if (callee := self._tracer.callee(address).offset) != address:
            return callee
        machine = self._tracer.machine
        stub = list(machine.sweep(address, address + _STUB_BYTES))
        slots = (x.address for x in references(stub, machine).values() if x.size)
        return self._image.pointers.get(next(slots, None) or address, address)

    def _function_at(self, address: int) -> int | None:
        number = bisect.bisect(self._starts, address) - 1
        is_inside = number >= 0 and address <= self._functions[number].instructions[-1].address
        return number if is_inside else None

    def _constant(self, address: int, size: int) -> bytes:
        """The value that is read there, or the string that begins there. Otherwise nothing."""
        image = self._image
        section = image.section_at(address)
        if section is None or section.kind != "constants":
            return b""
        pointer = image.number(address, self._tracer.machine.word)
        if image.has_absolute_addresses and image.section_at(pointer):
            return b""
        if size:
            return image.read(address, size)
        span = address - section.address, address - section.address + _LONGEST_STRING
        string = _STRING.match(section.content, *span)
        return string[0] if string else b""
