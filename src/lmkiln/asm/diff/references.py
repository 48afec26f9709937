"""Separates an instruction's operands from the address in them, which any patch may move."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lmkiln.asm.formats.image import FAR, Image
from lmkiln.asm.machines.machine import Flow, Instruction, Machine

_NUMBER = r"(?:0x[0-9a-f]+|\b\d+\b)"
_X86_MEMORY = re.compile(rf"\[([a-z]\w+)([^]]*?)(?: ([+-]) ({_NUMBER}))?\]")
_X86_SIZES = {"byte": 1, "word": 2, "dword": 4, "xword": 10, "xmmword": 16, "ymmword": 32}
_PAGE_USE = re.compile(rf"(\w+, \[?)(x\d+)(?:, #({_NUMBER}))?\]?")
_AARCH64_SIZES = {"b": 1, "h": 2, "w": 4, "s": 4, "q": 16}
_SMALLEST_ADDRESS = 2**15
_LARGEST_BSS = 2**24

_Bases = dict[str, int]  # The addresses that registers and stack slots are known to hold.


class Reference(NamedTuple):
    operands: str  # Without the address.
    address: int | None = None
    size: int = 0  # Of what is read or written there. 0 if the address itself is the value.


def references(body: Sequence[Instruction], machine: Machine) -> dict[int, Reference]:
    """By the address of each instruction of a function.

    An address may be built in several steps, so it follows the flow of control. An instruction
    that nothing is seen to reach is a case of the last jump through a table.
    """
    read = _READERS[machine.image.architecture]
    positions = {instruction.address: n for n, instruction in enumerate(body)}
    found: dict[int, Reference] = {}
    targets = {instruction.target for instruction in body}
    at_switch: _Bases = {}
    for root in range(len(body)):
        waiting = deque([] if body[root].address in found else [(root, dict(at_switch))])
        while waiting:
            position, bases = waiting.pop()
            while position < len(body) and body[position].address not in found:
                address, size, _, operands, flow, target, _ = instruction = body[position]
                position += 1
                if target is None:
                    found[address] = read(instruction, bases, machine)
                else:
                    found[address] = Reference(operands.rpartition(",")[0], target)
                if target in positions:
                    waiting.append((positions[target], dict(bases)))
                elif flow is Flow.JUMP and target is None:
                    at_switch = bases
                if flow is Flow.CALL and address + size in targets:  # It may never return.
                    waiting.appendleft((position, bases))
                    break
                if flow >= Flow.JUMP:
                    break
    return found


def _read_x86(instruction: Instruction, bases: _Bases, machine: Machine) -> Reference:
    """32-bit position-independent code keeps the address of its global offset table at hand."""
    found = _x86_reference(instruction, bases, machine)
    mnemonic, (target, _, source) = instruction.mnemonic, instruction.operands.partition(", ")
    if machine.word == 8 or mnemonic in ("push", "cmp", "test"):
        return found
    if mnemonic == "add" and re.fullmatch(_NUMBER, source):
        own = (machine.image.got_base - int(source, 0)) % 2**32
        if instruction.address - own in (0, 1):  # After a call for it, or a call and a pop.
            bases[target] = machine.image.got_base
            return Reference(target)
    _copy(bases, source if mnemonic == "mov" else "", target)
    return found


def _x86_reference(instruction: Instruction, bases: _Bases, machine: Machine) -> Reference:
    text, image = instruction.operands, machine.image
    relocation = machine.relocation(instruction.address, instruction.size)
    width = re.search(r"(\w+) ptr", text) if instruction.mnemonic != "lea" else None
    size = _X86_SIZES.get(width[1], 8) if width else 0
    if memory := _X86_MEMORY.search(text):
        base, index, sign, number = memory.groups()
        offset = int(sign + number, 0) if number else 0
        start = machine.pc(instruction) if base == "rip" else bases.get(base)
        if start is None and bases and base not in ("esp", "ebp") and offset < -256:
            start = image.got_base  # It was reloaded from a stack slot, after pushes.
        if start is not None:
            text = text.replace(memory[0], f"[{base}{index}]")
            return Reference(text, relocation or start + offset, 0 if index else size)
    for number in re.finditer(_NUMBER, text):
        value = int(number[0], 0)
        if (relocation is not None and value == FAR) or _is_address(value, image):
            is_accessed = text[number.start() - 1] == "["
            text = text[: number.start()] + text[number.end() :]
            return Reference(text, relocation or value, size * is_accessed)
    return Reference(text)


def _read_aarch64(instruction: Instruction, bases: _Bases, machine: Machine) -> Reference:
    """adrp gives a page, and a later instruction adds the offset in it."""
    mnemonic, text = instruction.mnemonic, instruction.operands
    relocation = machine.relocation(instruction.address, 1)
    first, _, rest = text.partition(", ")
    if mnemonic == "adrp" or (mnemonic == "adr" and rest.endswith("000")):  # A linker's stand-in.
        bases[first] = int(rest.removeprefix("#"), 0)
        return Reference(first)
    is_transfer = mnemonic.startswith(("ld", "st"))
    size = _AARCH64_SIZES.get(mnemonic[-1:], _AARCH64_SIZES.get(first[:1], 8)) * is_transfer
    use = _PAGE_USE.fullmatch(text) if is_transfer or mnemonic == "add" else None
    found = Reference(text)
    if use and use[2] in bases:
        offset = int(use[3] or "0", 0)  # In a COFF object, the relocation's addend.
        found = Reference(use[1] + use[2], (relocation or bases[use[2]]) + offset, size)
    elif (is_transfer or mnemonic == "adr") and re.fullmatch(f"#{_NUMBER}", rest):
        found = Reference(first, relocation or int(rest[1:], 0), size)
    register = re.sub("^w", "x", first)
    if mnemonic == "str" and rest.startswith(("[sp", "[x29")):
        _copy(bases, first, rest)
    elif instruction.flow is Flow.NEXT and not mnemonic.startswith(("st", "cm", "ccm", "tst")):
        _copy(bases, rest if mnemonic in ("mov", "ldr") else "", register)
        if mnemonic == "ldp":
            bases.pop(re.sub("^w", "x", rest.partition(",")[0]), None)
    elif instruction.flow is Flow.CALL:
        bases.pop("x0", None)
    return found


def _read_arm(instruction: Instruction, bases: _Bases, machine: Machine) -> Reference:
    """Its addresses lie in literal pools, or else are built by halves."""
    if instruction.mnemonic.startswith(("movw", "movt", "adr")) or "[pc" in instruction.operands:
        return Reference(instruction.operands.partition(",")[0])
    return Reference(instruction.operands)


def _copy(bases: _Bases, source: str, target: str) -> None:
    if source in bases:
        bases[target] = bases[source]
    else:
        bases.pop(target, None)


def _is_address(number: int, image: Image) -> bool:
    if not image.has_absolute_addresses or number < _SMALLEST_ADDRESS:
        return False
    return image.sections[0].address <= number < image.sections[-1].end + _LARGEST_BSS


_READERS: dict[str, Callable[[Instruction, _Bases, Machine], Reference]] = {
    "x86-64": _read_x86,
    "x86": _read_x86,
    "aarch64": _read_aarch64,
    "arm": _read_arm,
}
