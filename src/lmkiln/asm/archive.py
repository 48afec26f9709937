"""Static libraries, in the ar format of GNU and of BSD."""

import re
from collections.abc import Iterator

from lmkiln.errors import UserError

MAGIC, THIN_MAGIC = b"!<arch>\n", b"!<thin>\n"

_HEADER = re.compile(rb"(?s)(.{16}).{32}(?=.{10}`\n)(\d+) *`\n")


def members(content: bytes, place: str) -> Iterator[tuple[str, bytes]]:
    """The name and content of each."""
    if content.startswith(THIN_MAGIC):
        raise UserError(f"{place}: a thin archive, which holds no code. Name its object files.")
    start, long_names = len(MAGIC), b""
    while start < len(content):
        header = _HEADER.match(content, start)
        if not header or (end := header.end() + int(header[2])) > len(content):
            raise UserError(f"{place}: a damaged or cut-off archive, from byte {start:,} on.")
        name, body, start = header[1].rstrip(), content[header.end() : end], end + end % 2
        if name == b"//":
            long_names = body
        elif offset := re.fullmatch(rb"/(\d+)", name):
            name = long_names[int(offset[1]) :].partition(b"\n")[0]
        elif length := re.fullmatch(rb"#1/(\d+)", name):
            name, body = body[: int(length[1])], body[int(length[1]) :]
        yield name.rstrip(b"/\0").decode(errors="backslashreplace"), body
