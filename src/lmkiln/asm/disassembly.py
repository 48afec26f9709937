"""x86-64 code as the instructions that UniASM's radare2 script would have listed."""

import functools
from typing import Any

from lmkiln.errors import import_extra

_BRANCHES = "j", "call", "loop", "bnd "
_PADDING = {"nop", "int3"}
_ENDS = {"jmp", "ret", "ud2", "hlt"}  # Control does not pass to the instruction after these.
_RESPELT = {"notrack jmp": "jmp", "notrack call": "call", "repz ret": "ret"}
_RESPELT |= {"fcompi": "fcomip", "fucompi": "fucomip"}


def instructions(code: memoryview, address: int) -> list[str] | None:
    """Those of a whole function, or None if it holds anything else.

    radare2 follows the flow of control, so padding that is never reached is left out.
    """
    decoded = list(_disassembler().disasm_lite(bytes(code), address))
    end = address + len(code)
    if sum(size for _, size, _, _ in decoded) < len(code):
        return None
    targets = {
        at: target
        for at, _, mnemonic, operands in decoded
        if mnemonic.startswith(_BRANCHES) and operands[:1].isdigit()
        if address <= (target := int(operands, 0)) < end
    }
    labels = set(targets.values())
    lines = []
    is_reached = True
    for at, _, mnemonic, operands in decoded:
        mnemonic = _RESPELT.get(mnemonic, mnemonic)
        if mnemonic in _PADDING and not (is_reached or at in labels):
            continue
        is_reached = mnemonic not in _ENDS
        if at in targets:
            kind = mnemonic.removeprefix("bnd ")
            lines.append(f"{kind if kind in ('jmp', 'call') else 'cjmp'} LABEL0")
        else:
            lines.append(f"{mnemonic} {operands.replace('tbyte', 'xword').replace(' ptr', '')}")
    while lines and lines[-1].split()[0] in (*_PADDING, "hlt"):  # After a call that never returns.
        lines.pop()
    return lines


@functools.cache
def _disassembler() -> Any:
    capstone = import_extra("capstone", "Reading binaries", '"capstone<6" pyelftools')
    engine = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    engine.imm_unsigned = True
    return engine
