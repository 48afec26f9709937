"""The functions of one binary, as tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lmkiln.asm.boundaries import Extent, extents
from lmkiln.asm.dataflow import Trace, Tracer
from lmkiln.asm.features import Summary, features, summarise
from lmkiln.asm.function import ANONYMOUS, Function
from lmkiln.asm.machines.machine import Flow, Instruction


class Disassembled(NamedTuple):
    function: Function | None  # None if it holds bytes that are no instruction.
    instructions: int = 0
    code: tuple[Sequence[Instruction], Trace] | None = None  # Only on request, since it is large.


def functions_of(tracer: Tracer, file: str, keeps_code: bool) -> Iterator[Disassembled]:
    """In the order of their addresses."""
    machine, image = tracer.machine, tracer.machine.image
    found: dict[int, Disassembled] = {}
    summaries: dict[int, Summary] = {}
    for extent in extents(tracer):
        body, trace = _instructions_of(extent, tracer)
        if trace is None:
            yield Disassembled(None)
            continue
        symbol = extent.symbol
        section = image.section_at(symbol.address)
        assert section
        address = (symbol.address & image.address_mask) - section.origin
        tokens = machine.tokens(body) if body else []
        name = symbol.name or f"{ANONYMOUS}{address:08x}"
        function = Function(file, name, address, " ".join(tokens), symbol.unit)
        code = (body, trace) if keeps_code else None
        found[symbol.address] = Disassembled(function, len(tokens), code)
        summaries[symbol.address] = summarise(trace.steps)
    for address, (unfinished, instructions, code) in found.items():
        assert unfinished
        text = features(summaries[address], summaries)
        yield Disassembled(unfinished._replace(features=text), instructions, code)


def _instructions_of(extent: Extent, tracer: Tracer) -> tuple[Sequence[Instruction], Trace | None]:
    """There is no trace if some of its bytes are no instruction."""
    image = tracer.machine.image
    section = image.section_at(extent.symbol.address)
    assert section
    body = list(tracer.machine.sweep(extent.symbol.address, min(extent.end, section.end)))
    # UniASM's tokens are of every byte, and in ELF nothing but code lies among x86-64's.
    is_all_code = image.format == "ELF" and image.architecture == "x86-64"
    if not (extent.is_exact or is_all_code):
        body = _without_what_follows(body, tracer)
    trace = tracer.trace(body) if body else Trace()
    if image.architecture != "arm" and not is_all_code:
        tables = [x.table for jump, x in trace.switches.items() if jump < x.table < extent.end]
        if tables and body[-1].address >= min(tables):  # They follow all of the code.
            body = [x for x in body if x.address < min(tables)]
            trace = tracer.trace(body)
    while body and body[-1].flow is Flow.PADDING and not is_all_code:
        body.pop()
    return body, None if body and body[-1].flow is Flow.INVALID else trace


def _without_what_follows(body: list[Instruction], tracer: Tracer) -> list[Instruction]:
    """Up to the next symbol there may be data too, and in PE the stubs of imports."""
    image = tracer.machine.image
    ends = [n + 1 for n, x in enumerate(body[:-1]) if x.flow >= Flow.JUMP]
    if image.format == "PE" and not image.is_object:
        labels = {x.target for x in body if x.flow is not Flow.CALL}
        for end in ends:
            start = next((x.address for x in body[end:] if x.flow is not Flow.PADDING), None)
            if start and start not in labels and tracer.callee(start).origin == "import":
                return body[:end]
    if body and body[-1].flow is Flow.INVALID:
        if not image.number(body[-1].address, 1):  # An odd number of zeros.
            return body[:-1]
        return body[: ends[-1]] if ends else body
    return body
