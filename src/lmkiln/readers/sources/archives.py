"""zip and tar archives, and the formats that are zip archives inside."""

import posixpath
import re
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from lmkiln.readers.compression import READ_ERRORS, open_bytes, peek
from lmkiln.readers.formats.table import suffix_of
from lmkiln.readers.sources.kinds import is_media
from lmkiln.readers.sources.outputs import OUTPUT_MARKER
from lmkiln.readers.sources.source import Source
from lmkiln.readers.sources.unpacking import Allowance, DamageError, Members

_BLOCK, _LARGEST_TAR_HEADER = 2**20, 2**24
_ZIP_ERRORS = zipfile.BadZipFile, NotImplementedError, ValueError, *READ_ERRORS
_IS_UTF8 = 0x800  # A flag of a zip's member.
# In GBK, Big5 and Shift-JIS, a character's second byte may be that of a backslash.
_PAIR_OR_BACKSLASH = re.compile(rb"(?s)([\x81-\xfe].)|\\")
_BY_SUFFIX = {
    **dict.fromkeys([".zip", ".npz"], "zip"),
    **dict.fromkeys([".tar", ".tgz", ".tbz2", ".txz"], "tar"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
}
_BY_MEMBER = {
    "xl/workbook.xml": "xlsx",
    "word/document.xml": "docx",
    "META-INF/container.xml": "epub",
}
# Other office files, Java's and Python's packages, and what torch.save writes.
_NO_ARCHIVE = re.compile(
    r"\[Content_Types\]\.xml|mimetype|META-INF/MANIFEST\.MF|[^/]*\.dist-info/WHEEL|[^/]*/data\.pkl"
)


def is_container_name(name: str) -> bool:
    return suffix_of(name) in (*_BY_SUFFIX, ".xls")


def container_kind(source: Source) -> str | None:
    """zip, tar, xlsx, xls, docx or epub. Its content tells, or its name if it is damaged."""
    packing, head = peek(source)
    suffix = suffix_of(source.name)
    if head[257:262] == b"ustar" and b"\0" in head[:512]:
        return "tar"
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return "xls" if suffix in (".xls", ".xlsx", "") else None
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with suppress(*_ZIP_ERRORS), open_bytes(source, packing) as stream:
            names = zipfile.ZipFile(stream).namelist()
            known = next((_BY_MEMBER[name] for name in names if name in _BY_MEMBER), None)
            return known or (None if any(map(_NO_ARCHIVE.fullmatch, names)) else "zip")
        return _BY_SUFFIX.get(suffix or ".zip")
    return "tar" if _BY_SUFFIX.get(suffix) == "tar" and b"\0" in head else None


def zip_members(source: Source, allowance: Allowance) -> Members:
    with _damage(), open_bytes(source, peek(source)[0]) as raw, zipfile.ZipFile(raw) as archive:
        # A link's content is the name of its target.
        entries = [x for x in archive.infolist() if not stat.S_ISLNK(x.external_attr >> 16)]
        entries = [entry for entry in entries if _counts(entry.filename, entry.file_size)]
        allowance.spend(sum(entry.file_size for entry in entries), len(entries))
        for entry in entries:
            if entry.flag_bits & 1:
                raise DamageError(f"{entry.filename} in it has a password. Unpack it first.")
            with archive.open(entry) as member:
                # zipfile bounds what one read gives only for these two methods.
                is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                size = member.MIN_READ_SIZE = _BLOCK if is_bounded else 128  # type: ignore[attr-defined]
                yield _name(_zip_name(entry)), _blocks(entry.filename, member, size)


def tar_members(source: Source, allowance: Allowance) -> Members:
    with _damage(), open_bytes(source, peek(source)[0]) as raw:
        with tarfile.open(fileobj=_ShortReads(raw), mode="r:", encoding="utf-8") as archive:  # type: ignore[call-overload]
            while entry := archive.next():
                archive.members.clear()  # It would keep every header.
                allowance.spend(entry.size)
                if entry.isfile() and _counts(entry.name, entry.size):
                    member = archive.extractfile(entry)
                    yield _name(entry.name), _blocks(entry.name, member, _BLOCK)
        # tarfile stops quietly at a cut or a bad header. A whole archive ends with zeros.
        end = raw.read(_BLOCK)
        if not end or any(end[:512]):
            raise EOFError("its last files are missing")
        while end:  # A compressed stream's checksum comes last.
            allowance.spend(len(end), members=0)
            end = raw.read(_BLOCK)


def _counts(name: str, size: int) -> bool:
    return size > 0 or posixpath.basename(name) == OUTPUT_MARKER


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Bytes that are not UTF-8 are escaped, as in a file's name. Windows may separate with \\."""
    if entry.flag_bits & _IS_UTF8:
        return entry.filename.replace("\\", "/")
    stored = entry.orig_filename.encode("cp437")
    separated = _PAIR_OR_BACKSLASH.sub(lambda found: found[1] or b"/", stored)
    return separated.decode(errors="surrogateescape")


def _name(stored: str) -> str:
    """As it would be in a folder that the archive is unpacked into."""
    return posixpath.normpath("/" + stored).lstrip("/")


def _blocks(name: str, member: Any, size: int) -> Iterator[bytes]:
    """A picture or the like is only counted, so it needs no bytes."""
    with _damage():
        while not is_media(name) and (block := member.read(size)):
            yield block


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, RecursionError, *_ZIP_ERRORS) as error:
        if isinstance(error, NotImplementedError):  # Windows packs large folders with Deflate64.
            raise DamageError(f"{error}. Unpack it first.") from error
        raise DamageError(f"the archive is cut short or damaged ({error}).") from error


class _ShortReads:
    """tarfile reads a long name into memory whole, whatever length its header claims."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_TAR_HEADER:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        return self._stream.read(size)
