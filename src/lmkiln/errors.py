"""Errors that the user can fix."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class UserError(Exception):
    """A mistake in the data, the settings or the surroundings.

    The message says where, what and what next. The command line prints it without a traceback.
    """


class MissingExtraError(UserError):
    """A package is not installed, which is no fault of the file at hand."""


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
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs more than lmkiln installs: pip install {packages or module}"
        ) from error
