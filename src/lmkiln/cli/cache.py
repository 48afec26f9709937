"""The subcommands of `cache`. Their signatures are the flags and their docstrings are the help."""

from datetime import datetime
from pathlib import Path

import lmkiln
from lmkiln.cli import flags
from lmkiln.terminal import show, size_text

_LINE = "{:<8}  {:>10}  {:<16}  {}"


def list_entries(*, json: flags.Json = False) -> None:
    """Show each entry's size, last use and contents, most recently used first."""
    found = lmkiln.cache_list()
    if json:
        flags.print_json(found)
        return
    if found["entries"]:
        show([_LINE.format("Entry", "Size", "Last used", "Holds")])
    for entry in found["entries"]:
        time = datetime.fromisoformat(entry["last_used"]).astimezone()
        used = "in use" if entry["in_use"] else f"{time:%Y-%m-%d %H:%M}"
        holds = ", ".join(entry["kinds"]) or "other"
        if entry["outdated"]:
            holds += " (of an earlier lmkiln)"
        show([_LINE.format(Path(entry["path"]).name[:8], size_text(entry["bytes"]), used, holds)])
    size, limit = size_text(found["bytes"]), size_text(found["limit_bytes"])
    show([f"{found['folder']}: {size}, with a limit of {limit}"])


def prune(*, keep: str = "0", json: flags.Json = False) -> None:
    """Remove all that no running job uses. It is made again when it is needed.

    Parameters
    ----------
    keep
        Stop when the cache is down to this size, as in 5GiB: from 0 to 1PiB. The least recently
        used goes first.
    """
    result = lmkiln.cache_prune(keep=keep)
    if json:
        flags.print_json(result)
