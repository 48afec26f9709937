"""Where prepared data is kept between runs, and the hashes that it is kept under."""

import atexit
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from lmkiln.access import GROUP, OTHERS, close, denying
from lmkiln.cache import leases, pruning
from lmkiln.cache.entries import ENTRY_NAME, layouts, user_id
from lmkiln.cache.limit import size_limit
from lmkiln.errors import UserError
from lmkiln.files import atomic, read_json

# Raise this when reading, splitting or tokenizing changes: cache keys do not cover the code.
REVISION = 3
_SETTLED_SECONDS = 3  # A file changed more lately could change again within its clock's tick.
_WORTH_REMEMBERING = 2**26  # Bytes.

atexit.register(pruning.trim_at_exit)


def fingerprint(parts: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts)).encode()).hexdigest()


def cache_folder(key: str) -> Path:
    """An entry of the cache, which may not exist yet. It is not pruned while this process lives."""
    size_limit()  # A mistake in it is reported before any work is done.
    name = key[:32] if ENTRY_NAME.fullmatch(key[:32]) else fingerprint([key])[:32]
    own = layout_folder()
    with suppress(OSError):  # Whoever needs to write there reports it.
        if not own.exists():
            _create(own)
        leases.take(own, name)
    return own / name


def layout_folder() -> Path:
    """The cache holds the corpus, so each user has a folder in it that no other can enter."""
    cache = os.environ.get("LMKILN_CACHE") or _usual_folder()
    return Path(cache).absolute() / f"layout-{REVISION}-{user_id()}"


def _usual_folder() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lmkiln"
    except RuntimeError as error:  # As for a container's user who has no name.
        raise UserError("This user has no home folder for the cache. Set LMKILN_CACHE.") from error


def _create(own: Path) -> None:
    own.parent.mkdir(parents=True, exist_ok=True)
    own.mkdir(mode=0o700, exist_ok=True)
    for layout in layouts(own):
        close(layout, GROUP | OTHERS)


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
                f"{path.parent}: cannot write to the cache ({error.strerror}). "
                "Set LMKILN_CACHE to a folder with room, or free some with lmkiln cache prune."
            ) from error
