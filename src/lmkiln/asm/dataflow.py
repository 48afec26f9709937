"""Follows values through a function's registers and stack slots, in one pass over its code.

What is left is the same however registers were allocated: the steps that do the function's work,
each with where its operands came from. It is an estimate, and good for nothing but similarity and
finding functions.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lmkiln.asm.formats.image import FAR
from lmkiln.asm.machines.machine import (
    PC,
    STACK,
    Flow,
    Instruction,
    Machine,
    Memory,
    Operand,
    Operation,
)

# Origins. The others are "arg0" for a parameter, "result", "import", and "arg0@16" for a field.
CONSTANT, ADDRESS, ARRAY, LOCAL, GLOBAL, COMPUTED = (
    "constant",
    "address",
    "array",  # Somewhere in the array at an address.
    "local",  # An address in the stack frame.
    "global",
    "computed",
)
_SMALLEST_ADDRESS = 2**15
_STRING = re.compile(rb"([\t\n\r\x1b -~\x80-\xf4]+)\0")
_WIDE_STRING = re.compile(rb"((?:[\t\n\r -~]\0){2,})\0\0")
_LONGEST_STRING = 1024
_STUB_BYTES = 24
_PC_THUNK = re.compile(r"mov e(\w\w), dword ptr \[esp\]")  # As in __x86.get_pc_thunk.bx.


class Value(NamedTuple):
    origin: str
    offset: int = 0  # Added to it. Of a constant or an address, the number itself.


_UNKNOWN = Value(COMPUTED)
_State = dict[str | int, Value]  # By register, or by offset in the stack frame.


class Step(NamedTuple):
    kind: str
    operands: tuple[Value, ...] = ()
    size: int = 0  # Of a load or a store. Of an argument, its position.
    text: bytes = b""  # A string, or the name of an import.


class Switch(NamedTuple):
    """A jump through a table."""

    table: int
    entry_size: int
    anchor: int  # What the entries are added to.
    bound: int | None  # The highest index, if it was checked.


@dataclass
class Trace:
    steps: list[Step] = field(default_factory=list)
    addresses: set[int] = field(default_factory=set)  # That it computes.
    switches: dict[int, Switch] = field(default_factory=dict)  # By the address of their jumps.
    destination: Value = _UNKNOWN  # Of its last jump out of itself.


class Tracer:
    """Of one binary."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._callees: dict[int, Value] = {}

    def trace(self, body: Sequence[Instruction]) -> Trace:
        return _Pass(self, body).run()

    def callee(self, address: int) -> Value:
        """What a call of the address reaches, through any stub. Or a register that it sets."""
        if address not in self._callees:
            self._callees[address] = Value(ADDRESS, address)
            self._callees[address] = self._through_stub(address)
        return self._callees[address]

    def _through_stub(self, address: int) -> Value:
        if address in self.machine.image.imports:
            return Value("import", address)
        body = []
        for instruction in self.machine.sweep(address, address + _STUB_BYTES):
            body.append(instruction)
            if instruction.flow >= Flow.CALL:
                break
        returns = len(body) == 2 and body[1].flow is Flow.RETURN
        if returns and (thunk := _PC_THUNK.fullmatch(f"{body[0].mnemonic} {body[0].operands}")):
            return Value(f"pc r{thunk[1]}")
        if body and body[0].operands == "pc" and address & 1:  # From Thumb to the ARM stub.
            return self._through_stub(address + 3)
        if body and body[-1].flow is Flow.JUMP and body[-1].target is None:
            trace = _Pass(self, body, is_stub=True).run()
            if trace.destination.origin in ("import", ADDRESS) and len(trace.steps) <= 2:
                return trace.destination
        return Value(ADDRESS, address)


def _signed(number: int) -> int:
    """The same for an int and a long of one value."""
    number %= 2**64
    if 2**31 <= number < 2**32:
        return number - 2**32
    return number - 2**64 if number >= 2**63 else number


class _Pass:
    def __init__(self, tracer: Tracer, body: Sequence[Instruction], is_stub: bool = False) -> None:
        machine = tracer.machine
        self.tracer, self.machine, self.image, self.body = tracer, machine, machine.image, body
        self.inside = range(body[0].address, body[-1].address + body[-1].size)
        self.trace = Trace()
        self.state: _State = {name: Value(f"arg{n}") for n, name in enumerate(machine.parameters)}
        self.state[STACK] = Value(LOCAL)
        if not machine.parameters:
            self.state |= {4 + 4 * n: Value(f"arg{n}") for n in range(8)}
        if is_stub and self.image.architecture == "x86":
            self.state["rbx"] = Value(ADDRESS, self.image.got_base)
        self.instruction = body[0]
        self.relocation: int | None = None
        self.unread = set[str]()  # Registers that were set since the last call, and not yet used.
        self.constants: dict[str, int] = {}  # Which step gave a register its constant.
        self.table: tuple[int, int] | None = None
        self.anchor = 0
        self.bound: int | None = None

    def run(self) -> Trace:
        machine, is_object = self.machine, self.image.is_object
        loops = {x.target for x in self.body if x.target is not None and x.target <= x.address}
        waiting: dict[int, _State] = {}  # By the target of a forward branch.
        at_last_branch = self.state
        is_reached = True
        for instruction in self.body:
            address, size, _, _, flow, target, _ = self.instruction = instruction
            if address in waiting:
                arriving = waiting.pop(address)
                self.state = _joined(self.state, arriving) if is_reached else arriving
            elif not is_reached:
                if flow is Flow.PADDING:
                    continue
                self.state = dict(at_last_branch)
            if address in loops:
                self.state = {key: _in_loop(value) for key, value in self.state.items()}
            if is_object:
                self.relocation = machine.relocation(address & self.image.address_mask, size)
            for operation in machine.lift(instruction):
                self._apply(operation)
            is_reached = flow < Flow.JUMP
            if Flow.BRANCH <= flow <= Flow.JUMP:
                self.unread.clear()
                if target is None or target in self.inside:
                    at_last_branch = dict(self.state)
                if target is not None and address < target < self.inside.stop:
                    earlier = waiting.get(target)
                    waiting[target] = _joined(earlier, self.state) if earlier else dict(self.state)
        self.trace.steps = [step for step in self.trace.steps if step.kind]
        return self.trace

    def _apply(self, operation: Operation) -> None:
        match operation:
            case ("move", target, (source, *_)):
                self._move(target, source)
            case ("address", target, (Memory() as memory,)):
                self._compute_address(target, memory)
            case ("page" | "label" as kind, target, (int(address),)):
                self._write(target, self._address(self.relocation or address, kind == "label"))
            case ("insert", str(register), (int(bits), int(shift))):
                self._insert(register, bits, shift)
            case ("call" | "jump" as kind, _, sources):
                self._leave(kind, sources)
            case ("forget", str(register), _):
                self.state[register] = _UNKNOWN
            case (kind, target, sources) if kind != "return":
                self._compute(kind, target, sources)

    def _step(self, kind: str, *operands: Value, size: int = 0, text: bytes = b"") -> None:
        self.trace.steps.append(Step(kind, operands, size, text))

    def _move(self, target: str | Memory, source: Operand) -> None:
        count = len(self.trace.steps)
        value = self._read(source)
        if value.origin == CONSTANT and len(self.trace.steps) > count and isinstance(target, str):
            self.constants[target] = count
        self._write(target, value)

    def _retract(self, register: Operand) -> None:
        """Its constant has turned out to be only a part of another, or of an address."""
        if (number := self.constants.pop(str(register), None)) is not None:
            self.trace.steps[number] = Step("")

    def _insert(self, register: str, bits: int, shift: int) -> None:
        origin, old = self.state.get(register, _UNKNOWN)
        if origin == CONSTANT:
            self._retract(register)
            self._move(register, old % 2 ** max(32, shift) & ~(0xFFFF << shift) | bits << shift)

    def _read(self, operand: Operand) -> Value:
        if isinstance(operand, str):
            self.unread.discard(operand)
            if operand == PC:
                return Value(ADDRESS, self.machine.pc(self.instruction))
            return self.state.get(operand, _UNKNOWN)
        if isinstance(operand, Memory):
            return self._load(operand)
        if self.relocation is not None and operand == FAR:
            return self._address(self.relocation)
        if self.relocation is not None and self.image.architecture in ("aarch64", "arm"):
            return self._address(self.relocation + operand)  # The field may hold an addend.
        if self._is_address(operand):
            return self._address(operand)
        value = Value(CONSTANT, _signed(operand))
        self._step(CONSTANT, value)
        return value

    def _is_address(self, number: int) -> bool:
        image = self.image
        if not image.has_absolute_addresses or number < _SMALLEST_ADDRESS or not image.sections:
            return False
        return image.sections[0].address <= number < image.sections[-1].end + 2**20

    def _address(self, address: int, is_whole: bool = True) -> Value:
        address %= 2 ** (8 * self.machine.word)
        if is_whole:
            self.trace.addresses.add(address)
            section = self.image.section_at(address)
            if section and section.kind == "constants":
                content = self.image.read(address, _LONGEST_STRING) + b"\0"
                if string := _WIDE_STRING.match(content) or _STRING.match(content):
                    self._step("string", text=string[1].replace(b"\0", b""))
        return Value(ADDRESS, address)

    def _locate(self, memory: Memory) -> Value:
        base = self._read(memory.base) if memory.base else Value(CONSTANT)
        index = self._read(memory.indexed_by) if memory.indexed_by else None
        is_relocated = memory.offset == FAR or base.origin == ADDRESS
        if self.relocation is not None and is_relocated:
            base = Value(ADDRESS, self.relocation)
        elif self._is_address(memory.offset):
            index = index or (base if memory.base else None)
            base = Value(ADDRESS, memory.offset)
        else:
            if index and index.origin == ADDRESS:
                base, index = index, base
            base = Value(base.origin, base.offset + _signed(memory.offset))
        if index is None:
            return base
        if base.origin == ADDRESS and index.origin == CONSTANT and self.machine.word == 4:
            self._retract(memory.indexed_by)  # An offset in the global offset table.
            self._retract(memory.base)
            return Value(ADDRESS, (base.offset + index.offset) % 2**32)
        return Value(ARRAY if base.origin in (ADDRESS, ARRAY) else "element", base.offset)

    def _load(self, memory: Memory) -> Value:
        origin, offset = place = self._locate(memory)
        image = self.image
        if origin == LOCAL:
            return self.state.get(offset, _UNKNOWN)
        if memory.base in ("fs", "gs"):
            return Value("canary")
        if origin == ADDRESS or not (memory.base or memory.indexed_by):
            if offset in image.imports:
                return Value("import", offset)
            section = image.section_at(offset)
            is_literal = section is not None and section.kind in ("code", "stubs")
            if is_literal or image.got[0] <= offset < image.got[1]:
                number = image.number(offset, min(memory.size, 8))
                if is_literal and offset not in image.pointers:
                    return self._read(number)
                return self._address(image.pointers.get(offset, number))
            if section and section.kind == "constants" and memory.size <= 8:  # As a float is.
                return self._read(image.number(offset, memory.size))
            self._step("load", Value(GLOBAL), size=memory.size)
            return Value(GLOBAL)
        if origin == ARRAY:
            self.table, self.anchor = (offset, memory.size), 0
        if origin == "import" and image.imports.get(offset, "").endswith("stack_chk_guard"):
            return Value("canary")
        if origin in (ARRAY, "import"):
            place = Value(ARRAY if origin == ARRAY else GLOBAL)
        self._step("load", place, size=memory.size)
        return Value(f"{place.origin[max(0, place.origin.rfind('@')) :]}@{place.offset}")

    def _write(self, target: str | Memory, value: Value) -> None:
        if isinstance(target, str):
            self.state[target] = value
            self.unread.add(target)
            if value.origin != CONSTANT:
                self.constants.pop(target, None)
            return
        place = self._locate(target)
        if place.origin == LOCAL:
            self.state[place.offset] = value
            return
        if place.origin == ADDRESS:
            place = Value(GLOBAL)
        elif place.origin in (ARRAY, "import"):
            place = Value(ARRAY if place.origin == ARRAY else GLOBAL)
        self._step("store", place, value, size=target.size)

    def _compute_address(self, target: str | Memory, memory: Memory) -> None:
        place = self._locate(memory)
        if place.origin == ADDRESS:
            place = self._address(place.offset)
        elif place.origin not in (LOCAL, ARRAY):
            sources = tuple(x for x in (memory.base, memory.indexed_by, memory.offset) if x)
            if sources[1:]:
                self._compute("add", target, (sources[0], sources[-1]))
                return
            place = place if memory.base else _UNKNOWN
        self._write(target, place)

    def _compute(self, kind: str, target: str | Memory, sources: Sequence[Operand]) -> None:
        if kind == "sub" and len(sources) == 2 and isinstance(sources[1], int):
            kind, sources = "add", (sources[0], -_signed(sources[1]))
        count = len(self.trace.steps)
        values = list(map(self._read, sources))
        origins = [value.origin for value in values]
        result = _UNKNOWN
        if "canary" in origins or target == STACK or (kind == "add" and LOCAL in origins):
            del self.trace.steps[count:]
            if kind == "add" and origins == [LOCAL, CONSTANT]:
                result = Value(LOCAL, values[0].offset + values[1].offset)
            elif target == STACK:
                result = Value(LOCAL, self.state[STACK].offset - 2**16)  # Realigned, or alloca.
            self._write(target, result)
            return
        if kind == "add" and ADDRESS in origins and len(values) == 2:
            self._write(target, self._add_to_address(values, sources, count))
            return
        if kind == "add" and origins[1:] == [CONSTANT] and origins[0] != CONSTANT:
            result = Value(origins[0], values[0].offset + values[1].offset)
        elif kind == "add" and ARRAY in origins:
            result = values[origins.index(ARRAY)]
        elif kind == "compare" and origins[1:] == [CONSTANT]:
            self.bound = values[1].offset
        self._step(kind, *values)
        if target:
            self._write(target, result)

    def _add_to_address(
        self, values: Sequence[Value], sources: Sequence[Operand], count: int
    ) -> Value:
        if values[1].origin == ADDRESS:
            values, sources = values[::-1], sources[::-1]
        (_, address), (origin, offset) = values
        if origin == ADDRESS:  # A relocated half, and the other.
            return Value(ADDRESS, address)
        if origin != CONSTANT:
            self.anchor = address
            return Value(ARRAY, address)
        del self.trace.steps[count:]
        self._retract(sources[1])
        return self._address(address + offset)

    def _leave(self, kind: str, sources: Sequence[Operand]) -> None:
        instruction, machine = self.instruction, self.machine
        if instruction.target is None:
            self.table = None if sources and isinstance(sources[0], Memory) else self.table
            callee = self._read(sources[0]) if sources else _UNKNOWN
            if kind == "jump" and (self.table or not sources):
                if self.table:
                    self.trace.switches[instruction.address] = Switch(
                        *self.table, self.anchor, self.bound
                    )
                self.table = None
                self._step("switch")
                return
        elif kind == "jump" and instruction.target in self.inside:
            return
        elif instruction.target == instruction.address + instruction.size and machine.word == 4:
            self._apply(Operation("add", STACK, (STACK, -4)))  # It only pushes its own address.
            self._write(Memory(STACK), Value(ADDRESS, instruction.target))
            return
        elif instruction.target == self.inside.start:
            callee = Value("itself")
        else:
            callee = self.tracer.callee(instruction.target)
        if callee.origin.startswith("pc "):
            self.state[callee.origin[3:]] = Value(ADDRESS, machine.pc(instruction))
            return
        self.trace.destination = callee
        self._call(callee)

    def _call(self, callee: Value) -> None:
        machine = self.machine
        name = self.image.imports.get(callee.offset, "") if callee.origin == "import" else ""
        if "stack_chk" in name:  # Only some builds have it.
            return
        for position, register in enumerate(machine.parameters):
            if register in self.unread:
                self._step("argument", self.state.get(register, _UNKNOWN), size=position)
        self._step("call", callee, text=name.encode())
        for register in machine.clobbered:
            self.state.pop(register, None)
        self.state[machine.result] = Value("result")
        self.unread = {machine.result}
        self.table = None


def _joined(first: _State, second: _State) -> _State:
    """What a call has clobbered on one path is not used, or else that call never returns."""
    state = second | first
    for key, _ in second.items() - first.items():
        if key in first and first[key].origin != LOCAL:
            is_same = first[key].origin == second[key].origin not in (CONSTANT, ADDRESS)
            state[key] = Value(first[key].origin) if is_same else _UNKNOWN
    return state


def _in_loop(value: Value) -> Value:
    """A constant before a loop is mostly the first value of a counter."""
    return _UNKNOWN if value.origin == CONSTANT else value
