"""Shows how far a stream has been read again: a bar on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import Progress

from lmkiln.terminal import console, say, shows_progress_bar

_BAR_SECONDS, _LINE_SECONDS = 0.2, 10.0


@contextmanager
def replay_progress(steps: int, is_shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each of the steps."""
    if not is_shown:
        yield lambda: None
        return
    say(f"The dataset has no state_dict, so its first {steps:,} batches are replayed.")
    is_live = shows_progress_bar()
    interval = _BAR_SECONDS if is_live else _LINE_SECONDS
    bar = Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    task = bar.add_task("replaying", total=steps)
    done = 0
    due = time.monotonic() + interval

    def advance() -> None:
        nonlocal done, due
        done += 1
        if time.monotonic() < due and done < steps:
            return
        due = time.monotonic() + interval
        if is_live:
            bar.update(task, completed=done, refresh=True)
        else:
            say(f"{done / steps:4.0%}  replayed {done:,} of {steps:,} batches")

    with bar if is_live else nullcontext():
        yield advance
