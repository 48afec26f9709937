"""From files and folders to their functions."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from lmkiln.asm.dataflow import Tracer
from lmkiln.asm.formats import archive, macho
from lmkiln.asm.formats.parser import is_binary, parse
from lmkiln.asm.function import FEWEST_INSTRUCTIONS, Function
from lmkiln.asm.listing import is_listing, read_listing
from lmkiln.asm.machines.table import MACHINES
from lmkiln.asm.program import Disassembled, functions_of
from lmkiln.cache import cache_folder, fingerprint, keep
from lmkiln.config.reading import Reading
from lmkiln.config.values import Count, check, setting
from lmkiln.errors import MissingExtraError, UserError
from lmkiln.readers.sources.discovery import find_sources
from lmkiln.readers.sources.inputs import Data, Inputs, describe, inputs_of
from lmkiln.readers.sources.source import Source, fingerprints
from lmkiln.terminal import say, warn

_FOREIGN = {
    rb"MZ": "a DOS program",
    rb"\xca\xfe\xba\xbe": "a Java class",
    rb"BC\xc0\xde|\xde\xc0\x17\x0b": "LLVM bitcode",
    rb"\0asm": "WebAssembly",
    rb"\xfe\xed\xfa[\xce\xcf]": "Mach-O for PowerPC",
}
_READABLE = "ELF, PE or Mach-O file, static archive or UniASM listing"
_CACHED_BYTES = 2**16  # A smaller binary is read again more quickly than it is kept.

# A file's functions, how many were left out for each reason, and remarks on unreadable code.
_Found = tuple[list[Function], dict[str, int], list[tuple[str, str]]]
Visit = Callable[[Tracer, Sequence[Disassembled]], None]


def holds_code(file: Source) -> bool:
    head = _head(file)
    return (
        is_binary(head) or archive.is_archive(head) or macho.is_universal(head) or is_listing(head)
    )


def code_files(data: Data, reading: Reading) -> list[Source]:
    """A folder may hold other files too. One that is named must be a binary or a listing."""
    inputs = inputs_of(data)
    found = [x for x in find_sources(inputs, reading, "code") if x.is_named or holds_code(x)]
    if not found:
        raise UserError(f"{describe(inputs)}: holds no {_READABLE}.")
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

    def read(self, file: Source, visit: Visit | None = None) -> list[Function] | None:
        """None if the file is bad, and is skipped.

        `visit` is given the functions of each binary in it with their code, which is never cached.
        """
        try:
            if is_listing(_head(file)):
                return list(read_listing(file))
            found = self._disassemble(file, visit) if visit else self._cached(file)
        except UserError as error:
            if not self.skip_bad or isinstance(error, MissingExtraError):
                raise
            warn(f"{error} All of {file.base_name} is skipped.")
            return None
        functions, counts, remarks = found
        self._counts.update(counts)
        if not (functions or counts or remarks):
            remarks = [("", "has no code")]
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
        key = fingerprint(["features", *fingerprints([file]), self.min_instructions])
        kept = cache_folder(key) / "functions.msgpack"
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode(kept.read_bytes(), type=_Found)
        found = self._disassemble(file)
        keep(kept, msgspec.msgpack.encode(found))
        return found

    def _disassemble(self, file: Source, visit: Visit | None = None) -> _Found:
        """A function's `file` is only what follows the path."""
        functions = []
        counts = Counter[str]()
        binaries = list(_binaries_in("", _content_of(file), file.name))
        remarks = [(x, f"is {kind}") for x, content in binaries for kind in _kinds(content)]
        images = [
            (x, parse(content, f"{file}{x}")) for x, content in binaries if is_binary(content)
        ]
        defined = {symbol.name for _, image in images for symbol in image.symbols}
        for member, image in images:
            # What another member defines is the library's own, and its name must not be evidence.
            imports = image.imports
            image.imports = {at: "" if x in defined else x for at, x in imports.items()}
            remarks += [(member, image.remark)] if image.remark else []
            tracer = Tracer(MACHINES[image.architecture](image))
            kept = []
            for found in functions_of(tracer, member, keeps_code=visit is not None):
                if found.function is None or found.instructions < self.min_instructions:
                    counts["invalid" if found.function is None else "short"] += 1
                else:
                    functions.append(found.function)
                    kept.append(found)
            if visit:
                image.imports = imports
                visit(tracer, kept)
        return functions, counts, remarks


def _content_of(file: Source) -> bytes:
    if not holds_code(file):
        what = "".join(f"{kind}, " for kind in _kinds(_head(file)))
        raise UserError(f"{file}: {what}not an {_READABLE}.")
    with file.open() as stream:
        return stream.read()


def _binaries_in(member: str, content: bytes, path: str) -> Iterator[tuple[str, bytes]]:
    """A universal file holds one for each architecture, and each of those may be an archive."""
    if macho.is_universal(content) and not member:
        for name, body in macho.slices(content, path):
            yield from _binaries_in(f"({name})", body, path)
    elif archive.is_archive(content):
        for name, body in archive.members(content, f"{path}{member}"):
            yield f"{member}({name})", body
    else:
        yield member, content


def _kinds(head: bytes) -> list[str]:
    """What other kind of code it is, if any."""
    if is_binary(head):
        return []
    return [name for magic, name in _FOREIGN.items() if re.match(magic, head)]


def _head(file: Source) -> bytes:
    with file.open() as stream:
        return stream.read(256)
