"""Where prepared data is kept between runs, and the hashes that it is kept under."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from lmkiln.access import GROUP, OTHERS, close, denying
from lmkiln.errors import UserError
from lmkiln.files import atomic, read_json

# Raise this when reading, splitting or tokenizing changes: cache keys do not cover the code.
REVISION = 2
_SETTLED_SECONDS = 3  # A file changed more lately could change again within its clock's tick.
_WORTH_REMEMBERING = 2**26  # Bytes.


def fingerprint(parts: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()


def cache_folder(key: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("LMKILN_CACHE") or shared / "lmkiln")
    return _own_folder(cache) / key[:32]


def _own_folder(cache: Path) -> Path:
    """The cache holds the corpus, so each user has a folder in it that no other can enter."""
    user = os.getuid() if sys.platform != "win32" else 0
    own = cache / f"layout-{REVISION}-{user}"
    if not own.exists():
        with suppress(OSError):  # Whoever needs to write there reports it.
            cache.mkdir(parents=True, exist_ok=True)
            own.mkdir(mode=0o700)
            for earlier in cache.glob("layout-*"):
                close(earlier, GROUP | OTHERS)
    return own


def content_hashes(paths: Sequence[Path]) -> list[str]:
    """A hash of each file. A large corpus's are cached until a file's size or times change."""
    stats = [path.stat() for path in paths]
    key = fingerprint((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
    memo = cache_folder(fingerprint([key, *map(str, paths)])) / "hashes.json"
    with suppress(UserError, KeyError):
        return list(read_json(memo)["hashes"])
    age = time.time() - max((max(s.st_mtime, s.st_ctime) for s in stats), default=0)
    hashes = [_hash(path) for path in paths]
    if age > _SETTLED_SECONDS and sum(s.st_size for s in stats) > _WORTH_REMEMBERING:
        keep(memo, json.dumps({"hashes": hashes}).encode())
    return hashes


def keep(path: Path, content: bytes) -> None:
    """Caches what can be computed again, so a failure to write it is ignored."""
    with suppress(OSError), denying(GROUP | OTHERS):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as draft:
            draft.write_bytes(content)


def _hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as stream:
        while block := stream.read(2**20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        with denying(GROUP | OTHERS):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield
    except OSError as error:
        if not os.path.exists(path):  # Otherwise another process has just written the same thing.
            raise UserError(
                f"{path.parent}: cannot write the token store ({error.strerror}). "
                "Set LMKILN_CACHE to a folder with room for it."
            ) from error
