"""Static libraries, in the ar format of GNU, of BSD and of Windows."""

import re
from collections.abc import Iterator

from lmkiln.errors import UserError

_MAGIC, _THIN_MAGIC = b"!<arch>\n", b"!<thin>\n"

_HEADER = re.compile(rb"(?s)(.{16}).{32}(?=.{10}`\n)(\d+) *`\n")


def is_archive(head: bytes) -> bool:
    return head.startswith((_MAGIC, _THIN_MAGIC))


def members(content: bytes, where: str) -> Iterator[tuple[str, bytes]]:
    """The name and content of each member."""
    if content.startswith(_THIN_MAGIC):
        raise UserError(f"{where}: a thin archive, which holds no code. Name its object files.")
    start = len(_MAGIC)
    long_names = b""
    while start < len(content):
        header = _HEADER.match(content, start)
        if not header or (end := header.end() + int(header[2])) > len(content):
            raise UserError(f"{where}: a damaged or cut-off archive, from byte {start:,} on.")
        name = header[1].rstrip()
        body = content[header.end() : end]
        start = end + end % 2  # Members begin at even offsets.
        if name == b"//":
            long_names = body
        elif offset := re.fullmatch(rb"/(\d+)", name):
            name = re.split(rb"[\n\0]", long_names[int(offset[1]) :], maxsplit=1)[0]
        elif length := re.fullmatch(rb"#1/(\d+)", name):
            name, body = body[: int(length[1])], body[int(length[1]) :]
        yield name.rstrip(b"/\0").decode(errors="backslashreplace"), body
