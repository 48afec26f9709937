"""Turns a file's bytes into text. Bytes that do not decode become a mark, for readers to report."""

import codecs
import io
import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import BinaryIO, TextIO

from lmkiln.errors import UserError

BAD_BYTE = "\udc80"  # No valid text decodes to a surrogate.
_MARKING = "lmkiln.mark"
codecs.register_error(_MARKING, lambda error: (BAD_BYTE, getattr(error, "end")))  # noqa: B009

_BLOCK, _CONTEXT, _SAMPLE = 2**16, 32, 2**13  # Bytes.
# A zero byte is how UTF-16 leaves ASCII, and this escape is how ISO 2022 does.
_OUTSIDE_ASCII = re.compile(rb"[\0\x80-\xff]|\x1b\$")
_LONG_ASCII = re.compile(
    rb"(?<=[\t-\r -~]{%d})(?:[\t-\r -~]{4})+(?=[\t-\r -~]{%d})" % (_CONTEXT, _CONTEXT)
)
# A sample may fit these, where the rest of the file needs their supersets.
_SUPERSETS = {
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "tis-620": "cp874",
    "euc_kr": "cp949",
    "shift_jis_2004": "cp932",
}
_CODECS = {"ascii": "utf-8", "big5hkscs": "cp950", **_SUPERSETS}
_DECLARATION = re.compile(rb"(?i)<!--|-->|<(?:meta|\?xml)\b[^<>]*(?:charset|encoding)\s*=[^<>]*>")


def detect_encoding(stream: BinaryIO, page: bytes = b"") -> str | None:
    """None if it is not text. `page` is the beginning of a web page, which may declare it."""
    import chardet

    sample = _sample(stream)
    can_declare = sample and not page.startswith(codecs.BOM_UTF8)
    tags = b"".join(_DECLARATION.findall(page)) if can_declare else b""
    declared = tags if b"=" in tags else b""
    found = chardet.detect(
        declared + sample,
        max_bytes=_SAMPLE,
        compat_names=False,
        exclude_encodings=None if declared else _SUPERSETS,
    )["encoding"]
    return found and _CODECS.get(found, found)


def _sample(stream: BinaryIO) -> bytes:
    """The first bytes outside ASCII, with too little around them to outweigh them.

    It is empty if there are none.
    """
    before = b""
    while block := stream.read(_BLOCK):
        data = before + block
        is_plain = data.isascii() and b"\0" not in data and b"\x1b" not in data
        if not is_plain and (first := _OUTSIDE_ASCII.search(data)):
            start = max(0, first.start() - _CONTEXT) // 4 * 4  # UTF-32 stays aligned.
            # chardet takes whatever begins with "BM" for a bitmap, "BMW’s" too.
            lead = b"\n" * 4 if first.start() and first[0] != b"\0" else b""
            return lead + _LONG_ASCII.sub(b"", (data[start:] + stream.read(_BLOCK))[:_BLOCK])
        before = data[-_CONTEXT:]
    return b""


def choose_encoding(
    name: str, stream: BinaryIO, choices: Sequence[str], page: bytes = b""
) -> str | None:
    """A bare --encoding is for the files that need it: those that are Unicode stay so."""
    named, by_pattern = named_encoding(name, choices)
    if named and by_pattern and named not in ("utf-16", "utf-32"):
        return named
    found = detect_encoding(stream, page)
    if not named or (found and is_unicode(found) and (found != "utf-8" or not is_wide(named))):
        return found
    return f"{named}-le" if named in ("utf-16", "utf-32") else named  # It has no byte order mark.


def is_unicode(encoding: str) -> bool:
    return encoding.startswith("utf-")


def is_wide(encoding: str) -> bool:
    return encoding.startswith(("utf-16", "utf-32"))


def named_encoding(name: str, choices: Sequence[str]) -> tuple[str | None, bool]:
    """What --encoding gives the file `name`, and whether it does so by a pattern."""
    found: tuple[str | None, bool] = None, False
    for choice in choices:
        pattern, _, codec = choice.rpartition("=")
        try:
            b"\0\0\0\0".decode(
                codec, _MARKING
            )  # Unlike a lookup, this refuses "base64" and "idna".
        except (LookupError, ValueError) as error:
            raise UserError(
                f"--encoding {choice}: no such encoding. Try utf-8, gb18030, big5, shift_jis, "
                "euc_kr, cp1252, utf-16-le or another of Python's codecs."
            ) from error
        path = PurePath(os.path.abspath(name))
        if pattern and (path.name == pattern or path.match(pattern)):
            found = codecs.lookup(codec).name, True
        elif not pattern and not found[1]:
            found = codecs.lookup(codec).name, False
    return found


def as_text(stream: BinaryIO, encoding: str, newline: str | None = None) -> TextIO:
    """By default, every kind of line end reads as "\\n"."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    return io.TextIOWrapper(stream, codec, _MARKING, newline)


def decode(data: bytes, encoding: str) -> str:
    return data.decode(encoding, _MARKING)


def not_valid(encoding: str) -> str:
    name = encoding.removesuffix("-sig").upper()
    return f"not valid {name}. If the file has another encoding, pass --encoding."
