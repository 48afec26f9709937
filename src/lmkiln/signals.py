"""Graceful stopping: on a signal, the run finishes its step, saves a checkpoint and exits."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_NAMES = "SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"
STOPS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    """Passes the stop signals to `handler`. Outside the main thread it does nothing."""
    stops = STOPS if threading.current_thread() is threading.main_thread() else []
    stops = [number for number in stops if not _is_nohup(number)]
    previous = {number: signal.signal(number, lambda got, _: handler(got)) for number in stops}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextmanager
def suspending(send: Callable[[int], None]) -> Iterator[None]:
    """Has Ctrl-Z, and continuing after it, reach the processes that `send` signals."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return

    def suspend(*_: object) -> None:
        send(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)  # It returns once this process is continued.
        send(signal.SIGCONT)

    previous = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL if previous is None else previous)


def write_in_background() -> None:
    """For a process that writes to the terminal from outside its foreground."""
    if hasattr(signal, "SIGTTOU"):
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def _is_nohup(number: signal.Signals) -> bool:
    return number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0

    def __call__(self, number: int) -> None:
        if self.signal == number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.signal = number


def leave(number: int) -> NoReturn:
    """Exits as the signal would have, so that no caller mistakes the run for a finished one."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
