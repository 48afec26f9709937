"""From files and folders to their functions."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from lmkiln.asm import archive, elf
from lmkiln.asm.disassembly import instructions
from lmkiln.asm.function import FEWEST_INSTRUCTIONS, Function
from lmkiln.asm.listing import is_listing, read_listing
from lmkiln.asm.tokens import normalise
from lmkiln.cache import cache_folder, fingerprint, keep
from lmkiln.config.reading import Reading
from lmkiln.config.values import Count, check, setting
from lmkiln.errors import MissingExtraError, UserError
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import Data, Inputs, describe, inputs_of
from lmkiln.readers.sources.source import Source, fingerprints
from lmkiln.terminal import say, warn

_FOREIGN = {
    rb"MZ": "a Windows (PE) binary",
    rb"[\xce\xcf]\xfa\xed\xfe|\xca\xfe\xba\xbe": "a macOS (Mach-O) binary or a Java class",
    rb"BC\xc0\xde": "LLVM bitcode",
}
_CACHED_BYTES = 2**16  # A smaller binary is read again more quickly than it is kept.

# A file's functions, how many were left out for each reason, and remarks on unreadable code.
_Found = tuple[list[Function], dict[str, int], list[tuple[str, str]]]


def holds_code(file: Source) -> bool:
    head = _head(file)
    return head.startswith((elf.MAGIC, archive.MAGIC, archive.THIN_MAGIC)) or is_listing(head)


def code_files(data: Data, reading: Reading) -> list[Source]:
    """A folder may hold other files too. One that is named must be a binary or a listing."""
    inputs = inputs_of(data)
    found = [x for x in find_sources(inputs, reading, "code") if x.is_named or holds_code(x)]
    if not found:
        raise UserError(f"{describe(inputs)}: holds no x86-64 ELF file, archive or UniASM listing.")
    return found


@dataclass
class Extractor:
    min_instructions: Count = setting(
        FEWEST_INSTRUCTIONS, "Shorter functions of a binary are left out.", "min_instructions"
    )
    skip_bad: bool = False
    _counts: Counter[str] = field(default_factory=Counter)
    _remarks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        check(Extractor, {"min_instructions": self.min_instructions})

    def files(self, data: Data) -> list[Source]:
        return code_files(data, Reading(skip_bad=self.skip_bad))

    def functions(self, data: Data) -> Iterator[Function]:
        """Of all the files. It is an error if there are none."""
        inputs, found = inputs_of(data), 0
        for file in self.files(inputs):
            functions = self.read(file) or []
            found += len(functions)
            yield from functions
        if not found:
            raise self.nothing_in(inputs)
        self.tell_losses()

    def read(self, file: Source) -> list[Function] | None:
        """None if the file is bad, and is skipped."""
        try:
            if is_listing(_head(file)):
                return list(read_listing(file))
            functions, counts, remarks = self._cached(file)
        except UserError as error:
            if not self.skip_bad or isinstance(error, MissingExtraError):
                raise
            warn(f"{error} All of {file.base_name} is skipped.")
            return None
        self._counts.update(counts)
        if not (functions or counts or remarks):
            remarks = [("", "has no code with a symbol or an unwind entry")]
        self._remarks += [f"{file}{member}: {remark}." for member, remark in remarks]
        return [function._replace(file=f"{file}{function.file}") for function in functions]

    def nothing_in(self, data: Inputs) -> UserError:
        advice = "--min-instructions lowers that limit." if self._counts["short"] else ""
        causes = filter(None, [self._first_remark(), self._left_out(), advice])
        return UserError(" ".join([f"{describe(data)}: found no functions.", *causes]))

    def tell_losses(self) -> None:
        if remark := self._first_remark():
            warn(remark)
        if left_out := self._left_out():
            say(left_out)
        self._counts.clear()
        self._remarks.clear()

    def _first_remark(self) -> str:
        if len(self._remarks) < 2:
            return "".join(self._remarks)
        return f"{self._remarks[0]} {len(self._remarks) - 1:,} more file(s) were not read in full."

    def _left_out(self) -> str:
        reasons = {
            "short": f"have under {self.min_instructions} instructions",
            "invalid": "hold bytes that are no instruction",
        }
        parts = [f"{n:,} {reasons[why]}" for why in reasons if (n := self._counts[why])]
        return f"Of the functions, {' and '.join(parts)}, and are left out." if parts else ""

    def _cached(self, file: Source) -> _Found:
        if file.size < _CACHED_BYTES:
            return self._disassemble(file)
        key = fingerprint(["functions", *fingerprints([file]), self.min_instructions])
        kept = cache_folder(key) / "functions.msgpack"
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode(kept.read_bytes(), type=_Found)
        found = self._disassemble(file)
        keep(kept, msgspec.msgpack.encode(found))
        return found

    def _disassemble(self, file: Source) -> _Found:
        """A function's `file` is only what follows the path."""
        functions = []
        counts = Counter[str]()
        remarks = []
        for member, content in _objects(file):
            if not content.startswith(elf.MAGIC):
                remarks += [(member, f"is {kind}") for kind in _kinds(content)]
                continue
            found, remark = elf.function_code(content, f"{file}{member}")
            remarks += [(member, remark)] if remark else []
            for code in found:
                lines = instructions(code.content, code.loaded_at)
                if lines is None or len(lines) < self.min_instructions:
                    counts["invalid" if lines is None else "short"] += 1
                    continue
                text = " ".join(map(normalise, lines))
                functions.append(Function(member, code.name, code.address, text, code.unit))
        return functions, counts, remarks


def _objects(file: Source) -> list[tuple[str, bytes]]:
    if not holds_code(file):
        what = "".join(f"{kind}, " for kind in _kinds(_head(file)))
        raise UserError(f"{file}: {what}not an x86-64 ELF file, an archive or a UniASM listing.")
    with file.open() as stream:
        content = stream.read()
    if content.startswith(elf.MAGIC):
        return [("", content)]
    return [(f"({name})", body) for name, body in archive.members(content, file.name)]


def _kinds(head: bytes) -> list[str]:
    """What other kind of code it is, if any."""
    return [name for magic, name in _FOREIGN.items() if re.match(magic, head)]


def _head(file: Source) -> bytes:
    with file.open() as stream:
        return stream.read(256)
