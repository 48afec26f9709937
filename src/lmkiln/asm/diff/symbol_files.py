"""Recovered names, as a file for Ghidra's ImportSymbolsScript or as a radare2 script."""

import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lmkiln.access import as_private_as
from lmkiln.asm.diff.bodies import Body
from lmkiln.asm.formats.parser import is_binary, parse
from lmkiln.asm.function import Function
from lmkiln.errors import UserError
from lmkiln.files import explaining_writes, write_text
from lmkiln.readers.sources.source import Source, origins
from lmkiln.terminal import say

_ELF_OBJECT, _ELF_LOAD = 1, 1
_ELF_POSITION_INDEPENDENT = 3
_LONGEST_NAME = 1900  # With an address added, within the 2,000 characters that Ghidra takes.


def write_symbol_files(
    files: Sequence[Source],
    bodies: Sequence[Body],
    names: Mapping[Function, str],
    paths: Mapping[str, Path],
) -> None:
    """`bodies` are those of the `files`, and `names` are for functions of one of them.

    Nothing that exists is changed.
    """
    owners = {function.file for function in names}
    binary = next((file for file in files if {file.name} == owners), None)
    if binary is None or (base := _ghidra_base(binary)) is None:
        raise UserError(
            f"--{min(paths)}: the names are for {', '.join(sorted(owners)[:3])}. They can be "
            "written only for one executable or shared library, so name that alone."
        )
    by_address = dict(sorted((function.address, name) for function, name in names.items()))
    own = [body for body in bodies if body.function.file == binary.name]
    texts = {
        "ghidra": "".join(_ghidra_lines(by_address, own, base)),
        "radare2": "".join(_radare2_lines(by_address, own)),
    }
    if len({os.path.realpath(path) for path in paths.values()}) < len(paths):
        raise UserError("--ghidra and --radare2 name one file. Give each its own.")
    for program, path in paths.items():
        if os.path.lexists(path) and not _holds(path, texts[program]):
            raise UserError(f"--{program} {path}: already exists. Remove it, or name another file.")
    for program, path in paths.items():
        with explaining_writes(path, f"Run it again, or choose another --{program}."):
            if not path.parent.is_dir():
                raise UserError(f"--{program} {path}: there is no folder {path.parent}.")
            with as_private_as(origins([binary]), path):
                write_text(path, texts[program])
        say(f"{path} has {len(names):,} name(s) for {binary}.")


def _holds(path: Path, text: str) -> bool:
    """Whether writing `text` there would lose nothing."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > 2 * len(text):
        return False
    return path.read_text("utf-8", "replace") in ("", text)


def _ghidra_lines(names: Mapping[int, str], bodies: Sequence[Body], base: int) -> Iterator[str]:
    """The script splits each line at white space, and knows no comments."""
    for address, name in _spelt(names, bodies, r"[^!-~]"):
        yield f"{name} {base + address:#x} f\n"


def _radare2_lines(names: Mapping[int, str], bodies: Sequence[Body]) -> Iterator[str]:
    """Most punctuation means something to radare2's shell, so a name keeps only `_` and `.`.

    It refuses a register's name, such as `pc`, unless that has a prefix. All flags come first,
    since `af` follows a tail call into any function that has none.
    """
    for body in bodies:
        if body.is_thumb is not None:  # A mode holds until the next, so each function needs one.
            yield f"ahb {16 if body.is_thumb else 32} @ {body.function.address:#x}\n"
    spelt = list(_spelt(names, bodies, r"[^A-Za-z0-9_.]"))
    for address, name in spelt:
        yield f"f sym.{name} @ {address:#x}\n"
    for address, name in spelt:
        yield f"af @ {address:#x}\nafn sym.{name} {address:#x}\n"


def _spelt(
    names: Mapping[int, str], bodies: Sequence[Body], forbidden: str
) -> Iterator[tuple[int, str]]:
    """With `_` for what is forbidden. A name that the binary has already gains its address."""
    used = {re.sub(forbidden, "_", body.function.name) for body in bodies if body.is_named}
    for address, name in names.items():
        name = re.sub(forbidden, "_", name[:_LONGEST_NAME]) or "_"
        while name in used:
            name += f"_{address:x}"
        used.add(name)
        yield address, name


def _ghidra_base(binary: Source) -> int | None:
    """What Ghidra adds to an address by default, as in its ElfLoaderOptionsFactory.

    None for an object file, whose addresses are relative to its sections.
    """
    with binary.open() as stream:
        header = stream.read(64)
        if not header.startswith(b"\x7fELF"):
            content = header + stream.read()
            return None if is_binary(content) and parse(content, binary.name).is_object else 0
        is_64_bit, order = header[4] == 2, "<" if header[5] == 1 else ">"
        layout = "16xH14xQ14xHH" if is_64_bit else "16xH10xI10xHH"
        kind, table, size, count = struct.unpack_from(order + layout, header)
        if kind != _ELF_POSITION_INDEPENDENT:
            return None if kind == _ELF_OBJECT else 0
        stream.seek(table)
        segment = struct.Struct(order + ("I12xQ" if is_64_bit else "I4xI"))  # Its type and address.
        segments = [segment.unpack_from(stream.read(size)) for _ in range(count)]
    if (_ELF_LOAD, 0) not in segments:  # It was linked at an address of its own.
        return 0
    return 0x100000 if is_64_bit else 0x10000
