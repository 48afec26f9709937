"""Expands files, folders and globs into a list of files, in an order that never varies."""

import errno
import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from lmkiln.errors import UserError
from lmkiln.readers.sources.outputs import is_output_folder
from lmkiln.readers.sources.private import Privacy, Private
from lmkiln.terminal import say

STORE_INDEX = "store.json"

# What Spark, Hadoop, macOS, Windows and Office leave beside data.
_NOT_DATA = re.compile(
    r"(?s)_SUCCESS|_(common_)?metadata|_(committed|started)_\w+|_temporary|_delta_log|.*\.crc"
    r"|_spark_metadata|.*_\$folder\$|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|~\$.*"
)
_SENTENCE = re.compile(r"[\n\0]|[^/]{256}|^[^/*]*( [^ /*]+){4}$")
_ABOUT = re.compile(r"(?i)(readme|licen[cs]e)(\.\w+)?")

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def find_file_groups(data: Paths, is_code: bool = False) -> list[list[Path]]:
    """The files of each name, sorted. A file named twice is listed the first time.

    Build folders, which `is_code` stands for, are ignored by git and may have broken links.
    """
    names, private = names_of(data), dict[Path, Private]()
    found = [_expand(name, is_code, private) for name in names]
    # Folders of nothing but ignored files, or of links, can only have been named for them.
    for lifted in ({Private.IGNORED}, {Private.IGNORED, Private.LINK}):
        if _are_only_about(found, private, lifted):
            private = {}
            found = [_expand(name, is_code, private, lifted) for name in names]
    sources: list[list[Path]] = []
    seen: set[str] = set()
    real_folder = cache(os.path.realpath)

    def resolved(path: Path) -> str:
        if os.path.islink(path):
            return os.path.realpath(path)
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    for files in found:
        sources.append([])
        for path in files:
            if (real := resolved(path)) not in seen:
                seen.add(real)
                sources[-1].append(path)
    if not seen and private:
        raise UserError(f"{', '.join(names)}: found no files to read. {_summary(private)}")
    if not seen:
        raise UserError("No data was given. Name one or more files, folders or globs.")
    if private := {path: why for path, why in private.items() if resolved(path) not in seen}:
        say(_summary(private))
    return sources


def _are_only_about(
    found: Iterable[list[Path]], private: Mapping[Path, Private], lifted: Set[Private]
) -> bool:
    """Whether there is no file but a README or a licence, and there could be with `lifted`."""
    files = [path for source in found for path in source]
    if not (lifted & set(private.values()) and all(_ABOUT.fullmatch(x.name) for x in files)):
        return False
    ignored = (path.parent for path, why in private.items() if why is Private.IGNORED)
    ignores_all = all(Privacy(x, obeys_git=True).ignores(x / "any name at all") for x in ignored)
    return not files or ignores_all


def names_of(data: Paths) -> list[str]:
    return [os.fspath(name) for name in ([data] if isinstance(data, str | os.PathLike) else data)]


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name is hidden, or is what a program has left behind."""
    return name.startswith(".") or bool(_NOT_DATA.fullmatch(name))


def expand_glob(pattern: str) -> list[Path]:
    """Sorted. Unlike `glob`, it enters each folder once, even where links form a loop."""
    parts = Path(pattern).parts
    if "**" not in parts:
        return sorted(map(Path, glob.glob(pattern)))
    at = parts.index("**")
    tops = expand_glob(str(Path(*parts[:at])))
    entered: set[Path] = set()
    folders = (folder for top in tops for folder in _folders(top, entered))
    patterns = (Path(glob.escape(str(folder)), *(parts[at + 1 :] or ["*"])) for folder in folders)
    return sorted({match for inner in patterns for match in expand_glob(str(inner))})


def _folders(top: Path, entered: set[Path]) -> Iterator[Path]:
    for folder, inner, _ in os.walk(top, followlinks=True):
        if (real := Path(folder).resolve()) in entered:
            inner.clear()
            continue
        entered.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield Path(folder)


def is_store(path: Path) -> bool:
    return all(os.path.isfile(path / name) for name in (STORE_INDEX, "train.bin"))


def _expand(
    source: str, is_code: bool, private: dict[Path, Private], lifted: Set[Private] = frozenset()
) -> list[Path]:
    """What is passed over is added to `private`. The `lifted` reasons do not count."""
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
    if not os.path.exists(path) and _SENTENCE.search(source):
        raise UserError(
            f"{source[:60]!r}: no such file or folder. To give a text, put it in a list in Python, "
            "or pipe it in as -."
        )
    if is_store(path):
        raise UserError(
            f"{path}: a token store. Only lmkiln train takes those, and no files beside."
        )
    if os.path.isdir(path):
        root, matches = path, _entries(path)
    elif os.path.exists(path):
        raise UserError(f"{path}: not a regular file. Save what it yields to a file first.")
    elif glob.escape(source) == source:
        raise UserError(f"{path}: no such file or folder.")
    else:
        root = next(folder for folder in path.parents if glob.escape(str(folder)) == str(folder))
        is_output_at = cache(_is_output_folder)
        matches = [x for x in expand_glob(str(path)) if not _is_output(x, path, is_output_at)]
    obeys_git = not is_code and Private.IGNORED not in lifted
    walk = _Walk(Privacy(root, obeys_git), is_code, {path.resolve()})
    files = list(walk.files(matches))
    for link in [x for x, why in walk.private.items() if why is Private.LINK and why in lifted]:
        if not root.resolve().is_relative_to(link.resolve()):  # That would be a loop.
            del walk.private[link]
            files += _linked(link, is_code, private)
    private |= walk.private
    if not (files or walk.private):
        raise UserError(f"{path}: found no files with anything in them.")
    return files


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder))]


def _linked(link: Path, is_code: bool, private: dict[Path, Private]) -> list[Path]:
    if link.is_file():
        return [link]
    walk = _Walk(Privacy(link, obeys_git=not is_code), is_code, {link.resolve()})
    files = list(walk.files(_entries(link)))
    private |= walk.private
    return files


def _summary(private: Mapping[Path, Private]) -> str:
    parts = []
    for why in Private:
        if paths := [path for path in private if private[path] is why]:
            parts.append(f"{len(paths):,} {why.value} ({paths[0]}{', ...' * bool(paths[1:])})")
    return f"Files or folders passed over: {'; '.join(parts)}. Name one to read it."


def _is_output(match: Path, pattern: Path, is_output_at: Callable[[Path], bool]) -> bool:
    """Whether a wildcard, rather than the user, led into a folder of results."""
    entered = (folder for folder in match.parents if folder not in pattern.parents)
    return any(map(is_output_at, entered))


def _is_output_folder(folder: Path) -> bool:
    with suppress(OSError):  # Walking it reports that.
        return is_output_folder(os.listdir(folder))
    return False


@dataclass
class _Walk:
    privacy: Privacy
    is_code: bool
    entered: set[Path]  # Links may form a loop.
    private: dict[Path, Private] = field(default_factory=dict)

    def files(self, paths: Iterable[Path]) -> Iterator[Path]:
        for path in paths:
            if is_litter(path.name):
                continue
            try:
                facts = path.stat()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    raise
                if self.is_code or self.privacy.ignores(path):
                    continue
                raise UserError(f"{path}: a broken link. Mend it or remove it.") from None
            if stat.S_ISDIR(facts.st_mode):
                is_new = path.resolve() not in self.entered
                if is_new and not _is_output_folder(path) and self._is_public(path):
                    self.entered.add(path.resolve())
                    yield from self.files(_entries(path))
            elif stat.S_ISREG(facts.st_mode) and facts.st_size and self._is_public(path):
                yield path

    def _is_public(self, path: Path) -> bool:
        if why := self.privacy.reason(path):
            self.private[path] = why
        return why is None
