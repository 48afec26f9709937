"""Where each function begins and ends: by symbols and unwind tables, and else from the code.

Code that no table covers is swept linearly, as Nucleus (Andriesse et al., 2017) does. A function
ends at the first return or jump that none of its branches passes, or where a called one begins.
"""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lmkiln.asm.dataflow import ADDRESS, Switch, Tracer
from lmkiln.asm.formats.image import Image, Section, Symbol
from lmkiln.asm.machines.machine import Flow, Instruction

_ROUNDS = 4
_MOST_CASES = 2048
_NEVER_RETURNS = re.compile(
    r"_*(abort|exit|Exit|stack_chk_fail\w*|assert(_fail|_rtn)|(sig)?longjmp(_chk)?|errx?|"
    r"cxa_(re)?throw|Unwind_Resume|CxxThrowException|ExitProcess|pthread_exit)"
)

_NAMELESS = Symbol("", 0)


class Extent(NamedTuple):
    symbol: Symbol  # Without a name if the file has none.
    end: int
    is_exact: bool  # If not, padding and data may follow the code.


def extents(tracer: Tracer) -> list[Extent]:
    """In the order of their addresses."""
    image = tracer.machine.image
    known = _listed(image)
    is_stripped = not any(symbol.is_local for symbol in image.symbols)
    if is_stripped and not image.lists_every_start:
        return _Search(tracer, known).run()
    found = []
    starts = sorted(known)
    for start, following in itertools.zip_longest(starts, starts[1:]):
        section = image.section_at(start)
        assert section
        symbol = known[start]
        end = start + symbol.size if symbol.size else min(following or section.end, section.end)
        found.append(Extent(symbol, end, bool(symbol.size)))
    return found


def _listed(image: Image) -> dict[int, Symbol]:
    """The functions in the file's tables."""
    known: dict[int, Symbol] = {}
    if image.format != "ELF" or not any(symbol.is_local for symbol in image.symbols):
        known = {start: Symbol("", start, size) for start, size in image.starts.items()}
    # Of several names for one address, the last in this order stays.
    order = sorted(image.symbols, key=lambda x: (x.size > 0, not x.is_local, -len(x.name), x.name))
    for symbol in order:
        unnamed = known.get(symbol.address, symbol)
        known[symbol.address] = symbol._replace(size=symbol.size or unnamed.size)
    return {
        start: symbol._replace(size=min(symbol.size, section.end - (start & image.address_mask)))
        for start, symbol in known.items()
        if (section := image.section_at(start)) and section.kind == "code"
    }


@dataclass
class _Piece:
    """A function, or a part of one that was taken for a whole."""

    start: int
    end: int
    body: list[Instruction]
    addresses: set[int]  # That it computes.

    @property
    def is_valid(self) -> bool:
        return bool(self.body) and self.body[-1].flow is not Flow.INVALID

    def continues_at(self, address: int) -> bool:
        if not self.body or address != self.end:
            return False
        falls_through = self.body[-1].flow in (Flow.NEXT, Flow.BRANCH)
        return falls_through or any(
            x.flow is Flow.BRANCH and x.target == address for x in self.body
        )

    def joined(self, later: "_Piece") -> "_Piece":
        body, addresses = self.body + later.body, self.addresses | later.addresses
        return _Piece(self.start, later.end, body, addresses)


@dataclass
class _Search:
    tracer: Tracer
    known: dict[int, Symbol]
    called: set[int] = field(default_factory=set)
    starts: list[int] = field(default_factory=list)  # Those that are known or called, in order.
    likely: set[int] = field(default_factory=set)  # A pointer or a tail call leads there.
    never_return: set[int] = field(default_factory=set)
    swept: dict[tuple[int, int], tuple[list[_Piece], set[int], set[int]]] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        self.machine = self.tracer.machine
        self.image = self.machine.image
        self.mask = self.image.address_mask

    def run(self) -> list[Extent]:
        """Each round's calls and pointers tell the next where functions begin."""
        self._guess_modes()
        sized = [Extent(x, x.address + x.size, True) for x in self.known.values() if x.size]
        gaps = [gap for section in self.image.sections for gap in self._gaps(section, sized)]
        pieces: list[_Piece] = []
        listed = [self._whole(x.symbol.address, x.end) for x in sized]
        if gaps:
            stored = self._stored_pointers()
            self._learn(listed, stored)
            for _ in range(_ROUNDS):
                pieces = [piece for gap in gaps for piece in self._divide(*gap)]
                if not self._learn([*listed, *pieces], stored):
                    break
        found = sorted(
            (x for x in [*listed, *pieces] if x.is_valid or x.start in self.known),
            key=lambda x: x.start,
        )
        if self.image.format == "PE":
            found = self._without_fragments(found)
        symbols = (self.known.get(x.start, Symbol("", x.start)) for x in found)
        return [
            Extent(symbol, x.end, x.end == x.start + symbol.size)
            for symbol, x in zip(symbols, found, strict=True)
        ]

    def _without_fragments(self, pieces: Sequence[_Piece]) -> list[_Piece]:
        """MSVC gives an unwind entry to each part of a function that saves other registers."""
        whole: list[_Piece] = []
        for piece in pieces:
            is_function = piece.start in self.called or self.known.get(piece.start, _NAMELESS).name
            if whole and not is_function and whole[-1].continues_at(piece.start):
                whole[-1] = whole[-1].joined(piece)
            else:
                whole.append(piece)
        return whole

    def _guess_modes(self) -> None:
        """ARM's unwind table does not say which functions are Thumb."""
        for start, symbol in list(self.known.items()) if self.mask != ~0 else ():
            if not symbol.name and not start & 1:
                del self.known[start]
                start = self.machine.skip_padding(start, start)
                self.known.setdefault(start, symbol._replace(address=start))

    def _gaps(self, section: Section, sized: Sequence[Extent]) -> Iterator[tuple[int, int]]:
        """The code between the functions whose sizes are known."""
        if section.kind != "code":
            return
        spans = [(x.symbol.address & self.mask, x.end & self.mask) for x in sized]
        position = section.address
        for start, end in sorted(x for x in spans if section.address <= x[0] < section.end):
            if position < start and self.machine.skip_padding(position, start) < start:
                yield position, start
            position = max(position, end)
        if position < section.end:
            yield position, section.end

    def _whole(self, start: int, end: int) -> _Piece:
        """Only its calls and jumps are kept, since it is never divided."""
        body = list(self.machine.sweep(start, end))
        while body and body[-1].flow is Flow.PADDING:
            body.pop()
        return _Piece(start, end, [x for x in body if x.flow >= Flow.CALL or x is body[-1]], set())

    def _stored_pointers(self) -> set[int]:
        found = set(self.image.pointers.values())
        if self.image.is_object or not (
            self.image.has_absolute_addresses or self.image.format == "Mach-O"
        ):
            return found  # Every pointer has a relocation, and any other word is only a number.
        code = [section for section in self.image.sections if section.kind == "code"]
        word = self.machine.word
        for section in self.image.sections:
            if section.kind in ("constants", "variables"):
                words = np.frombuffer(section.content, f"<u{word}", len(section.content) // word)
                found.update(words[(words >= code[0].address) & (words < code[-1].end)].tolist())
        return found

    def _learn(self, pieces: Sequence[_Piece], stored: set[int]) -> bool:
        """Returns whether that has changed anything."""
        called, likely, never_return = set[int](), set(stored), set[int]()
        for piece in pieces:
            if not piece.is_valid:
                continue
            likely |= piece.addresses
            for address, size, _, _, flow, target, _ in piece.body:
                if target is None or (piece.start <= target < piece.end and flow is not Flow.CALL):
                    continue
                if flow is Flow.CALL and target != address + size:
                    called.add(target)
                elif flow is Flow.JUMP:
                    likely.add(target)
        in_order = sorted(pieces, key=lambda x: x.start)
        for piece, following in itertools.pairwise(in_order):
            is_whole = following.start in called or following.start in self.known
            if is_whole and piece.body and (last := piece.body[-1]).flow is Flow.CALL:
                never_return.add(last.target or 0)
        never_return -= {x.start for x in pieces if any(y.flow is Flow.RETURN for y in x.body)}
        before = self.called, self.likely, self.never_return
        self.called, self.likely, self.never_return = called, likely, never_return
        self.starts = sorted(called | self.known.keys())
        return before != (called, likely, never_return)

    def _divide(self, start: int, end: int) -> Iterator[_Piece]:
        """A gap, at the starts that are certain, and then each part by its own code."""
        first, last = (bisect.bisect_left(self.starts, x) for x in (start, end))
        certain = {x & self.mask: x for x in self.starts[first:last]}
        certain |= {x & self.mask: x for x in certain.values() if x in self.known}
        bounds = sorted({start, *certain, end})
        for low, high in itertools.pairwise(bounds):
            yield from self._part(certain.get(low, low), high, low in certain)

    def _part(self, start: int, end: int, is_certain: bool) -> list[_Piece]:
        """Between two certain starts. It is swept again only if what it depended on has changed."""
        pieces, asked, answers = self.swept.get((start, end), (None, set(), set()))
        if pieces is None or self._hints(asked) != answers:
            pieces = list(_merged(self._pieces(start, end, is_certain)))
            bodies = [x for piece in pieces for x in piece.body if x.flow is not Flow.NEXT]
            asked = {x.address + x.size for x in bodies} | {x.target or 0 for x in bodies}
            self.swept[start, end] = pieces, asked, self._hints(asked)
        return pieces

    def _hints(self, addresses: set[int]) -> set[int]:
        return addresses & self.likely | {-x for x in addresses & self.never_return}

    def _pieces(self, address: int, end: int, is_certain: bool) -> Iterator[_Piece]:
        while address & self.mask < end:
            if self.image.mappings.get(address) == "data" and not is_certain:
                address = min((x for x in self.image.mappings if x > address), default=end)
                continue
            if not is_certain:
                address, skipped = self.machine.skip_padding(address, end), address
                if address & self.mask != skipped & self.mask:
                    continue
                if address ^ 1 in self.likely and self.mask != ~0:
                    address |= 1
            piece = self._piece(address, end)
            yield piece
            address, is_certain = max(piece.end, (address & self.mask) + 1 + ~self.mask), False

    def _piece(self, start: int, end: int) -> _Piece:
        body: list[Instruction] = []
        reach = start  # The farthest instruction that a branch leads to.
        jumps: list[int] = []  # The positions of those through a table that has not been read.
        tables: dict[int, int] = {}  # Their starts and ends.
        position = start
        is_after_end = False
        for instruction in self.machine.sweep(start, end):
            address, size, mnemonic, operands, flow, target, cases = instruction
            if is_after_end and flow is not Flow.PADDING:
                if jumps and address > reach:
                    reach = max([reach, *self._cases(body, jumps, end, tables)])
                    jumps.clear()
                if address > reach and self._ends_before(instruction, body):
                    break
            if address in tables:
                break
            position = address + size
            if flow is Flow.PADDING:
                if address == reach and (mnemonic, operands) == ("nop", ""):  # As at O0.
                    is_after_end = False
                body += [instruction] if mnemonic == "int3" else []
                continue
            if flow is Flow.JUMP and target is None and not cases:
                jumps.append(len(body))
            elif flow in (Flow.BRANCH, Flow.JUMP) and target and reach < target < end:
                leaves = flow is Flow.JUMP and self._is_tail_call(instruction, body)
                reach = reach if leaves else target
            reach = max([reach, *cases])
            body.append(instruction)
            is_after_end = flow >= Flow.JUMP or flow is Flow.CALL
        body = [x for x in body if x.flow is not Flow.PADDING]
        addresses = self.tracer.trace(body).addresses if body else set()
        while position in tables:
            position = tables[position]
        return _Piece(start, position & self.mask, body, addresses)

    def _ends_before(self, following: Instruction, body: Sequence[Instruction]) -> bool:
        """After a call, a return or a jump that no branch passes."""
        last = body[-1]
        if last.flow is not Flow.CALL:
            return True
        if following.address in self.likely:
            return True
        if last.target is None or following.flow is Flow.TRAP:
            return False
        origin, slot = self.tracer.callee(last.target)
        name = "" if origin == ADDRESS else self.image.imports.get(slot, "")
        return last.target in self.never_return or bool(_NEVER_RETURNS.fullmatch(name))

    def _is_tail_call(self, jump: Instruction, before: Sequence[Instruction]) -> bool:
        assert jump.target is not None
        if any(map(self.machine.is_epilogue, before[-1:])) or not before:
            return True
        has_frame = any(map(self.machine.is_prologue, before[:8]))
        if has_frame and not any(map(self.machine.is_epilogue, before[-6:])):
            return False
        following = self.machine.skip_padding(jump.address + jump.size, jump.target)
        if following & self.mask == jump.target & self.mask:  # A function would fall through.
            return True
        first = next(self.machine.sweep(jump.target, jump.target + 16), None)
        return jump.target in self.likely or bool(first and self.machine.is_prologue(first))

    def _cases(
        self, body: Sequence[Instruction], jumps: Sequence[int], end: int, tables: dict[int, int]
    ) -> Iterator[int]:
        switches = self.tracer.trace(body).switches
        for number in jumps:
            if switch := switches.get(body[number].address):
                extends = any("sxt" in x.operands for x in body[max(0, number - 3) : number])
                cases = list(self._entries(switch, extends, range(body[0].address, end)))
                tables[switch.table] = switch.table + max(1, len(cases) * switch.entry_size)
                yield from cases

    def _entries(self, switch: Switch, is_signed: bool, inside: range) -> Iterator[int]:
        """AArch64's narrow entries count instructions."""
        table, size, anchor, bound = switch
        is_narrow = size < 4
        is_signed = is_signed if is_narrow else bool(anchor)
        count = _MOST_CASES if bound is None or bound < 2 else min(_MOST_CASES, bound + 1)
        for address in range(table, table + count * size, size):
            entry = self.image.pointers.get(address, self.image.number(address, size, is_signed))
            if (case := anchor + entry * (4 if is_narrow else 1)) not in inside:
                return
            yield case


def _merged(pieces: Iterator[_Piece]) -> list[_Piece]:
    """A piece that branches into the middle of an earlier one is a part of it."""
    merged: list[_Piece] = []
    for piece in pieces:
        targets = [x.target for x in piece.body if x.target and x.flow is not Flow.CALL]
        earlier = [x for x in targets if merged and merged[0].start < x < piece.start]
        starts = {x.start for x in merged} if earlier else set()
        inner = [x for x in earlier if x not in starts] if piece.is_valid else []
        while inner and merged and piece.start > min(inner):
            piece = merged.pop().joined(piece)
        merged.append(piece)
    return merged
