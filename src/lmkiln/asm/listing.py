"""UniASM's listings: a text file for each function, as radare2 disassembled it."""

import re
from collections.abc import Iterator, Sequence

from lmkiln.asm.dataflow import Tracer
from lmkiln.asm.features import features, summarise
from lmkiln.asm.formats.image import Image
from lmkiln.asm.function import Function
from lmkiln.asm.machines.machine import Flow, Instruction
from lmkiln.asm.machines.x86 import X86, flow_of
from lmkiln.asm.tokens import normalise
from lmkiln.config.reading import Reading
from lmkiln.errors import UserError
from lmkiln.readers.detection import examine
from lmkiln.readers.sources.source import Source

_START = re.compile(rb"\W*\.name\s")
_LABEL = re.compile(r"(?i)label\d+:")
_INSTRUCTION = re.compile(r"[A-Za-z][ -~\t]{0,255}")
_START_ADDRESS = 2**48  # Far from any that an instruction names.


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
        if not line:
            continue
        if functions and key in (".name", ".offset", ".file"):
            functions[-1][0][key] = value
        elif functions and (_INSTRUCTION.fullmatch(line) or _LABEL.fullmatch(line)):
            functions[-1][1].append(line)
        else:
            raise UserError(f"{source}, line {number:,}: not an instruction, a label or a header.")
    for headers, body in functions:
        tokens = [normalise(line) for line in body if not _LABEL.fullmatch(line)]
        name = re.sub(r"^(dbg|sym)\.", "", headers[".name"])
        offset = headers.get(".offset", "")
        if not re.fullmatch(r"(0x)?[0-9a-fA-F]{1,16}", offset):
            raise UserError(f"{source}: {name} has no .offset with its address in hexadecimal.")
        if not tokens:
            raise UserError(f"{source}: {name} has no instructions.")
        yield Function(source.name, name, int(offset, 16), " ".join(tokens), "", _features(body))


def _features(lines: Sequence[str]) -> str:
    """Each line counts as one byte. A listing has no strings, imports or callees."""
    lowered = [" ".join(line.lower().split()) for line in lines]
    labels = {line[:-1]: at for at, line in enumerate(lowered, _START_ADDRESS) if line[-1] == ":"}
    body = []
    for address, line in enumerate(lowered, _START_ADDRESS):
        mnemonic, _, operands = line.partition(" ")
        if line.endswith(":"):
            mnemonic = "endbr64"  # It does nothing, but a branch can lead to it.
        flow, target = flow_of(mnemonic, operands), None
        if Flow.CALL <= flow <= Flow.JUMP and operands.startswith(("label", "0x")):
            target = labels.get(operands, _START_ADDRESS) if operands[0] == "l" else 1
        body.append(Instruction(address, 1, mnemonic, operands, flow, target))
    trace = Tracer(X86(Image("ELF", "x86-64"))).trace(body)
    return features(summarise(trace.steps), {})
