"""UniASM's listings: a text file for each function, as radare2 disassembled it."""

import re
from collections.abc import Iterator

from lmkiln.asm.function import Function
from lmkiln.asm.tokens import normalise
from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers.detection import examine
from lmkiln.readers.sources.source import Source

_START = re.compile(rb"\W*\.name\s")
_LABEL = re.compile(r"(?i)label\d+:")
_INSTRUCTION = re.compile(r"[A-Za-z][ -~\t]{0,255}")


def is_listing(head: bytes) -> bool:
    return bool(_START.match(head.replace(b"\0", b"")))  # PowerShell writes UTF-16.


def read_listing(source: Source) -> Iterator[Function]:
    """One function, or as many as there are in listings that were joined."""
    functions: list[tuple[dict[str, str], list[str]]] = []
    file = examine(source, Reading(format="text"))
    if file.fault:
        raise UserError(f"{source}: begins as a listing, but is not text.")
    with file.text() as stream:
        lines = [line.strip() for line in stream]
    for number, line in enumerate(lines, start=1):
        key, value = [*line.split(maxsplit=1), "", ""][:2]
        if key == ".name":
            functions.append(({}, []))
        if not line or _LABEL.fullmatch(line):
            continue
        if functions and key in (".name", ".offset", ".file"):
            functions[-1][0][key] = value
        elif functions and _INSTRUCTION.fullmatch(line):
            functions[-1][1].append(normalise(line))
        else:
            raise UserError(f"{source}, line {number:,}: not an instruction, a label or a header.")
    for headers, tokens in functions:
        name = re.sub(r"^(dbg|sym)\.", "", headers[".name"])
        offset = headers.get(".offset", "")
        if not re.fullmatch(r"(0x)?[0-9a-fA-F]{1,16}", offset):
            raise UserError(f"{source}: {name} has no .offset with its address in hexadecimal.")
        if not tokens:
            raise UserError(f"{source}: {name} has no instructions.")
        yield Function(source.name, name, int(offset, 16), " ".join(tokens))
