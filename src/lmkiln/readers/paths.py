"""Expands files, folders and globs into a list of files, in an order that never varies."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lmkiln.errors import UserError

# lmkiln leaves this file in the folders it writes, so that its output is never read as data.
OUTPUT_MARKER = ".lmkiln"

STORE_INDEX = "store.json"

# What Spark, Hadoop, macOS and Windows leave beside data.
_NOT_DATA = re.compile(
    r"(?s)_SUCCESS|_(common_)?metadata|_(committed|started)_\w+|_temporary|_delta_log|.*\.crc"
    r"|_spark_metadata|.*_\$folder\$|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"
)

Data = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_files(data: Data, broken_links: bool = False) -> list[Path]:
    """With `broken_links`, those within a folder are passed over."""
    return [path for source in find_sources(data, broken_links) for path in source]


def find_sources(data: Data, broken_links: bool = False) -> list[list[Path]]:
    """The files of each source, sorted within it. A file named twice is listed the first time."""
    sources: list[list[Path]] = []
    seen: set[Path] = set()
    for name in names_of(data):
        sources.append([])
        for path in _expand(name, broken_links):
            if (real := path.resolve()) not in seen:
                seen.add(real)
                sources[-1].append(path)
    if not seen:
        raise UserError("No data was given. Name one or more files, folders or globs.")
    return sources


def names_of(data: Data) -> list[str]:
    return [os.fspath(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]


def is_store(path: Path) -> bool:
    return (path / STORE_INDEX).is_file() and (path / "train.bin").is_file()


def _expand(source: str, broken_links: bool) -> list[Path]:
    if not source:
        raise UserError("An empty string was given as data. Name a file, a folder or a glob.")
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        empty = path.stat().st_size == 0
        if _NOT_DATA.fullmatch(path.name) or (empty and path.name.startswith("part-")):
            return []  # The shell has expanded a glob over a job's output.
        if empty:
            raise UserError(f"{path}: the file is empty.")
        return [path]
    if is_store(path):
        raise UserError(f"{path}: a token store. Only lmkiln train takes one, as its only data.")
    if os.path.isdir(path):
        matches = sorted(path.iterdir())
    elif os.path.exists(path):
        raise UserError(f"{path}: not a regular file. Save what it yields to a file first.")
    elif glob.escape(source) == source:
        raise UserError(f"{path}: no such file or folder.")
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        matches = [match for match in matches if not _is_output(match, pattern=path)]
    files = list(_walk(matches, {path.resolve()}, broken_links))
    if not files:
        raise UserError(f"{path}: found no files with anything in them.")
    return files


def _is_output(match: Path, pattern: Path) -> bool:
    """Whether a wildcard, rather than the user, led into a folder that lmkiln wrote."""
    entered = (folder for folder in match.parents if folder not in pattern.parents)
    return any((folder / OUTPUT_MARKER).exists() for folder in entered)


def _walk(paths: Iterable[Path], seen: set[Path], broken_links: bool) -> Iterator[Path]:
    for path in paths:
        if path.name.startswith(".") or _NOT_DATA.fullmatch(path.name):
            continue
        if not (path.exists() or broken_links):
            raise UserError(f"{path}: a broken link. Mend it or remove it.")
        if path.is_file() and path.stat().st_size:
            yield path
        elif path.is_dir() and path.resolve() not in seen and not (path / OUTPUT_MARKER).exists():
            seen.add(path.resolve())  # Links may form a loop.
            yield from _walk(sorted(path.iterdir()), seen, broken_links)
