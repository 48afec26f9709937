"""Finds what a download leaves beside the data: archives once unpacked, and parts of pages."""

import os
import re
from collections.abc import Collection, Sequence

from lmkiln.readers.compression import peek, probe
from lmkiln.readers.formats import sheets
from lmkiln.readers.sources import kinds
from lmkiln.readers.sources.source import Source

_BLOCK = 2**20
# What browsers add to a page's name, by language, for the folder of its scripts and styles.
_PAGE_FOLDER = re.compile(
    r"(_files|\.files|-Dateien|_fichiers|_archivos|_arquivos|_bestanden|_file|_pliki|-filer)/"
)


def parts_of_pages(names: Collection[str]) -> set[str]:
    return {
        name
        for name in names
        for end in _PAGE_FOLDER.finditer(name)
        if any(name[: end.start()] + suffix in names for suffix in (".html", ".htm"))
    }


def packed_copies(found: Sequence[Source], listed: Collection[Source]) -> set[Source]:
    """The members of archives, and the compressed files, that are also there unpacked.

    `listed` are the folder's own files, and `found` has the members too.
    """
    own = {file.name for file in listed}
    loose = {x.name: x for x in found if _file_name(x) in own}
    members = [file for file in found if file.name not in loose]
    twins = {(end, x.size): x for x in loose.values() if members for end in _endings(x.name)}
    pairs = []
    for member in members:
        keys = ((end, member.size) for end in _endings(member.name))
        if twin := next(filter(None, map(twins.get, keys)), None):
            pairs.append((member, twin))
    for name in filter(kinds.is_compressed_name, loose):
        if twin := loose.get(os.path.splitext(name)[0]):
            pairs.append((loose[name], twin))
    return {packed for packed, twin in pairs if _are_same(packed, twin)}


def _file_name(source: Source) -> str:
    """That of a sheet is its workbook's."""
    return source.name.rpartition("/")[0] if source.format == sheets.FORMAT else source.name


def _endings(name: str) -> list[str]:
    """The longest first. An archive may have been unpacked into a folder of any name."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _are_same(first: Source, second: Source) -> bool:
    with probe(first, peek(first)[0]) as one, probe(second, peek(second)[0]) as other:
        while block := one.read(_BLOCK):
            if block != other.read(_BLOCK):
                return False
        return not other.read(1)
