"""Opens a file as its uncompressed bytes. Its content tells the compression, never its name."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".zz", ".zlib", ".deflate"}
# What reading a damaged or cut stream raises. gzip and bz2 raise OSError.
READ_ERRORS = EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError

_BLOCK = 2**16
_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
}


def find_compression(head: bytes) -> str | None:
    found = next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)
    return None if found == "zlib" and not _inflates(head) else found


def _inflates(head: bytes) -> bool:
    """zlib's magic number is two bytes, which can also begin a text ("x^") or an array of ids."""
    inflater = zlib.decompressobj()
    try:
        inflated = inflater.decompress(head, len(head))
    except zlib.error:
        return False
    return inflater.eof or len(inflated) >= max(256, len(head) // 2) or head[1] == 0x9C


@contextmanager
def open_bytes(path: Path, compression: str | None) -> Iterator[BinaryIO]:
    with path.open("rb", buffering=_BLOCK) as raw:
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


class Probe(io.RawIOBase):
    """Ends quietly at any damage. The reader proper reports that, with its location."""

    def __init__(self, path: Path, compression: str | None) -> None:
        self._stack = ExitStack()
        self._stream: Any = self._stack.enter_context(open_bytes(path, compression))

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


class _Inflated(io.RawIOBase):
    """A bare zlib stream, for which the standard library has no file class."""

    def __init__(self, raw: BinaryIO) -> None:
        self._raw, self._inflater = raw, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._inflater.eof:  # Another stream may follow, as in joined files.
                if not (packed := self._inflater.unused_data or self._raw.read(_BLOCK)):
                    return 0
                self._inflater = zlib.decompressobj()
            else:
                packed = self._inflater.unconsumed_tail or self._raw.read(_BLOCK)
            if data := self._inflater.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not packed and not self._inflater.eof:
                raise EOFError("the compressed stream ends early")


_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {
    "gzip": gzip.open,
    # Public dumps are packed with --long=31, which zstd reads only on request.
    "zstd": lambda raw: zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zlib": lambda raw: io.BufferedReader(_Inflated(raw)),
}
