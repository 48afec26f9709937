"""Messages go through the logger "lmkiln", and results go to standard output.

Control characters in both are escaped, so that text from a corpus cannot command the terminal.
"""

import logging
import math
import os
import select
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from rich.console import Console


def mute_lost_streams() -> bool:
    """Points standard output and error at the null device if their pipe or terminal has closed,
    so that nothing fails for writing to them. Returns whether either had.
    """
    if sys.platform == "win32":
        return False
    watcher = select.poll()
    for descriptor in (1, 2):
        watcher.register(descriptor, select.POLLOUT)
    lost = [fd for fd, events in watcher.poll(0) if events & (select.POLLERR | select.POLLHUP)]
    for descriptor in lost:
        with open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), descriptor)
    return bool(lost)


class _LossyStream:
    """Ignores write errors, so that a closed terminal does not end a run."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except OSError:
            mute_lost_streams()


class _Console(Console):
    """By itself, rich ends the program on a broken pipe."""

    @property  # type: ignore[misc]
    def file(self) -> IO[str]:
        return cast(IO[str], _LossyStream(super().file))


console = _Console(
    stderr=True,
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
    # A notebook gets plain lines: it has no cursor to move, and a bar there would need widgets.
    force_jupyter=False,
    force_interactive=False if "ipykernel" in sys.modules else None,
)

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_ESCAPES |= {code: f"\\u{code:04x}" for code in range(0xD800, 0xE000)}  # Undecodable file names.


def printable(text: str) -> str:
    """Escapes the control characters that a terminal would obey."""
    return text.translate(_ESCAPES)


class _ConsoleHandler(logging.Handler):
    """Prints to standard error, unless the program's own logging already goes to the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        if not _is_shown_elsewhere():
            is_warning = record.levelno == logging.WARNING
            text = f"Warning: {record.getMessage()}" if is_warning else record.getMessage()
            console.print(text, style="yellow" if is_warning else getattr(record, "style", None))


def _is_shown_elsewhere() -> bool:
    handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
    streams = (handler.stream for handler in handlers if isinstance(handler, logging.StreamHandler))
    return any(stream in (sys.stdout, sys.stderr) for stream in streams)


logger = logging.getLogger("lmkiln")
logger.addHandler(_ConsoleHandler())


def is_verbose() -> bool:
    """Progress is shown unless the program has set a level, or logs to the terminal itself."""
    has_no_level = (logger.level, logging.root.level) == (logging.NOTSET, logging.WARNING)
    is_default = has_no_level and not logging.root.manager.disable and not _is_shown_elsewhere()
    return is_default or logger.isEnabledFor(logging.INFO)


def say(message: str, style: str | None = None) -> None:
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", printable(message), extra={"style": style})
    elif is_verbose():
        console.print(printable(message), style=style)


def warn(message: str) -> None:
    logger.warning("%s", printable(message))


@contextmanager
def silenced() -> Iterator[None]:
    """For work whose messages have been given before, or will be."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def shows_progress_bar() -> bool:
    return console.is_interactive and is_verbose() and not _is_shown_elsewhere()


def show(pieces: Iterable[str]) -> None:
    """Prints each piece as it comes, then ends the line."""
    encoding = sys.stdout.encoding or "utf-8"
    for piece in pieces:
        print(
            printable(piece).encode(encoding, "backslashreplace").decode(encoding),
            end="",
            flush=True,
        )
    print()


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20):,} MiB"
