"""Opens a file as text, and says where it is if the file is not text."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from lmkiln.errors import UserError

# UTF-32's marks come first, because one of them starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PROBE_BYTES = 8192


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Decodes UTF-8, or what a byte order mark names. Every kind of line end reads as "\\n"."""
    try:
        encoding = _encoding(path)
        with path.open(encoding=encoding) as stream:
            yield stream
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path}, line {_first_bad_line(path, encoding)}: not valid {error.encoding.upper()}. "
            "Save the file as UTF-8."
        ) from error


def _encoding(path: Path) -> str:
    with path.open("rb") as stream:
        head = stream.read(_PROBE_BYTES)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        raise UserError(
            f"{path}: not UTF-8 text (it holds zero bytes). Leave it out, or save it as UTF-8."
        )
    return "utf-8-sig"


def _first_bad_line(path: Path, encoding: str) -> int:
    bad = "\udc80"  # No valid text decodes to a surrogate.
    codecs.register_error("lmkiln.mark", lambda error: (bad, getattr(error, "end")))  # noqa: B009
    line = 1
    with path.open(encoding=encoding, errors="lmkiln.mark") as stream:
        while block := stream.read(_PROBE_BYTES):
            before, found, _ = block.partition(bad)
            line += before.count("\n")
            if found:
                break
    return line
