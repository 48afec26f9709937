"""`lmkiln.cache_list` and `lmkiln.cache_prune`."""

from datetime import UTC, datetime
from typing import Any

from lmkiln.cache import layout_folder, pruning
from lmkiln.cache.limit import parse_size, size_limit
from lmkiln.terminal import say, size_text


def cache_list() -> dict[str, Any]:
    """What the cache holds, most recently used first. Returns what `--json` prints."""
    own, limit = layout_folder(), size_limit()
    found = sorted(pruning.usage(own), key=lambda item: -item[0].last_used)
    entries = [
        {
            "path": str(entry.path),
            "kinds": entry.kinds(),
            "bytes": entry.size,
            "last_used": datetime.fromtimestamp(entry.last_used, UTC).isoformat(timespec="seconds"),
            "in_use": in_use,
            "outdated": entry.path.parent != own,
        }
        for entry, in_use in found
    ]
    return {
        "folder": str(own.parent),
        "bytes": sum(entry.size for entry, _ in found),
        "limit_bytes": limit,
        "entries": entries,
    }


def cache_prune(*, keep: str | int = 0) -> dict[str, Any]:
    """Frees the cache down to `keep`, as in "5GiB" or in bytes. Returns what `--json` prints.

    What a running process has used stays, and that includes this one.
    """
    pruned = pruning.prune(layout_folder(), parse_size(keep, "--keep"))
    say(
        f"Freed {size_text(pruned.freed_bytes)}. The cache has {size_text(pruned.left_bytes)}, "
        f"of which running jobs use {size_text(pruned.in_use_bytes)}."
    )
    return {
        "removed": pruned.removed,
        "freed_bytes": pruned.freed_bytes,
        "bytes": pruned.left_bytes,
        "in_use_bytes": pruned.in_use_bytes,
    }
