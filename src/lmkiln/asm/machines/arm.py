"""32-bit ARM, with Thumb. Literal pools and jump tables lie among its instructions.

Mapping symbols mark them, but stripping removes those. So they are also found from the
instructions that read them.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lmkiln.asm.formats.image import Image
from lmkiln.asm.machines import arm_syntax
from lmkiln.asm.machines.arm_syntax import CONDITIONS, integer, split
from lmkiln.asm.machines.machine import (
    PC,
    STACK,
    Flow,
    Instruction,
    Machine,
    Memory,
    Operand,
    Operation,
    bit_test,
    by_mnemonic,
    decode,
)

_CHUNK = 256
_IT_BYTES = 18  # An IT instruction, and the four that it can make conditional.
_ALWAYS = 0xE  # The condition in the top bits of most ARM instructions.
_KINDS = by_mnemonic(
    {
        "move": "mov movw vmov sxtb sxth uxtb uxth",
        "add": "add addw adc uxtab uxtah sxtab sxtah",
        "sub": "sub subw sbc rsb rsc",
        "mul": "mul mla mls smull umull smlal umlal smmul smulbb smlabb",
        "div": "sdiv udiv",
        "and": "and bic bfc",
        "or": "orr orn bfi",
        "xor": "eor",
        "not": "mvn",
        "shl": "lsl",
        "shr": "lsr ubfx",
        "sar": "asr sbfx",
        "rotate": "ror",
        "swap": "rev rev16",
        "fadd": "vadd",
        "fsub": "vsub",
        "fmul": "vmul vmla vmls vnmul vnmls vfma",
        "fdiv": "vdiv",
        "fsqrt": "vsqrt",
        "fcvt": "vcvt",
        "fcompare": "vcmp vcmpe",
    }
)
_SPECIAL = (
    "b bl blx bx cbz cbnz tbb tbh cmp cmn tst teq movt adr nop push pop vpush vpop vmrs udf bkpt "
    "trap ldm ldmib ldmdb ldmda stm stmib stmdb stmda vldr vstr "
    "ldr ldrb ldrh ldrsb ldrsh ldrd str strb strh strd"
)
# "bls" is b with ls, and not bl with s, which only arithmetic can have.
_MNEMONIC = re.compile(
    rf"(?:({'|'.join(_SPECIAL.split())})|({'|'.join(_KINDS)})s?)({'|'.join(CONDITIONS)})?(\..*)?"
)
_LITERAL = re.compile(r"\[pc(?:, (#\S+))?\]")
_REGISTER_SIZES = {"b": 1, "h": 2}


@functools.cache
def _parsed(mnemonic: str) -> tuple[str, str]:
    """Its stem, and its condition."""
    if found := _MNEMONIC.fullmatch(mnemonic):
        return found[1] or found[2], found[3] or ""
    return mnemonic, ""


@functools.lru_cache(maxsize=2**16)
def _flow_of(mnemonic: str, operands: str) -> Flow:
    stem, condition = _parsed(mnemonic)
    if stem == "nop" or f"{stem} {operands}" in ("mov r0, r0", "mov r8, r8"):
        return Flow.PADDING
    if stem in ("bl", "blx"):
        return Flow.CALL
    if stem in ("udf", "bkpt", "trap"):
        return Flow.TRAP
    if stem in ("b", "bx", "cbz", "cbnz", "tbb", "tbh") or operands.startswith("pc,"):
        returns = operands in ("lr", "pc, lr") or operands.startswith("pc, [sp]")
    elif stem.startswith(("pop", "ldm")) and "pc}" in operands:
        returns = True
    else:
        return Flow.NEXT
    if condition or stem.startswith("cb"):
        return Flow.BRANCH
    return Flow.RETURN if returns else Flow.JUMP


class Arm(Machine):
    word = 4
    parameters = "r0", "r1", "r2", "r3"
    result = "r0"
    clobbered = *parameters, "ip", "lr"

    def __init__(self, image: Image) -> None:
        super().__init__(image)
        self.passed_literals = set[int]()  # A sweep came upon them before their loads.

    def sweep(self, start: int, end: int) -> Iterator[Instruction]:
        """An instruction's address is odd if it is Thumb, and so is that of a target."""
        return iter(_Sweep(self, self.image, start & ~1, end & ~1, start & 1))

    def tokens(self, body: Sequence[Instruction]) -> list[str]:
        return arm_syntax.tokens(body, lambda x: "pc" in x.operands or x.mnemonic[:3] == "adr")

    def lift(self, instruction: Instruction) -> Sequence[Operation]:
        return _lift(instruction.mnemonic, arm_syntax.without_target(instruction))

    def pc(self, instruction: Instruction) -> int:
        if not instruction.address & 1:
            return instruction.address + 8
        is_aligned = instruction.mnemonic.startswith("adr") or "pc, #" in instruction.operands
        return (instruction.address + 3) & (~3 if is_aligned else ~0)

    def is_prologue(self, instruction: Instruction) -> bool:
        text = f"{instruction.mnemonic} {instruction.operands}"
        return text.startswith(("push", "sub sp,")) or text.endswith(", [sp, #-4]!")

    def is_epilogue(self, instruction: Instruction) -> bool:
        return instruction.mnemonic.startswith("pop") or instruction.operands.startswith("lr, [sp]")

    def skip_padding(self, address: int, end: int) -> int:
        """It also guesses the mode of what follows."""
        image, address = self.image, address & ~1
        while address < end & ~1:
            if image.number(address, 4) in (0xE320F000, 0xE1A00000, 0x8000F3AF):
                address += 4
            elif image.number(address, 2) in (0, 0xBF00, 0x46C0, 0xD4D4, 0xCCCC):
                if not address % 4 and self._is_arm(address):  # Half of an ARM instruction.
                    break
                address += 2
            else:
                break
        return address if not address % 4 and self._is_arm(address) else address | 1

    def _is_arm(self, address: int) -> bool:
        if (mapping := self.image.mappings.get(address)) in ("code", "thumb"):
            return mapping == "code"
        conditions = [byte >> 4 for byte in self.image.read(address, 16)[3::4]]
        returns = self.image.number(address, 4) == 0xE12FFF1E  # bx lr
        is_short = returns or self.image.number(address + 4, 4) >> 20 in (
            0xE12,
            *range(0xEA0, 0xEB0),
        )
        return conditions[:1] == [_ALWAYS] and (is_short or conditions.count(_ALWAYS) >= 3)


@dataclass
class _Sweep:
    machine: Arm
    image: Image
    start: int
    end: int
    is_thumb: int
    data: set[int] = field(default_factory=set)  # The halfwords that are not instructions.
    decoded: dict[int, tuple[int, int, str, str]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Instruction]:
        address, is_data, mappings = self.start, False, self.image.mappings
        while address < self.end:
            if mapping := mappings.get(address):
                is_data = mapping == "data"
                if not is_data and self.image.format == "ELF":
                    self.is_thumb = mapping == "thumb"
                    self.decoded = {}
            if is_data or address in self.data or address in self.machine.passed_literals:
                first = address
                address += 2
                while address < self.end and address not in mappings:
                    if not (is_data or address in self.data):
                        break
                    address += 2
                self.decoded = {}
                yield Instruction(first | self.is_thumb, address - first, "", "", Flow.PADDING)
                continue
            if address not in self.decoded:
                self._decode(address)
            if address not in self.decoded:
                yield Instruction(address | self.is_thumb, 2, "", "", Flow.INVALID)
                return
            instruction = self._instruction(*self.decoded[address])
            yield instruction
            address += instruction.size

    def _decode(self, address: int) -> None:
        """The decoder forgets an IT block between calls, so a chunk must not end within one."""
        code = self.image.read(address, min(_CHUNK, self.end - address))
        self.decoded = {}
        for decoded in decode("ARM", "THUMB" if self.is_thumb else "ARM", code, address):
            at, _, mnemonic, _ = decoded
            if mnemonic.startswith("it") and at > address + _CHUNK - _IT_BYTES:
                break
            self.decoded[at] = decoded

    def _instruction(self, address: int, size: int, mnemonic: str, operands: str) -> Instruction:
        flow, stem = _flow_of(mnemonic, operands), _parsed(mnemonic)[0]
        found = Instruction(address | self.is_thumb, size, mnemonic, operands, flow)
        if not any(self.image.read(address, size)) and address + size in self.data:
            return found._replace(flow=Flow.PADDING)  # Zeros that align a pool.
        last = integer(operands.rpartition(" ")[2])
        if stem in ("b", "bl", "blx", "cbz", "cbnz") and last is not None:
            target = last % 2**32 | self.is_thumb ^ (stem == "blx")
            return found._replace(target=self.machine.relocation(address, 1) or target)
        if "pc" in operands or stem == "adr":
            return found._replace(cases=self._mark_data(found, stem, last))
        return found

    def _mark_data(self, instruction: Instruction, stem: str, last: int | None) -> list[int]:
        """Notes what the instruction reads from the code. Returns the targets in a jump table."""
        pc, operands = self.machine.pc(instruction), instruction.operands
        if literal := _LITERAL.search(operands):
            first = (pc & ~3) + (integer(literal[1] or "") or 0)
            is_double = stem == "ldrd" or operands.startswith("d")
            halfwords = range(first & ~1, first + (8 if is_double else 4), 2)
            self.data.update(halfwords)
            if self.start < first < instruction.address:
                self.machine.passed_literals.update(halfwords)
        elif stem in ("tbb", "tbh") and "[pc" in operands:
            return self._table(pc, 1 if stem == "tbb" else 2)
        elif operands.startswith("pc, [pc, "):
            return self._table(pc, 4)
        elif operands.startswith("pc, pc, "):  # Into a row of branches.
            return self._branches(pc)
        elif last is not None and (stem == "adr" or (stem[:3] == "add" and ", pc, #" in operands)):
            first = pc + last
            if pc <= first < self.end and not first % 4 and not operands.startswith(("lr", "ip")):
                cases = self._table(first, 4)
                if not cases:
                    self.data.update(range(first, first + self._literal_size(instruction), 2))
                return cases
        return []

    def _literal_size(self, label: Instruction) -> int:
        """How many bytes the instructions soon after an adr read through its register."""
        register = label.operands.partition(",")[0]
        for at in range(label.address & ~1, (label.address & ~1) + 64, 2):
            _, _, mnemonic, operands = self.decoded.get(at, (0, 0, "", ""))
            if mnemonic.startswith("vld1") and f"[{register}" in operands:
                return 8 * operands.count("d")
        return 8

    def _table(self, first: int, size: int) -> list[int]:
        """It ends where the nearest case after it begins."""
        cases: list[int] = []
        address, end = first, self.end
        while address + size <= end:
            entry = self.image.number(address, size, signed=size == 4)
            options = [first + 2 * entry] if size < 4 else [first + entry, entry]
            case = next((x & ~1 for x in options if self.start <= x < self.end), None)
            if case is None or first <= case < address + size:
                break
            cases.append(case | self.is_thumb)
            end = min(end, case) if case > first else end
            address += size
        self.data.update(range(first, address, 2))
        return cases

    def _branches(self, first: int) -> list[int]:
        address = first
        while address < self.end and self.image.number(address + 3, 1) == 0xEA:
            address += 4
        return list(range(first, address, 4))


def _operand(text: str) -> Operand:
    return integer(text) or 0 if text.startswith("#") else text.strip("-!")


@functools.lru_cache(maxsize=2**16)
def _lift(mnemonic: str, text: str) -> Sequence[Operation]:
    stem = _parsed(mnemonic)[0]
    flow, parts = _flow_of(mnemonic, text), split(text)
    operands = arm_syntax.shifted(parts, _operand)
    if not mnemonic or flow is Flow.PADDING or stem.startswith(("it", "vmrs", "vpush", "vpop")):
        return []
    if stem in ("cbz", "cbnz"):
        return [Operation("compare", "", (operands[0], 0)), Operation("branch")]
    if flow is Flow.BRANCH:
        return [Operation("branch")]
    if flow is Flow.JUMP and stem == "ldr":
        load, *_ = arm_syntax.transfer(True, ["pc"], parts[1:], 4, _operand)
        return [Operation("jump", "", load.sources)]
    if flow is not Flow.NEXT:
        is_register = stem in ("bx", "blx") and flow <= Flow.JUMP
        return [Operation(flow.name.lower(), "", operands if is_register else ())]
    if stem.startswith(("push", "pop", "ldm", "stm")) and parts and parts[-1].startswith("{"):
        return _lift_multiple(stem, parts)
    if stem.startswith(("ldr", "str", "vldr", "vstr")) and "[" in text:
        at = next(n for n, part in enumerate(parts) if "[" in part)
        size = 8 if text.startswith("d") else _REGISTER_SIZES.get(stem[-1], 4)
        return arm_syntax.transfer("ld" in stem, parts[:at], parts[at:], size, _operand)
    return _lift_arithmetic(stem, operands)


def _lift_multiple(stem: str, parts: Sequence[str]) -> Sequence[Operation]:
    registers = parts[-1].strip("{}^").split(", ")
    base = parts[0].rstrip("!") if parts[1:] else STACK
    size = 4 * len(registers)
    descends = stem in ("push", "stmdb", "ldmdb")
    address = [f"[{base}, #{-size * descends}]"]
    operations = arm_syntax.transfer(stem[:2] in ("ld", "po"), registers, address, 4, _operand)
    if not parts[1:] or parts[0].endswith("!"):
        operations.append(Operation("add", base, (base, -size if descends else size)))
    return operations


def _lift_arithmetic(stem: str, operands: tuple[Operand, ...]) -> Sequence[Operation]:
    target, sources = str(operands[0]) if operands else "", operands[1:]
    constant = sources[0] if sources and isinstance(sources[0], int) else None
    if stem == "adr":
        return [Operation("address", target, (Memory(PC, offset=constant or 0),))]
    if stem == "movt":
        return [Operation("insert", target, (constant or 0, 16))]
    if stem == "mvn" and constant is not None:
        return [Operation("move", target, (~constant,))]
    if stem == "cmn" and constant is not None:
        return [Operation("compare", "", (target, -constant))]
    if stem in ("cmp", "cmn", "teq"):
        return [Operation("compare", "", operands[:2])]
    if stem == "tst":
        return bit_test(*operands)
    kind = _KINDS.get(stem, "vector" if stem.startswith("v") else "other")
    if len(sources) == 3 and isinstance(value := sources[1], int) and kind in ("add", "sub"):
        rotation = sources[2] % 32 if isinstance(sources[2], int) else 0
        sources = sources[0], (value >> rotation | value << 32 - rotation) % 2**32
    elif len(sources) == 1 and kind not in ("move", "not", "swap") and kind[0] not in "fv":
        sources = operands  # Thumb's short forms name the target once.
    if stem == "bic" and isinstance(sources[-1], int):
        sources = sources[0], ~sources[-1]
    return [Operation(kind, target, sources[:2])]
