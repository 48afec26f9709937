"""Which of an index's files are gone, and which may only be out of reach."""

import os
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from lmkiln.files import nearest_existing


class Missing(NamedTuple):
    gone: list[str]
    unreachable: list[str]  # Their drive may be unmounted, or the index on another machine.


def missing_files(
    paths: Iterable[str], named: Collection[Path] = (), found: Collection[str] = ()
) -> Missing:
    """A missing file is gone if its folder still holds something, or if it lay in one of the
    `named` folders and archives, in which the `found` files have just been seen.
    """
    missing = Missing([], [])
    holds_something = cache(_holds_something)
    for name in paths:
        path = Path(name)
        if not path.is_absolute() or name in found or not _is_absent(path):
            continue  # A URL or a pipe is not looked for.
        if (existing := nearest_existing(path)).is_file():  # It was in this archive.
            is_gone = existing in named
            missing.gone.extend([name] if is_gone else [])
        elif holds_something(path.parent) or any(folder in named for folder in path.parents):
            missing.gone.append(name)
        else:
            missing.unreachable.append(name)
    return missing


def _is_absent(path: Path) -> bool:
    """Not if it is only forbidden, or its drive fails."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _holds_something(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return False
