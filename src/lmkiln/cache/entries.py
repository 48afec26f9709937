"""What lies in the cache: `layout-REVISION-USER/KEY/`. Nothing else there is lmkiln's."""

import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
TRASH_PREFIX = ".pruned-"

_LAYOUT_NAME = re.compile(r"layout-(\d+)(?:-(\d+))?", re.ASCII)  # The earliest had no user.
_DRAFT_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.tmp")  # As `files.atomic` names one.
_TRASH_NAME = re.compile(re.escape(TRASH_PREFIX) + r"[0-9a-f]{32}-\d+")
_KINDS = {  # By the names that an entry holds.
    "token store": ["tokens-*"],
    "tokenizer": ["bpe-*", "unigram-*", "char-*", "words-*"],
    "corpus statistics": ["stats.msgpack", "duplicates.bin"],
    "functions": ["functions*"],
    "word list": ["words.txt", "index"],
    "file hashes": ["hashes.json"],
    "kernels": ["kernels.so", "text.so"],
    "matmul speed": ["flops.txt"],
    "download": ["downloads"],
    "copy of input": ["input"],
    "unpacked archive": ["unpacked"],
    "extracted text": ["text.txt"],
    "unfinished write": [".*.tmp"],
}


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int  # Bytes, with its drafts.
    last_used: float
    drafts: dict[Path, int]  # The size of each.

    def kinds(self) -> list[str]:
        names = [child.name for child, _ in _children(self.path)]
        return [
            kind
            for kind, patterns in _KINDS.items()
            if any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
        ]


def user_id() -> int:
    if sys.platform == "win32":
        return 0
    return os.getuid()


def layouts(own: Path) -> list[Path]:
    """This user's folders, of `own`'s revision and of earlier ones."""
    current = int(own.name.split("-")[1])
    found = []
    for path in _own_folders(own.parent):
        if match := _LAYOUT_NAME.fullmatch(path.name):
            revision, user = match.groups()
            if int(revision) <= current and user in (None, str(user_id())):
                found.append(path)
    return found


def entries(layout: Path) -> list[Entry]:
    """It goes through every file."""
    found = []
    for path in _own_folders(layout):
        if ENTRY_NAME.fullmatch(path.name):
            drafts: dict[Path, int] = {}
            with suppress(FileNotFoundError):  # Another process has just pruned it.
                found.append(Entry(path, _size(path, drafts), path.lstat().st_mtime, drafts))
    return found


def empty_trash(layout: Path) -> None:
    """Deletes what any pruning has set aside, even one that was killed."""
    for path, facts in list(_children(layout)):
        if _TRASH_NAME.fullmatch(path.name) and _is_folder(facts):
            shutil.rmtree(path, ignore_errors=True)
        elif _TRASH_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)


def bytes_written(folder: Path, since: int) -> int:
    """The size of the files that have changed since a time, in nanoseconds."""
    size = 0
    for path, facts in _children(folder):
        if _is_folder(facts):
            size += bytes_written(path, since)
        elif max(facts.st_mtime_ns, facts.st_ctime_ns) >= since:
            size += facts.st_size
    return size


def _size(folder: Path, drafts: dict[Path, int]) -> int:
    """Adds to `drafts` as it goes."""
    total = 0
    for path, facts in _children(folder):
        is_draft = _DRAFT_NAME.fullmatch(path.name)
        size = _size(path, {} if is_draft else drafts) if _is_folder(facts) else facts.st_size
        if is_draft:
            drafts[path] = size
        total += size
    return total


def _own_folders(folder: Path) -> list[Path]:
    return sorted(
        path for path, facts in _children(folder) if _is_folder(facts) and facts.st_uid == user_id()
    )


def _is_folder(facts: os.stat_result) -> bool:
    """A link to one is not, and nor is a junction on Windows."""
    return stat.S_ISDIR(facts.st_mode) and not getattr(facts, "st_reparse_tag", 0)


def _children(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Other processes may be removing them meanwhile."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as children:
        for child in children:
            with suppress(FileNotFoundError):
                yield folder / child.name, child.stat(follow_symlinks=False)
