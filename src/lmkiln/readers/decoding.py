"""Turns a file's bytes into text. Bytes that do not decode become a mark, for readers to report."""

import codecs
import io
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from lmkiln.errors import UserError
from lmkiln.readers.encodings import likely_encodings
from lmkiln.terminal import warn

BAD_BYTE = "\udc80"  # No valid text decodes to a surrogate.
_MARKING = "lmkiln.mark"
codecs.register_error(_MARKING, lambda error: (BAD_BYTE, getattr(error, "end")))  # noqa: B009

_MARKED = "utf-8-sig", "utf-16", "utf-32"
_SURE_UTF_8 = 16  # Other encodings do not give this many valid multi-byte characters by chance.


def as_text(stream: BinaryIO, encoding: str) -> TextIO:
    """Every kind of line end reads as "\\n"."""
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, _MARKING)


def decode(data: bytes, encoding: str) -> str:
    return data.decode(encoding, _MARKING)


def not_valid(encoding: str) -> str:
    name = encoding.removesuffix("-sig").upper()
    return f"not valid {name}. If the file has another encoding, pass --encoding."


def named_encoding(path: Path, choices: Sequence[str]) -> tuple[str | None, bool]:
    """What --encoding gives `path`, and whether it does so by a pattern."""
    found: tuple[str | None, bool] = None, False
    for choice in choices:
        pattern, _, name = choice.rpartition("=")
        try:
            b"\0\0\0\0".decode(name, _MARKING)  # Unlike a lookup, this refuses "base64" and "idna".
        except (LookupError, ValueError) as error:
            raise UserError(
                f"--encoding {choice}: no such encoding. Try utf-8, gb18030, big5, shift_jis, "
                "euc_kr, cp1252, utf-16-le or another of Python's codecs."
            ) from error
        if pattern and (path.name == pattern or path.absolute().match(pattern)):
            found = codecs.lookup(name).name, True
        elif not pattern and not found[1]:
            found = codecs.lookup(name).name, False
    return found


def choose_encoding(
    path: Path, head: bytes, scan: Callable[[], BinaryIO], choices: Sequence[str]
) -> str | None:
    """None if the file is not text. `scan` opens it.

    A bare --encoding is for the files that need it: those that are plainly Unicode stay so.
    """
    named, by_pattern = named_encoding(path, choices)
    with scan() as stream:
        likely = likely_encodings(stream)
    if likely and likely[0] in _MARKED:
        return likely[0]
    if named:
        if named in ("utf-16", "utf-32"):  # Without a mark, these would take this machine's order.
            return f"{named}-be" if f"{named}-be" in likely[:1] else f"{named}-le"
        if by_pattern or len(likely) != 1:
            return named
        if likely[0].startswith("utf-16") and not named.startswith("utf-"):
            return likely[0]
        if likely == ["utf-8"]:
            return "utf-8" if _multibyte_characters(scan) >= _SURE_UTF_8 else named
        if decode(head, named) != decode(head, likely[0]):
            warn(
                f"{path} is read as {named}, but looks like {likely[0]}. To name an encoding for "
                "some files alone, pass --encoding PATTERN=NAME."
            )
        return named
    if len(likely) > 1:
        raise UserError(
            f"{path}: its encoding is ambiguous: it could be {' or '.join(likely)}. "
            f"Pass --encoding {likely[0]}, or for this file alone "
            f"--encoding {shlex.quote(f'{path.name}={likely[0]}')}."
        )
    return likely[0] if likely else None


def _multibyte_characters(scan: Callable[[], BinaryIO]) -> int:
    """Counts no further than is needed to be sure of UTF-8."""
    count = 0
    with scan() as stream:
        while count < _SURE_UTF_8 and (block := stream.read(2**16)):
            if not block.isascii():
                text = block.decode(errors="ignore")
                count += len(text) - len(text.encode("ascii", "ignore"))
    return count
