"""From files and folders to their functions."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from lmkiln.asm import archive, elf
from lmkiln.asm.disassembly import instructions
from lmkiln.asm.function import FEWEST_INSTRUCTIONS, Function
from lmkiln.asm.listing import is_listing, read_listing
from lmkiln.asm.tokens import normalise
from lmkiln.cache import cache_folder, content_hashes, fingerprint
from lmkiln.errors import MissingExtraError, UserError
from lmkiln.files import atomic
from lmkiln.readers.paths import Data, find_files, names_of
from lmkiln.terminal import say, warn

_FOREIGN = {
    rb"MZ": "a Windows (PE) binary",
    rb"[\xce\xcf]\xfa\xed\xfe|\xca\xfe\xba\xbe": "a macOS (Mach-O) binary or a Java class",
    rb"BC\xc0\xde": "LLVM bitcode",
}
_CACHED_BYTES = 2**16  # A smaller binary is read again more quickly than it is kept.

_Found = tuple[list[Function], dict[str, int]]  # With how many were left out, by the reason.


def holds_code(path: Path) -> bool:
    head = _head(path)
    return head.startswith((elf.MAGIC, archive.MAGIC, archive.THIN_MAGIC)) or is_listing(head)


def code_files(data: Data) -> list[Path]:
    """A folder may hold other files too. One that is named must be a binary or a listing."""
    files, named = find_files(data), {Path(name).expanduser() for name in names_of(data)}
    found = [path for path in files if path in named or holds_code(path)]
    if not found:
        raise UserError(
            f"{', '.join(names_of(data))}: holds no x86-64 ELF file, archive or UniASM listing."
        )
    return found


@dataclass
class Extractor:
    min_instructions: int = FEWEST_INSTRUCTIONS
    skip_bad: bool = False
    _counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        if self.min_instructions < 1:
            raise UserError(f"--min-instructions: expected 1 or more, not {self.min_instructions}.")

    def functions(self, data: Data) -> Iterator[Function]:
        """Of all the files. It is an error if there are none."""
        found = 0
        for path in code_files(data):
            found += len(functions := self.read(path))
            yield from functions
        if not found:
            raise self.nothing_in(data)
        self.tell_losses()

    def read(self, path: Path) -> list[Function]:
        try:
            if is_listing(_head(path)):
                return list(read_listing(path))
            functions, counts = self._cached(path)
        except UserError as error:
            if not self.skip_bad or isinstance(error, MissingExtraError):
                raise
            warn(f"Skipped {error}")
            return []
        self._counts.update(counts)
        return [function._replace(file=f"{path}{function.file}") for function in functions]

    def nothing_in(self, data: Data) -> UserError:
        cause = self._losses() or "There is no code with a symbol or an entry in an unwind table."
        return UserError(f"{', '.join(names_of(data))}: found no functions. {cause}")

    def tell_losses(self) -> None:
        if losses := self._losses():
            say(losses)
        self._counts.clear()

    def _losses(self) -> str:
        reasons = {
            "short": f"have under {self.min_instructions} instructions (--min-instructions)",
            "invalid": "hold bytes that are no instruction",
        }
        parts = [f"{n:,} {reasons[why]}" for why in reasons if (n := self._counts[why])]
        return f"Of the functions, {' and '.join(parts)}, and are left out." if parts else ""

    def _cached(self, path: Path) -> _Found:
        if path.stat().st_size < _CACHED_BYTES:
            return self._disassemble(path)
        key = fingerprint(["functions", *content_hashes([path]), self.min_instructions])
        kept = cache_folder(key) / "functions.msgpack"
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.msgpack.decode(kept.read_bytes(), type=_Found)
        found = self._disassemble(path)
        with suppress(OSError):  # It can be read again.
            kept.parent.mkdir(parents=True, exist_ok=True)
            with atomic(kept) as draft:
                draft.write_bytes(msgspec.msgpack.encode(found))
        return found

    def _disassemble(self, path: Path) -> _Found:
        """A function's `file` is only what follows the path."""
        functions, counts = [], Counter[str]()
        for member, content in _objects(path):
            for code in elf.function_code(content, f"{path}{member}"):
                lines = instructions(code.content, code.loaded_at)
                if lines is None or len(lines) < self.min_instructions:
                    counts["invalid" if lines is None else "short"] += 1
                    continue
                text = " ".join(map(normalise, lines))
                functions.append(Function(member, code.name, code.address, text, code.unit))
        return functions, counts


def _objects(path: Path) -> list[tuple[str, bytes]]:
    if not holds_code(path):
        raise _not_elf(str(path), _head(path))
    content = path.read_bytes()
    if content.startswith(elf.MAGIC):
        return [("", content)]
    members = [(f"({name})", body) for name, body in archive.members(content, str(path))]
    objects = [(name, body) for name, body in members if body.startswith(elf.MAGIC)]
    if members and not objects:
        raise _not_elf(f"{path}{members[-1][0]}", members[-1][1])
    return objects


def _not_elf(place: str, head: bytes) -> UserError:
    what = next((f"{name}, " for magic, name in _FOREIGN.items() if re.match(magic, head)), "")
    return UserError(f"{place}: {what}not an x86-64 ELF file, an archive or a UniASM listing.")


def _head(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(256)
