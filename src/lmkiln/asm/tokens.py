"""The tokens of UniASM (Gu et al., 2022): one for an instruction, and one per small constant."""

import re
from functools import lru_cache

CONSTANTS = 4096  # Those from here on are mostly addresses, and are left out.

_HEX, _DECIMAL = re.compile(r"0x[0-9a-f]+"), re.compile(r" [0-9]+")
_VECTOR = re.compile(r"[xyz]mm[0-9]+")
_CLASSES = [
    (re.compile(r"\[[re]ip .*\]"), "PTR"),
    (re.compile(r"\[[re]sp .*\]"), "SSP"),
    (re.compile(r"\[[re]bp .*\]"), "SBP"),
    (re.compile(r"\[.*\]"), "MEM"),
    (_HEX, "NUM"),
    (_DECIMAL, " NUM"),
    (re.compile(r"label[0-9]+"), "REL"),
    (re.compile(r"[\s,:]+"), "_"),
]


@lru_cache(maxsize=2**16)
def normalise(instruction: str) -> str:
    """The tokens of an instruction in radare2's spelling, with a space between each two."""
    line = _VECTOR.sub("XMM", instruction.strip().lower().replace(" - ", " + "))
    constants = []
    if not (line.startswith("call") or "jmp" in line):
        constants = [int(number, 16) for number in _HEX.findall(line)]
        if "[" not in line:
            constants += [int(number) for number in _DECIMAL.findall(_HEX.sub("x", line))]
    for pattern, name in _CLASSES:
        line = pattern.sub(name, line)
    return " ".join([line, *(str(value) for value in constants if value < CONSTANTS)])
