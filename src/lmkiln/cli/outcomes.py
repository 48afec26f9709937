"""For schedulers: `--quiet`, and the one object that `--json` prints however training ends."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import lmkiln
from lmkiln import signals
from lmkiln.cli.flags import print_json
from lmkiln.errors import UserError
from lmkiln.terminal import logger

TRAINING_COMMANDS = "train", "finetune"
_KEYS = "model", "data_hash", "skipped"


@contextmanager
def quietly(is_quiet: bool) -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.WARNING if is_quiet else level)
    try:
        yield
    finally:
        logger.setLevel(level)


def report_training(train: Callable[[], "lmkiln.Run"], out: Path, json: bool, quiet: bool) -> None:
    try:
        with quietly(quiet), signals.handling(signals.leave) if json else nullcontext():
            run = train()
    except (KeyboardInterrupt, SystemExit) as stop:
        code = getattr(stop, "code", 128 + signal.SIGINT)
        number = code - 128 if isinstance(code, int) else 0
        if json and number in signal.valid_signals():
            print_json({"outcome": "stopped", "signal": signal.Signals(number).name, **_facts(out)})
        elif json:  # A user's code has called sys.exit.
            print_failure(repr(stop), out)
        raise
    except Exception as error:
        if json:
            print_failure(str(error), out)
        raise
    if json:
        print_json({"outcome": run.outcome, **_facts(run.path), **run.summary})


def print_failure(message: str, out: Path | None = None) -> None:
    print_json({"outcome": "failed", "error": message, **_facts(out)})


def _facts(run: Path | None) -> dict[str, Any]:
    """Each is null where there is no run yet."""
    found: dict[str, Any] = {}
    with suppress(UserError, OSError):
        found = lmkiln.status(run) if run else {}
    return {key: found.get(key) for key in _KEYS}
