"""Atomic writes of files and folders, and reads of small JSON files."""

import errno
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from lmkiln.errors import UserError

T = TypeVar("T")

_NO_ROOM = "the disk is full", "Free some space"
_NO_PERMISSION = "writing is not allowed", "Change its permissions"
_WRITE_FAULTS = {  # The cause and the remedy.
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: (
        "a file would be larger than `ulimit -f` or the disk allows",
        "Raise that limit, or move to a disk with space for larger files",
    ),
    errno.EACCES: _NO_PERMISSION,
    errno.EPERM: _NO_PERMISSION,
    errno.EROFS: ("its disk is read-only", "Make that writable"),
    errno.ENOTEMPTY: ("another process has written there meanwhile", "Remove what it wrote"),
}


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yields a path to create, as a file or a flat folder, then renames it durably to `target`.

    A file replaces the one at `target`. A folder needs `target` absent or empty.
    """
    draft = _draft_of(target)
    try:
        yield draft
        for path in [*draft.iterdir(), draft] if draft.is_dir() else [draft]:
            flush(path)
        if sys.platform == "win32" and draft.is_dir() and target.is_dir():
            target.rmdir()  # Windows replaces no folder, however empty.
        draft.replace(target)
        flush(target.parent)
    except OSError as error:
        if error.errno is None:
            _repeat_write(draft)
        raise
    finally:
        _discard(draft)


def _repeat_write(draft: Path) -> None:
    """Raises the cause of a write that has just failed. NumPy says only how much it wrote."""
    for path in filter(Path.is_file, [draft, *draft.glob("*")]):
        with path.open("ab") as stream:
            stream.write(bytes(2**20))


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """As `atomic`, for a folder that is absent or empty. It yields an empty one.

    The working folder and a mount point cannot be replaced, so the files move into those.
    """
    folder = folder.resolve()
    is_fixed = (
        folder == Path.cwd() or os.path.ismount(folder) or not os.access(folder.parent, os.W_OK)
    )
    if not (folder.exists() and is_fixed):
        with atomic(folder) as draft:
            draft.mkdir()
            yield draft
            if folder.exists():
                shutil.copymode(folder, draft)
        return
    draft = _draft_of(folder / "files")
    try:
        draft.mkdir()
        yield draft
        for path in sorted(draft.iterdir()):
            path.rename(folder / path.name)
        flush(folder)
    finally:
        _discard(draft)


@contextmanager
def explaining_writes(
    target: Path, afterwards: str = "Nothing was changed. Run it again, or choose another --out."
) -> Iterator[None]:
    """Turns a failed write to `target`, or into it, into a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _WRITE_FAULTS:
            raise
        cause, remedy = _WRITE_FAULTS[error.errno]
        path = Path(str(error.filename or target))
        is_draft = any(part.endswith(".tmp") for part in path.parts)
        is_own = is_draft or path.absolute().is_relative_to(target.absolute())
        is_above = target.absolute().is_relative_to(path.absolute())
        if (cause, remedy) == _NO_PERMISSION and not (is_own or is_above):  # It may be a read.
            raise
        place = target if is_draft else path
        raise UserError(
            f"{place}: {cause} ({os.strerror(error.errno)}). {remedy}. {afterwards}"
        ) from error


def flush(path: Path) -> None:
    """Makes a file, or the names in a folder, survive a power cut."""
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_vacant(folder: Path, what: str) -> None:
    """Refuses an --out that holds anything, or cannot be made. Changes nothing."""
    if folder.is_dir() and (entries := sorted(folder.iterdir())):
        raise UserError(
            f"{folder}: already holds {entries[0].name}, and is not {what}. "
            "Choose a new or empty folder for --out."
        )
    check_creatable(folder)


def check_creatable(folder: Path) -> None:
    existing = nearest_existing(folder)
    if not existing.is_dir():
        raise UserError(f"--out {folder}: {existing} is not a folder. Choose another path.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"--out {folder}: {existing} is not writable. Choose another path.")


def nearest_existing(path: Path) -> Path:
    return next(found for found in (path, *path.absolute().parents) if os.path.lexists(found))


def remove(folder: Path) -> None:
    """Removes a folder atomically, so that a kill cannot leave half of it under its name."""
    shutil.rmtree(folder.rename(_draft_of(folder)), ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Clears away what killed writers left in `folder`. No writer may be at work there."""
    for draft in folder.glob(".*tmp*"):
        if draft.name.endswith(".tmp") or draft.name.startswith(".tmp"):  # Ours, and safetensors'.
            _discard(draft)


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")


def _discard(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    elif draft.exists():
        draft.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}).") from error
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object.")
    return value


def read_record(path: Path, kind: type[T], known_format: int) -> T:
    """A dataclass that lmkiln wrote as JSON, with its version in the field `format`."""
    found = read_json(path)
    if "format" not in found:
        raise UserError(f'{path}: damaged, or not lmkiln\'s (it has no "format").')
    check_format(path, found["format"], known_format)
    try:
        return msgspec.convert(found, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: damaged ({error}).") from error


def check_format(path: Path, found: object, known: int) -> None:
    if found != known:
        raise UserError(f"{path}: a later version of lmkiln wrote this. Upgrade lmkiln.")


def is_locked(path: Path) -> bool:
    """By another process. It takes no lock itself, which could turn a starting one away."""
    with path.open("rb") as stream:
        try:
            if sys.platform == "win32":
                stream.read(1)  # Its locks are mandatory.
            else:
                os.lockf(stream.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


def lock_file(descriptor: int) -> None:
    """Raises OSError at once if another process has the lock."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Unlike flock, this is not inherited by forked workers, which may outlive a killed run.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
