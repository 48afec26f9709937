"""Errors that the user can fix."""

import errno
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

# How PyTorch, C++, the dynamic loader and Python's threads say so, with no type of their own.
_OUT_OF_MEMORY = re.compile(
    "out of memory|not enough memory|can(no|')t allocate memory|bad_alloc|ALLOC_FAILED"
    "|failed to map segment|cannot map zero-fill pages|can't start new thread",
    re.IGNORECASE,
)


class UserError(Exception):
    """A mistake in the data, the settings or the surroundings.

    The message says where, what and what next. The command line prints it without a traceback.
    """


class MissingExtraError(UserError):
    """A package is not installed, which is no fault of the file at hand."""


class LockedError(UserError):
    """Another process is at work in the folder, so the same command may succeed later."""


class SmallerMicroBatchError(UserError):
    """One rank ran out of memory where the others cannot wait for it to try again."""

    def __init__(self, micro_batch: int) -> None:
        super().__init__(micro_batch)
        self.micro_batch = micro_batch

    def __str__(self) -> str:
        return (
            "Out of device memory while the ranks were exchanging tensors. The run resumes with "
            f"train.micro_batch = {self.micro_batch} when it is started again."
        )


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or all of them where none is near."""
    known = sorted(choices)
    if nearest := known if len(known) == 1 else get_close_matches(word, known, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(known)}."


def import_extra(module: str, purpose: str, packages: str | None = None) -> Any:
    """A package that lmkiln does not install by itself."""
    try:
        with explaining_memory():
            return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs more than lmkiln installs: pip install {packages or module}"
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    is_a_librarys = isinstance(error, RuntimeError | ImportError | OSError)
    return is_a_librarys and bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turns running out of memory into a `UserError`. It is also a decorator."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = " ".join(str(error).partition("\n")[0].rpartition("Allocator:")[2].split())
        raise UserError(
            f"Out of memory{f' ({cause[:200]})' if cause else ''}. Use a smaller model, context or "
            "batch, or fewer beams; or free some memory, or raise any limit on it (ulimit -d and "
            "-v, or the container's). A run resumes from its last checkpoint."
        ) from error
