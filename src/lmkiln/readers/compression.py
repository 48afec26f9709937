"""Opens a source as its uncompressed bytes. Its content tells the compression, never its name."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

from lmkiln.readers.formats.table import FORMATS
from lmkiln.readers.sources.source import Source

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What reading a damaged or cut stream raises. gzip, bz2 and Arrow raise OSError.
READ_ERRORS = EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError
HEAD = 2**13  # Bytes, by which a format is recognised.

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
}


def peek(source: Source) -> tuple[str | None, bytes]:
    """Its compression, and its first uncompressed bytes."""
    with source.open() as stream:
        head = stream.read(HEAD)
    found = next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)
    if not found or FORMATS["tfrecord"].recognises(head):  # That begins with any length.
        return None, head
    if found == "zlib" and not _inflates(head):
        return None, head
    with probe(source, found) as stream:
        return found, stream.read(HEAD)


def _inflates(head: bytes) -> bool:
    """zlib's magic number is two bytes, which can also begin a text ("x^") or an array of ids."""
    inflater = zlib.decompressobj()
    try:
        inflated = inflater.decompress(head, len(head))
    except zlib.error:
        return False
    return inflater.eof or len(inflated) >= max(256, len(head) // 2) or head[1] == 0x9C


@contextmanager
def open_bytes(source: Source, compression: str | None) -> Iterator[BinaryIO]:
    with source.open() as raw:
        if compression is None:
            yield raw
            return
        with _OPENERS[compression](raw) as stream:
            yield stream


def unreadable(error: BaseException) -> str:
    """The reason to give for one of `READ_ERRORS`."""
    if isinstance(error, OSError) and error.errno:  # The system's fault, which is never skipped.
        raise error
    return f"the compressed data is cut short or damaged ({error})."


def probe(source: Source, compression: str | None) -> BinaryIO:
    """Ends quietly at any damage. The reader proper reports that, with its location."""
    return io.BufferedReader(_Probe(source, compression))


class _Probe(io.RawIOBase):
    def __init__(self, source: Source, compression: str | None) -> None:
        self._stack = ExitStack()
        self._stream: Any = self._stack.enter_context(open_bytes(source, compression))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto1(buffer)) if self._stream else 0
        except READ_ERRORS as error:
            unreadable(error)
            self._stream = None
            return 0

    def close(self) -> None:
        self._stack.close()
        super().close()


def _open_zlib(raw: BinaryIO) -> BinaryIO:
    """The standard library has no file class for a bare zlib stream. Arrow's gzip reads one."""
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(raw, "gzip"))


_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    # Public dumps are packed with --long=31, which zstd reads only on request.
    "zstd": lambda raw: zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zlib": _open_zlib,
}
