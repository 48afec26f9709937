"""Which entries of the cache are in use.

A process lists the entries that it has asked for in one file, its lease, and holds a lock on that.
The system frees the lock however the process ends. A mutex keeps an entry from being leased while
it is being removed.
"""

import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from lmkiln.cache.entries import ENTRY_NAME
from lmkiln.files import lock_file

BOOKKEEPING = ".usage"  # The folder of the leases, beside the entries.


@dataclass
class Lease:
    path: Path
    since: int  # In nanoseconds. What was written later is not yet counted in the cache's size.
    names: set[str] = field(default_factory=set)
    descriptor: int = -1  # Open only where the lease is this process's own.


held: dict[Path, Lease] = {}  # This process's lease in each layout folder.
_threads = threading.Lock()  # The system's locks do not tell one thread from another.


def _after_fork() -> None:
    global _threads
    _threads = threading.Lock()
    held.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def take(layout: Path, name: str) -> None:
    """Keeps an entry for as long as this process lives, and marks it as just used."""
    lease = held.get(layout)
    if lease and name in lease.names and lease.path.exists():
        return
    with mutex(layout):
        lease, names = held.get(layout), {name}
        if lease and not lease.path.exists():  # Someone has deleted the cache.
            names |= lease.names
            os.close(held.pop(layout).descriptor)
        if layout not in held:
            held[layout] = _new_lease(layout)
        lease = held[layout]
        os.write(lease.descriptor, "".join(f"\n{name}" for name in names).encode())
        lease.names |= names
    _mark_used(layout / name)


def end(layout: Path, lease: Lease) -> None:
    """Its entries count as used until now. The caller holds the mutex."""
    for name in lease.names:
        _mark_used(layout / name)
    lease.path.unlink()


def _mark_used(entry: Path) -> None:
    with suppress(OSError):  # It may not exist yet.
        if not entry.is_symlink():
            os.utime(entry)


def read_leases(layout: Path) -> tuple[list[Lease], list[Lease]]:
    """Those of running processes, and those of ended ones. The caller holds the mutex."""
    own = {lease.path.name: lease for lease in held.values()}
    running: list[Lease] = []
    ended: list[Lease] = []
    for path in (layout / BOOKKEEPING).glob("*.lease"):
        if path.name in own:  # Closing any descriptor of it would free this process's lock.
            running.append(own[path.name])
            continue
        with path.open("r+b", buffering=0) as stream:
            has_ended = _try_lock(stream.fileno())
            stream.seek(1)  # On Windows the locked byte cannot be read.
            since, *names = stream.read().decode(errors="replace").split("\n")
        entries = set(filter(ENTRY_NAME.fullmatch, names))
        lease = Lease(path, int(since) if since.isdecimal() else 0, entries)
        (ended if has_ended else running).append(lease)
    return running, ended


def names_in_use(layout: Path) -> set[str]:
    """The caller holds the mutex."""
    running, _ = read_leases(layout)
    return {name for lease in running for name in lease.names}


def restart_clock(lease: Lease) -> None:
    """By the file system's clock, which may be another machine's."""
    os.utime(lease.path)
    lease.since = lease.path.stat().st_mtime_ns


@contextmanager
def mutex(layout: Path) -> Iterator[None]:
    path = layout / BOOKKEEPING / "mutex"
    with _threads:
        while True:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                if _try_lock(descriptor) and os.fstat(descriptor).st_nlink:
                    yield
                    return
            finally:
                os.close(descriptor)
            time.sleep(0.002)


def _new_lease(layout: Path) -> Lease:
    path = layout / BOOKKEEPING / f"{uuid.uuid4().hex}.lease"
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(path, flags, 0o600)
    try:
        _try_lock(descriptor)  # Others try it only under the mutex.
        since = os.fstat(descriptor).st_mtime_ns
        os.write(descriptor, f" {since}".encode())
    except OSError:
        os.close(descriptor)
        raise
    return Lease(path, since, descriptor=descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        lock_file(descriptor)
    except (BlockingIOError, PermissionError):
        return False
    return True
