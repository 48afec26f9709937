"""Keeps what lmkiln writes as private as the files that it came from."""

import functools
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmkiln.files import nearest_existing

GROUP, OTHERS = stat.S_IRWXG, stat.S_IRWXO


@contextmanager
def denying(mask: int) -> Iterator[None]:
    """Adds to the umask for a while. Processes started meanwhile inherit it."""
    before = os.umask(GROUP | OTHERS)
    os.umask(before | mask)
    try:
        yield
    finally:
        os.umask(before)


@contextmanager
def as_private_as(sources: Iterable[Path], target: Path) -> Iterator[None]:
    """Whoever cannot read all the `sources` cannot read what is written to `target` meanwhile.

    A folder among them stands for the files directly in it.
    """
    mask = _denied(sources, nearest_existing(target).resolve()) if os.name == "posix" else 0
    with denying(mask):
        if mask and target.is_dir():
            close(target, mask)
        yield


def close(folder: Path, mask: int) -> None:
    with suppress(OSError):  # It is another user's, and so is that choice.
        if (mode := stat.S_IMODE(folder.stat().st_mode)) & mask:
            folder.chmod(mode & ~mask)


def _denied(sources: Iterable[Path], place: Path) -> int:
    """The umask for new files at `place`. A folder that holds both guards both."""
    facts = place.stat()
    group = facts.st_gid if facts.st_mode & stat.S_ISGID else os.getegid()

    def shut_out(path: Path, permission: int) -> int:
        facts = path.stat()
        others = bool(facts.st_mode & permission)
        members = bool(facts.st_mode & permission << 3)
        if facts.st_gid != group:  # The new files' group may then have members of either kind.
            others = members = others and members
        return GROUP * (not members) | OTHERS * (not others)

    @functools.cache
    def on_the_way(folder: Path) -> int:
        if place.is_relative_to(folder) or folder == folder.parent:
            return 0
        return shut_out(folder, stat.S_IXOTH) | on_the_way(folder.parent)

    mask = 0
    for source in map(Path.resolve, sources):
        for path in filter(Path.is_file, source.iterdir() if source.is_dir() else [source]):
            mask |= shut_out(path, stat.S_IROTH) | on_the_way(path.parent)
    return mask
