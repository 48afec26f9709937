"""Frees the cache, least recently used first.

The cache's size is kept in a file, to which each process adds what it has written. So only a
process that takes it over the limit goes through the whole cache.
"""

import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lmkiln.cache import leases
from lmkiln.cache.entries import TRASH_PREFIX, Entry, bytes_written, empty_trash, entries, layouts
from lmkiln.cache.leases import BOOKKEEPING
from lmkiln.cache.limit import VARIABLE, size_limit
from lmkiln.errors import UserError
from lmkiln.terminal import say, size_text, warn

_REFILL = 0.9  # Of the limit. Pruning to less than all of it spares the next process a pruning.


@dataclass
class Pruned:
    removed: int = 0  # Entries.
    freed_bytes: int = 0
    left_bytes: int = 0
    in_use_bytes: int = 0


def prune(own: Path, size: int, above: int = 0) -> Pruned:
    """Removes drafts; and if over `above` bytes are left, entries until `size` bytes are.

    What is in use stays.
    """
    recorded = _recorded_size(own)
    found = {layout: entries(layout) for layout in layouts(own)}
    pruned = Pruned(left_bytes=sum(entry.size for each in found.values() for entry in each))
    drafts = sum(sum(entry.drafts.values()) for each in found.values() for entry in each)
    if pruned.left_bytes - drafts <= above:
        size = max(size, above)
    # Earlier revisions go first: this one cannot use their entries.
    for layout in sorted(found, key=lambda layout: layout == own):
        with _in_use(layout, own) as names:
            idle = [entry for entry in found[layout] if entry.path.name not in names]
            pruned.in_use_bytes += sum(x.size for x in found[layout] if x.path.name in names)
            _set_aside(layout, idle, size, pruned)
        empty_trash(layout)  # It takes long, so others need not wait for it.
        if layout != own and found[layout]:
            _remove_if_empty(layout, own)
    if own in found:
        with suppress(OSError), leases.mutex(own):  # The disk may still be full.
            added_meanwhile = max(0, (_recorded_size(own) or 0) - (recorded or 0))
            _record_size(own, pruned.left_bytes + added_meanwhile)
    return pruned


def usage(own: Path) -> list[tuple[Entry, bool]]:
    """Each entry, and whether it is in use."""
    found = []
    for layout in layouts(own):
        measured = entries(layout)
        with _in_use(layout, own) as names:
            found += [(entry, entry.path.name in names) for entry in measured]
    return found


def trim(own: Path) -> None:
    """Keeps the cache under its limit, after something large has been written to it."""
    with suppress(OSError):  # No run is lost for it.
        pruned, limit = _trim(own), size_limit()
        if pruned.removed:
            say(
                f"Pruned {size_text(pruned.freed_bytes)} from the cache, "
                f"to keep it under {size_text(limit)}."
            )
        if pruned.in_use_bytes > limit:
            warn(
                f"Running jobs use {size_text(pruned.in_use_bytes)} of the cache, and its limit is "
                f"{size_text(limit)}, so a later run may have to tokenize the data again. "
                f"Raise {VARIABLE}, or keep the tokens with lmkiln prepare."
            )


def trim_at_exit() -> None:
    for own, lease in list(leases.held.items()):
        with suppress(OSError, UserError, KeyboardInterrupt):
            _trim(own)
            with leases.mutex(own):
                os.close(leases.held.pop(own).descriptor)
                leases.end(own, lease)


def _trim(own: Path) -> Pruned:
    """Counts what this process and ended ones have written, and prunes if that is too much."""
    with leases.mutex(own):
        _, uncounted = leases.read_leases(own)
        for lease in uncounted:
            leases.end(own, lease)
        if held := leases.held.get(own):
            uncounted.append(leases.Lease(held.path, held.since, set(held.names)))
            leases.restart_clock(held)
    written = 0
    for lease in uncounted:
        for name in lease.names:
            written += bytes_written(own / name, lease.since)
    if not written:
        return Pruned()
    with leases.mutex(own):
        if (recorded := _recorded_size(own)) is not None:
            _record_size(own, recorded + written)
    limit = size_limit()
    if recorded is not None and recorded + written <= limit:
        return Pruned()
    return prune(own, int(_REFILL * limit), above=limit)


@contextmanager
def _in_use(layout: Path, own: Path) -> Iterator[set[str]]:
    """The names of the entries in use. Meanwhile no other comes into use."""
    if layout == own or (layout / BOOKKEEPING).exists():
        with leases.mutex(layout):
            yield leases.names_in_use(layout)
    else:  # It is from before there were leases.
        yield set()


def _set_aside(layout: Path, idle: list[Entry], size: int, pruned: Pruned) -> None:
    """Renames what must go, so that a kill cannot leave half of an entry under its name."""
    trash = layout / f"{TRASH_PREFIX}{uuid.uuid4().hex}"
    numbers = itertools.count()

    def discard(path: Path, freed: int) -> bool:
        try:
            path.rename(f"{trash}-{next(numbers)}")
        except OSError:  # Another process has pruned it, or on Windows has a file of it open.
            return False
        pruned.freed_bytes += freed
        pruned.left_bytes -= freed
        return True

    sizes = {}
    for entry in idle:
        drafts = sum(freed for draft, freed in entry.drafts.items() if discard(draft, freed))
        sizes[entry.path] = entry.size - drafts
    for entry in sorted(idle, key=lambda entry: entry.last_used):
        if pruned.left_bytes > size or not sizes[entry.path]:
            pruned.removed += discard(entry.path, sizes[entry.path])


def _remove_if_empty(layout: Path, own: Path) -> None:
    with suppress(OSError), _in_use(layout, own) as names:
        if not names and all(path.name == BOOKKEEPING for path in layout.iterdir()):
            shutil.rmtree(layout / BOOKKEEPING, ignore_errors=True)
            layout.rmdir()


def _recorded_size(own: Path) -> int | None:
    """At least the size of what has been counted. None if it is unknown."""
    try:
        return int((own / BOOKKEEPING / "size").read_bytes())
    except (OSError, ValueError):
        return None


def _record_size(own: Path, size: int) -> None:
    (own / BOOKKEEPING / "size").write_bytes(b"%d" % size)
