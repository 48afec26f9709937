"""What makes a document or a pair a duplicate, and the cached list of those that are."""

import hashlib
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from lmkiln.cache import cache_folder, writing
from lmkiln.data.dedup.search import find_duplicates
from lmkiln.data.dedup.spool import Spool
from lmkiln.data.split.fingerprints import folded
from lmkiln.files import atomic
from lmkiln.readers.passages import Passage
from lmkiln.readers.rows import Row

# Bytes, without white space. In anything shorter, one word or number may be all that matters.
_SHORTEST_DOCUMENT = 128
_SHORTEST_INPUT = 512
# So many bytes of new passages are content of its own: a text under a licence, or a question.
_DOCUMENTS_OWN = 256
_INPUTS_OWN = 24

_NUMBER = struct.Struct("<Q")


@dataclass(frozen=True)
class Duplicates:
    """Their numbers are in a file in the cache, in order."""

    count: int = 0
    key: str = ""
    checksum: str = ""

    @property
    def is_intact(self) -> bool:
        try:
            return not self.count or _checksum(_path(self.key)) == self.checksum
        except OSError:
            return False

    def flags(self) -> Iterator[bool]:
        """For each document or pair in turn, whether it is a duplicate."""
        after = 0
        for number in self._numbers():
            yield from itertools.repeat(False, number - after)
            yield True
            after = number + 1
        yield from itertools.repeat(False)

    def _numbers(self) -> Iterator[int]:
        if not self.count:
            return
        with _path(self.key).open("rb") as stream:
            while block := stream.read(_NUMBER.size * 2**12):
                yield from (number for (number,) in _NUMBER.iter_unpack(block))


def duplicate_documents(key: str, passages: Iterable[Passage]) -> Duplicates:
    def digests(spool: Spool) -> Iterator[int]:
        digest, begins = xxhash.xxh3_64(), True
        for content, ends in passages:
            data = folded(content) if isinstance(content, str) else content.astype("<u2").tobytes()
            is_short = begins and ends and len(data) < _SHORTEST_DOCUMENT
            if not is_short:
                spool.write(data)
            if not isinstance(content, str):
                digest.update(content.tobytes())
            else:
                digest.update(_normalised(content) if is_short else data)
            begins = ends
            if ends:
                spool.end_text()
                yield digest.intdigest()
                digest.reset()

    def own_text(length: int) -> float:
        return min(max(_DOCUMENTS_OWN, length / 100), length / 10)

    return _found(key, digests, own_text)


def duplicate_pairs(key: str, rows: Iterable[Row], is_prose: bool) -> Duplicates:
    """Only pairs with one output can be duplicates; and unless they are prose, with one input."""

    def digests(spool: Spool) -> Iterator[int]:
        for given, wanted, _ in rows:
            output = wanted.strip() if isinstance(wanted, str) else repr(wanted)
            group = xxhash.xxh3_64_intdigest(output.encode())
            if is_prose and isinstance(given, str):
                if len(data := folded(given)) >= _SHORTEST_INPUT:
                    spool.write(data)
                yield xxhash.xxh3_64_intdigest(_normalised(given), seed=group)
            else:
                yield xxhash.xxh3_64_intdigest(repr(given).encode(), seed=group)
            spool.end_text(group)

    return _found(key, digests, lambda _: _INPUTS_OWN)


def _normalised(text: str) -> bytes:
    """Unlike `folded`, it tells "1 23" from "12 3"."""
    return " ".join(text.casefold().split()).encode()


def _found(
    key: str, digests: Callable[[Spool], Iterator[int]], own_text: Callable[[int], float]
) -> Duplicates:
    path = _path(key)
    with writing(path), Spool(path.parent) as spool:
        numbers = find_duplicates(spool, digests(spool), own_text, path.parent)
        with atomic(path) as draft, draft.open("wb") as stream:
            stream.writelines(map(_NUMBER.pack, numbers))
    return Duplicates(path.stat().st_size // _NUMBER.size, key, _checksum(path))


def _path(key: str) -> Path:
    return cache_folder(key) / "duplicates.bin"


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
