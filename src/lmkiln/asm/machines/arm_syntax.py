"""What AArch64 and 32-bit ARM spell alike."""

import functools
import re
from collections.abc import Callable, Sequence

from lmkiln.asm.machines.machine import Flow, Instruction, Memory, Operand, Operation
from lmkiln.asm.tokens import CONSTANTS

CONDITIONS = "eq ne lt le gt ge mi pl hi hs lo ls vs vc".split()  # noqa: SIM905

_OPERAND = re.compile(r"\[[^\]]*\]!?|\{[^}]*\}\S*|[^,\s][^,]*")
_INTEGER = re.compile(r"#(-?(?:0x[0-9a-f]+|\d+))(?![.\w])")
_CLASSES = [
    (re.compile(r"\[pc\b[^\]]*\]"), "PTR"),
    (re.compile(r"\[sp\b[^\]]*\]"), "SSP"),
    (re.compile(r"\[(x29|fp)\b[^\]]*\]"), "SBP"),
    (re.compile(r"\[[a-z][^\]]*\]"), "MEM"),
    (re.compile(r"\{[^}]*\}"), "LIST"),
    (re.compile(r"#[-+.\w]+"), "NUM"),
    (re.compile(r"(?<=[ ,])([vqdshb])\d+"), r"\1"),  # As with XMM, which one does not matter.
    (re.compile(r"[\s,]+"), "_"),
]


def split(operands: str) -> list[str]:
    return _OPERAND.findall(operands)


def integer(operand: str) -> int | None:
    return int(found[1], 0) if (found := _INTEGER.fullmatch(operand)) else None


def without_target(instruction: Instruction) -> str:
    """Its operands. A branch's last is the address that it leads to."""
    operands = instruction.operands
    return operands if instruction.target is None else operands.rpartition(",")[0]


def tokens(body: Sequence[Instruction], is_address: Callable[[Instruction], bool]) -> list[str]:
    """An address depends on the layout, so it gives no constant. `is_address` sees each in turn."""
    inside = range(body[0].address, body[-1].address + body[-1].size)
    found = []
    for instruction in body:
        _, _, mnemonic, operands, flow, target, _ = instruction
        has_constants = not is_address(instruction)
        if target is not None and target in inside:
            found.append({Flow.CALL: "call_REL", Flow.JUMP: "jmp_REL"}.get(flow, "cjmp_REL"))
        elif flow is not Flow.PADDING:
            found.append(_normalise(f"{mnemonic} {operands}", has_constants and target is None))
    return found


@functools.lru_cache(maxsize=2**16)
def _normalise(line: str, has_constants: bool) -> str:
    values = [abs(int(x, 0)) for x in _INTEGER.findall(line)] if has_constants else []
    for pattern, name in _CLASSES:
        line = pattern.sub(name, line)
    return " ".join([line.rstrip("_"), *(str(value) for value in values if value < CONSTANTS)])


def transfer(
    is_load: bool,
    registers: Sequence[Operand],
    address: Sequence[str],
    size: int,
    operand: Callable[[str], Operand],
) -> list[Operation]:
    """Loads or stores of adjacent values. `address` is the bracket, and any step after it."""
    first, *rest = map(operand, address[0].strip("[]!").split(", "))
    base = first if isinstance(first, str) else ""  # A literal's address has no register.
    offset = rest[0] if rest and isinstance(rest[0], int) else 0
    index = rest[0] if rest and isinstance(rest[0], str) else ""
    operations = []
    for number, register in enumerate(registers):
        memory = Memory(base, index, offset + number * size, size)
        if is_load:
            operations.append(Operation("move", str(register), (memory,)))
        else:
            operations.append(Operation("move", memory, (register,)))
    if is_load:
        operations.sort(key=lambda x: x.target == base)  # The others still need the base.
    if address[1:] or address[0].endswith("!"):
        step = operand(address[1]) if address[1:] else offset
        operations.append(Operation("add", base, (base, step)))
    return operations


def shifted(parts: Sequence[str], operand: Callable[[str], Operand]) -> tuple[Operand, ...]:
    """The sources of arithmetic. A constant takes its shift, and a register's is dropped."""
    sources: list[Operand] = []
    for part in parts:
        kind, _, amount = part.partition(" ")
        if kind == "lsl" and sources and isinstance(sources[-1], int):
            sources[-1] <<= integer(amount) or 0
        elif not amount and not kind.startswith(("sxt", "uxt", "rrx")):
            sources.append(operand(part))
    return tuple(sources)
