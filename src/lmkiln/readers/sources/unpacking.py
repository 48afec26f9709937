"""Keeps the members of an archive or a workbook end to end, in one file of the cache.

So no name from an archive ever becomes a path, and a compressed tar file is read only once.
"""

import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import msgspec

from lmkiln.cache import cache_folder, fingerprint, writing
from lmkiln.errors import UserError
from lmkiln.files import atomic
from lmkiln.readers.sources.source import Source, fingerprints
from lmkiln.terminal import size_text

# A file may unpack to so many times its size, and these bytes more. Text packs 3 to 20 times.
RATIO, ARCHIVE_BYTES, OFFICE_BYTES = 100, 2**30, 2**27
DEEPEST, MOST_MEMBERS = 4, 2**22

# Each member's name, and its bytes in blocks.
Members = Iterator[tuple[str, Iterable[bytes]]]


class DamageError(Exception):
    """The rest of an archive cannot be read. Its message is the reason."""


@dataclass
class Allowance:
    """What is left for a file and all the archives in it."""

    name: str
    limit: int
    spent: int = 0
    members: int = 0

    @classmethod
    def of(cls, source: Source, is_office: bool = False) -> "Allowance":
        return cls(
            source.name, RATIO * source.size + (OFFICE_BYTES if is_office else ARCHIVE_BYTES)
        )

    def spend(self, size: int, members: int = 1) -> None:
        self.spent += size
        self.members += members
        if self.spent > self.limit:
            raise UserError(
                f"{self.name}: it unpacks to over {size_text(self.limit)}, the limit for a file of "
                "its size. If it really holds that much data, unpack or export it yourself."
            )
        if self.members > MOST_MEMBERS:
            raise UserError(
                f"{self.name}: it has over {MOST_MEMBERS:,} files, the limit for an archive. "
                "Join them into JSON Lines or Parquet."
            )


def check_office_file(source: Source, stream: BinaryIO) -> None:
    """A workbook, a Word document or an e-book is a zip archive, which a library will open."""
    with zipfile.ZipFile(stream) as archive:
        parts = archive.infolist()
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise ValueError("it is compressed in a way that its format does not allow")
    Allowance.of(source, is_office=True).spend(sum(part.file_size for part in parts), len(parts))


class _Index(msgspec.Struct):
    members: list[tuple[bytes, int, int]]  # Each one's name, offset and size.
    size: int
    damage: str | None = None


def unpacked(
    source: Source, members: Callable[[Allowance], Members], allowance: Allowance
) -> tuple[list[Source], str | None]:
    """The members in the order of a folder, and any damage that the rest were lost to."""
    (digest,) = fingerprints([source])
    folder = cache_folder(fingerprint(["unpacked", digest])) / "unpacked"
    if (index := _read_index(folder)) is None:
        shutil.rmtree(folder, ignore_errors=True)
        with writing(folder), atomic(folder) as draft:
            draft.mkdir()
            index = _write(draft, members(replace(allowance)))
    allowance.spend(index.size, len(index.members))
    # As when it is unpacked, a later member replaces one of the same name.
    spans = {
        name.decode(errors="surrogateescape"): (start, size) for name, start, size in index.members
    }
    found = [
        Source(
            name=f"{source}/{name}",
            path=folder / "members.bin",
            span=span,
            origin=source.origin,
            digest=f"{digest} {fingerprint([name])[:16]}",
            is_named=False,
        )
        for name, span in sorted(spans.items(), key=lambda item: item[0].split("/"))
    ]
    return found, index.damage


def _read_index(folder: Path) -> _Index | None:
    with suppress(OSError, msgspec.DecodeError):
        index = msgspec.json.decode((folder / "index.json").read_bytes(), type=_Index)
        if (folder / "members.bin").stat().st_size == index.size:
            return index
    return None


def _write(folder: Path, members: Members) -> _Index:
    index = _Index([], 0)
    with (folder / "members.bin").open("wb") as output:
        try:
            for name, blocks in members:
                start = output.tell()
                output.writelines(blocks)
                stored = name.encode(errors="surrogateescape")
                index.members.append((stored, start, output.tell() - start))
        except DamageError as error:
            index.damage = str(error)
        index.size = output.tell()
    (folder / "index.json").write_bytes(msgspec.json.encode(index))
    return index
