"""AArch64."""

import functools
import re
from collections.abc import Iterator, Sequence

from lmkiln.asm.machines import arm_syntax
from lmkiln.asm.machines.arm_syntax import CONDITIONS, integer, split
from lmkiln.asm.machines.machine import (
    Flow,
    Instruction,
    Machine,
    Operand,
    Operation,
    bit_test,
    by_mnemonic,
    decode,
)

_CHUNK = 512
_FLOWS = by_mnemonic(
    {
        Flow.CALL: "bl blr blraa blrab blraaz blrabz",
        Flow.BRANCH: "cbz cbnz tbz tbnz",
        Flow.JUMP: "b br braa brab braaz brabz",
        Flow.RETURN: "ret retaa retab",
        Flow.TRAP: "brk hlt udf",
        Flow.PADDING: "nop",
    }
) | {f"b.{condition}": Flow.BRANCH for condition in CONDITIONS}
_FILLERS = bytes(4), b"\xcc" * 4, b"\xd4" * 4
_KINDS = by_mnemonic(
    {
        "move": "mov movz fmov movi sxtb sxth sxtw uxtb uxth",
        "add": "add adds adc adcs",
        "sub": "sub subs sbc sbcs",
        "mul": "mul madd msub mneg smull umull smulh umulh smaddl umaddl smsubl umsubl",
        "div": "sdiv udiv",
        "and": "and ands bic bics",
        "or": "orr orn bfi bfxil",
        "xor": "eor eon",
        "not": "mvn",
        "neg": "neg negs",
        "shl": "lsl ubfiz sbfiz",
        "shr": "lsr ubfx",
        "sar": "asr sbfx",
        "rotate": "ror extr",
        "swap": "rev rev16 rev32",
        "select": "csel csinc csinv csneg cinc cinv cneg fcsel",
        "flag": "cset csetm",
        "fadd": "fadd",
        "fsub": "fsub",
        "fmul": "fmul fmadd fmsub fnmul fnmsub",
        "fdiv": "fdiv",
        "fsqrt": "fsqrt",
        "fcvt": "fcvt fcvtzs fcvtzu fcvtms fcvtps scvtf ucvtf",
    }
)
_SILENT = re.compile(r"nop|hint|bti|(pac|aut)i[ab]sp|prfm")
_TRANSFER = re.compile(r"(ld|st)(?:u|n|a|l|ax|lx|x)?[rp](s?[bhw])?")
_REGISTER_SIZES = {"b": 1, "h": 2, "w": 4, "s": 4, "q": 16}


class AArch64(Machine):
    word = 8
    parameters = tuple(f"x{n}" for n in range(8))
    result = "x0"
    clobbered = tuple(f"x{n}" for n in range(18))

    def sweep(self, start: int, end: int) -> Iterator[Instruction]:
        mappings = self.image.mappings
        literals = set[int]()
        is_data = False
        decoded: dict[int, tuple[int, int, str, str]] = {}
        for address in range(start, end - 3, 4):
            is_data = mappings[address] == "data" if address in mappings else is_data
            if is_data or address in literals:
                continue
            if address not in decoded:
                code = self.image.read(address, min(_CHUNK, end - address))
                decoded = {x[0]: x for x in decode("ARM64", "ARM", code, address)}
            _, _, mnemonic, operands = decoded.get(address, (0, 0, "", ""))
            if mnemonic in ("", "udf") and self.image.read(address, 4) in _FILLERS:
                mnemonic, operands = "nop", ""
            if not mnemonic:
                yield Instruction(address, 4, "", "", Flow.INVALID)
                return
            flow, target = _FLOWS.get(mnemonic, Flow.NEXT), None
            if Flow.CALL <= flow <= Flow.JUMP:
                target = self.relocation(address, 1) or integer(operands.rpartition(" ")[2])
            elif mnemonic == "ldr" and "[" not in operands:
                literal = integer(operands.rpartition(" ")[2]) or 0
                literals.update(range(literal, literal + _REGISTER_SIZES.get(operands[0], 8), 4))
            yield Instruction(address, 4, mnemonic, operands, flow, target)

    def tokens(self, body: Sequence[Instruction]) -> list[str]:
        pages = set[str]()  # The registers that adrp has set.

        def is_address(instruction: Instruction) -> bool:
            names = re.findall(r"\b[xw](\d+)", instruction.operands)
            if instruction.mnemonic in ("adr", "adrp"):
                pages.update(names)
                return True
            is_offset = instruction.mnemonic == "add" or "[x" in instruction.operands
            uses_page = is_offset and not pages.isdisjoint(names[-1:])
            if not instruction.mnemonic.startswith("st"):
                pages.difference_update(names[:1])
            return uses_page

        return arm_syntax.tokens(body, is_address)

    def lift(self, instruction: Instruction) -> Sequence[Operation]:
        return _lift(instruction.mnemonic, arm_syntax.without_target(instruction))

    def pc(self, instruction: Instruction) -> int:
        return instruction.address

    def is_prologue(self, instruction: Instruction) -> bool:
        text = f"{instruction.mnemonic} {instruction.operands}"
        saves = text.startswith("st") and "[sp, #-" in text and text.endswith("!")
        return saves or text.startswith(("sub sp, sp", "paci", "bti c"))

    def is_epilogue(self, instruction: Instruction) -> bool:
        text = f"{instruction.mnemonic} {instruction.operands}"
        return text.startswith(("add sp, sp", "auti")) or (text[:2] == "ld" and "[sp], " in text)


def _operand(text: str) -> Operand:
    if text in ("xzr", "wzr"):
        return 0
    if text.startswith("#"):
        return integer(text) or 0
    if text[:1] in "wx" and text[1:].isdecimal():
        return f"x{text[1:]}"
    return re.sub(r"^[vqdshb](\d+).*", r"v\1", text)


@functools.lru_cache(maxsize=2**16)
def _lift(mnemonic: str, text: str) -> Sequence[Operation]:
    parts = split(text)
    flow = _FLOWS.get(mnemonic, Flow.NEXT)
    if _SILENT.fullmatch(mnemonic):
        return []
    if (transfer := _TRANSFER.fullmatch(mnemonic)) and parts:
        size = _REGISTER_SIZES.get((transfer[2] or parts[0])[-1 if transfer[2] else 0], 8)
        at = next((n for n, part in enumerate(parts) if part.startswith("[")), 0)
        address = parts[at:] if at else [f"[#0, {parts[-1]}]"]
        registers = list(map(_operand, parts[: at or 1]))
        return arm_syntax.transfer(transfer[1] == "ld", registers, address, size, _operand)
    operands = arm_syntax.shifted(parts, _operand)
    if flow is Flow.BRANCH:
        return [*(_lift_test(operands) if operands else ()), Operation("branch")]
    if flow is not Flow.NEXT:
        return [Operation(flow.name.lower(), "", operands[:1] if flow <= Flow.JUMP else ())]
    target, sources = str(operands[0]) if operands else "", operands[1:]
    if mnemonic in ("adr", "adrp"):
        return [Operation("page" if mnemonic == "adrp" else "label", target, sources)]
    if mnemonic == "movk":
        shift = integer(parts[-1].removeprefix("lsl ")) if parts[2:] else 0
        return [Operation("insert", target, (integer(parts[1]) or 0, shift or 0))]
    if mnemonic in ("cmp", "ccmp", "cmn", "ccmn"):
        first, second = operands[:2]
        if mnemonic.endswith("n") and isinstance(second, int):
            second = -second
        return [Operation("compare", "", (first, second))]
    if mnemonic == "tst":
        return bit_test(*operands)
    if mnemonic.startswith(("fcmp", "fccmp")):
        return [Operation("fcompare")]
    kind = _KINDS.get(mnemonic, "other")
    if "." in text and kind != "move" and not kind.startswith("f"):
        kind = "vector"
    return [Operation(kind, target, sources[:2] if kind != "flag" else ())]


def _lift_test(operands: tuple[Operand, ...]) -> Sequence[Operation]:
    """What cbz and tbz do before they branch. The highest bit is the sign."""
    match operands:
        case (register, int(bit)) if bit not in (31, 63):
            return bit_test(register, 1 << bit)
    return [Operation("compare", "", (operands[0], 0))]
