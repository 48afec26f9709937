"""One file's worth of data, wherever it came from."""

import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from lmkiln.cache import content_hashes, fingerprint

PARALLEL = "parallel"  # The format of a file that has one side of a pair on each line.

_BUFFER = 2**16


@dataclass(frozen=True, slots=True)
class Source:
    """Can be opened any number of times, in any process."""

    name: str  # As messages show it. Its suffix may tell the format.
    path: Path  # Holds the bytes: the user's file, or a copy in the cache.
    span: tuple[int, int] | None = None  # Their offset and size, if they are a part of `path`.
    origin: Path | None = None  # The user's file, whose permissions the results inherit.
    digest: str | None = None  # By default a hash of `path`.
    format: str | None = None  # By default it is detected.
    is_named: bool = True  # Otherwise it was found in a folder, a glob or an archive.
    outputs: "Source | None" = None  # The file that is parallel to this one.

    @classmethod
    def of(cls, path: Path, is_named: bool = True) -> "Source":
        return cls(str(path), path, origin=path, is_named=is_named)

    def __str__(self) -> str:
        return self.name

    @property
    def base_name(self) -> str:
        return os.path.basename(self.name)

    @property
    def size(self) -> int:
        return self.span[1] if self.span else self.path.stat().st_size

    def open(self) -> BinaryIO:
        if self.span is None:
            return self.path.open("rb", buffering=_BUFFER)
        return io.BufferedReader(_Span(self.path, *self.span), _BUFFER)


def fingerprints(sources: Sequence[Source]) -> list[str]:
    """Of their contents. That of a member is its archive's, a space and a hash of its name."""
    hashes = iter(content_hashes([source.path for source in sources if not source.digest]))
    own = [source.digest or next(hashes) for source in sources]
    return [
        fingerprint([digest, *fingerprints([source.outputs])]) if source.outputs else digest
        for source, digest in zip(sources, own, strict=True)
    ]


def origins(sources: Iterable[Source]) -> list[Path]:
    files = (file for source in sources for file in (source, source.outputs) if file)
    return list(dict.fromkeys(file.origin for file in files if file.origin))


class _Span(io.RawIOBase):
    def __init__(self, path: Path, start: int, size: int) -> None:
        self._file = path.open("rb", buffering=0)
        self._start, self._size, self._position = start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
