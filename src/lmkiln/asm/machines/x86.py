"""x86, in 32 and 64 bits. Its tokens are those that UniASM's radare2 script would have given."""

import functools
import re
from collections.abc import Iterator, Sequence

from lmkiln.asm.formats.image import Image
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
from lmkiln.asm.tokens import normalise

_CHUNK, _LONGEST_INSTRUCTION = 512, 15
_PADDING = {"nop", "int3"}
_ENDS = {"jmp", "ret", "ud2", "hlt"}
_RESPELT = {"notrack jmp": "jmp", "notrack call": "call", "repz ret": "ret"}
_RESPELT |= {"fcompi": "fcomip", "fucompi": "fucomip"}
_FLOWS = {"jmp": Flow.JUMP, "call": Flow.CALL, "ret": Flow.RETURN}
_FLOWS |= dict.fromkeys(["ud2", "hlt"], Flow.TRAP) | dict.fromkeys(_PADDING, Flow.PADDING)
# Zeros, and how assemblers pad 32-bit code.
_FILLER = re.compile(r"add byte ptr \[[re]ax\], al|(?:lea|mov) (esi), \[?\1( \+ eiz)?\]?")

_REGISTERS = {
    name: names.split()[0]
    for names in [
        *(f"r{x}x e{x}x {x}x {x}l {x}h" for x in "abcd"),
        *(f"r{x} e{x} {x} {x}l" for x in ("si", "di", "bp")),
        *(f"r{n} r{n}d r{n}w r{n}b" for n in range(8, 16)),
        f"{STACK} rsp esp",
        f"{PC} rip eip",
    ]
    for name in names.split()
}
_SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8}
_MEMORY = re.compile(r"(?:(\w+) )?(?:ptr )?(?:(\w\w):)?\[(.*)\]")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|[1-9]\d*|0)")
_ARITHMETIC = by_mnemonic(
    {
        "add": "add adc",
        "sub": "sub sbb",
        "mul": "imul mul",
        "div": "idiv div",
        "and": "and btr",
        "or": "or bts",
        "xor": "xor",
        "not": "not",
        "neg": "neg",
        "shl": "shl sal",
        "shr": "shr",
        "sar": "sar",
        "rotate": "rol ror",
        "swap": "bswap",
    }
)
_MOVES = re.compile(r"v?mov(abs|[sz]x|sxd|[au]p[sd]|dq[au]|s[sd]|[dq]|[lh]ps)?")
_FLOAT = re.compile(r"v?(add|sub|mul|div|sqrt|u?comi|cvt)\w*s[sd]\w*|f(add|sub|mul|div|u?com)\w*")
_SILENT = {"nop", "int3", "endbr64", "endbr32", "cdqe", "cwde", "cdq", "cqo", "cbw"}


class X86(Machine):
    result = "rax"

    def __init__(self, image: Image) -> None:
        super().__init__(image)
        self.word = 8 if image.architecture == "x86-64" else 4
        self.clobbered = ["rax", "rcx", "rdx", "r8", "r9", "r10", "r11"]
        if self.word == 4:
            self.parameters = []
        elif image.format == "PE":
            self.parameters = ["rcx", "rdx", "r8", "r9"]
        else:
            self.parameters = ["rdi", "rsi", "rdx", "rcx", "r8", "r9"]
            self.clobbered = [*self.clobbered, "rdi", "rsi"]

    def sweep(self, start: int, end: int) -> Iterator[Instruction]:
        address = start
        while address < end:
            code = self.image.read(address, min(_CHUNK, end - address))
            first = address
            for at, size, mnemonic, operands in decode("X86", str(8 * self.word), code, address):
                if self.image.mappings.get(at) == "data":
                    return
                mnemonic = _RESPELT.get(mnemonic, mnemonic)
                flow = flow_of(mnemonic, operands)
                target = None
                if Flow.CALL <= flow <= Flow.JUMP and _NUMBER.fullmatch(operands):
                    target = self.relocation(at, size) or int(operands, 0)
                yield Instruction(at, size, mnemonic, operands, flow, target)
                address = at + size
            is_cut = len(code) == _CHUNK and address > first + _CHUNK - _LONGEST_INSTRUCTION
            if address < end and not is_cut:
                yield Instruction(address, 1, "", "", Flow.INVALID)
                return

    def tokens(self, body: Sequence[Instruction]) -> list[str]:
        """radare2 follows the flow of control, so padding that is never reached is left out."""
        inside = range(body[0].address, body[-1].address + body[-1].size)
        labels = {x.target for x in body if x.target is not None and x.target in inside}
        lines = []
        is_reached = True
        for address, _, mnemonic, operands, _, target, _ in body:
            if mnemonic in _PADDING and not (is_reached or address in labels):
                continue
            is_reached = mnemonic not in _ENDS
            if target in labels:
                kind = mnemonic.removeprefix("bnd ")
                lines.append(f"{kind if kind in ('jmp', 'call') else 'cjmp'} LABEL0")
            else:
                lines.append(f"{mnemonic} {operands.replace('tbyte', 'xword').replace(' ptr', '')}")
        while lines and lines[-1].split()[0] in (*_PADDING, "hlt"):  # After a call with no return.
            lines.pop()
        return list(map(normalise, lines))

    def lift(self, instruction: Instruction) -> Sequence[Operation]:
        operands = instruction.operands if instruction.target is None else ""
        return _lift(instruction.mnemonic, operands, self.word)

    def pc(self, instruction: Instruction) -> int:
        return instruction.address + instruction.size

    def skip_padding(self, address: int, end: int) -> int:
        """An odd number of zeros is no instruction."""
        code = self.image.read(address, min(end - address, _CHUNK))
        return super().skip_padding(address + len(code) - len(code.lstrip(b"\0")), end)

    def is_prologue(self, instruction: Instruction) -> bool:
        if instruction.mnemonic == "push":
            return instruction.operands[1:] in ("bp", "bx", "si", "di", "12", "13", "14", "15")
        return instruction.mnemonic.startswith("endbr")

    def is_epilogue(self, instruction: Instruction) -> bool:
        if instruction.mnemonic == "add":
            return instruction.operands.startswith("rsp")  # In 32 bits, that follows any call.
        return instruction.mnemonic in ("pop", "leave")


@functools.lru_cache(maxsize=2**16)
def flow_of(mnemonic: str, operands: str) -> Flow:
    mnemonic = mnemonic.removeprefix("bnd ")
    if mnemonic in _FLOWS:
        return _FLOWS[mnemonic]
    if mnemonic.startswith(("j", "loop", "cjmp")):
        return Flow.BRANCH
    return Flow.PADDING if _FILLER.fullmatch(f"{mnemonic} {operands}") else Flow.NEXT


def _operand(text: str) -> Operand:
    if _NUMBER.fullmatch(text):
        return int(text, 0)
    if not (memory := _MEMORY.fullmatch(text)):
        return _REGISTERS.get(text, text)
    size, segment, terms = memory.groups()
    base, index, offset = "", "", 0
    for term in terms.replace(" - ", " + -").split(" + "):
        if _NUMBER.fullmatch(term):
            offset = int(term, 0)
        elif "*" in term or base:
            index = _REGISTERS.get(term.partition("*")[0], "")
        else:
            base = _REGISTERS.get(term, term)
    return Memory(segment if segment in ("fs", "gs") else base, index, offset, _SIZES.get(size, 16))


@functools.lru_cache(maxsize=2**16)
def _lift(mnemonic: str, text: str, word: int) -> Sequence[Operation]:
    mnemonic = mnemonic.removeprefix("bnd ").removeprefix("lock ")
    operands = tuple(map(_operand, text.split(", "))) if text else ()
    flow = flow_of(mnemonic, text)
    first = operands[0] if operands else ""
    target = "" if isinstance(first, int) else first
    pop = Operation("add", STACK, (STACK, word))
    if flow is Flow.BRANCH:
        return [Operation("branch")]
    if mnemonic in _SILENT or flow is Flow.PADDING:
        return []
    if flow is not Flow.NEXT:
        return [Operation(flow.name.lower(), "", operands if flow <= Flow.JUMP else ())]
    if mnemonic == "leave":
        return [Operation("move", STACK, ("rbp",)), pop]
    if mnemonic == "push" and operands:
        store = Operation("move", Memory(STACK, "", -word, word), operands[:1])
        return [store, Operation("add", STACK, (STACK, -word))]
    if mnemonic == "pop":
        return [Operation("move", target, (Memory(STACK, size=word),)), pop]
    if mnemonic in ("inc", "dec") and operands:
        return [Operation("add", target, (first, 1 if mnemonic == "inc" else -1))]
    if len(operands) == 2 and (operations := _lift_two(mnemonic, target, *operands)):
        return operations
    if (kind := _ARITHMETIC.get(mnemonic)) and operands:
        if kind in ("mul", "div") and len(operands) == 1:
            return [Operation(kind, "rax", ("rax", first)), Operation("forget", "rdx")]
        return [Operation(kind, target, operands[-2:])]
    if mnemonic.startswith("set"):
        return [Operation("flag", target)]
    if floating := _FLOAT.fullmatch(mnemonic):
        name = floating[1] or floating[2]
        return [Operation("fcompare" if "com" in name else f"f{name}", target, operands[1:])]
    if mnemonic.startswith("rep"):
        return [Operation("block")]
    return [Operation("vector" if "mm" in text else "other", target, operands[1:])]


def _lift_two(
    mnemonic: str, target: str | Memory, first: Operand, second: Operand
) -> Sequence[Operation]:
    """Those with two operands that are not plain arithmetic."""
    if _MOVES.fullmatch(mnemonic):
        return [Operation("move", target, (second,))]
    if mnemonic in ("xor", "pxor", "xorps", "xorpd") and first == second:
        return [Operation("move", target, (0,))]
    if mnemonic == "lea" and isinstance(second, Memory):
        return [Operation("address", target, (second,))]
    if mnemonic == "cmp":
        return [Operation("compare", "", (first, second))]
    if mnemonic == "test" and first == second:
        return [Operation("compare", "", (first, 0))]
    if mnemonic in ("test", "bt"):
        return bit_test(first, second)
    if mnemonic.startswith("cmov"):
        return [Operation("select", target, (first, second))]
    return []
