"""The `lmkiln` command: its subcommands, and how it ends."""

import atexit
import gc
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from lmkiln.cli import commands
from lmkiln.errors import UserError
from lmkiln.terminal import say

app = App(
    name="lmkiln",
    help="Pre-train a transformer language model on your own files, with your own vocabulary.",
    version=lambda: version("lmkiln"),
    default_parameter=Parameter(negative=(), json_list=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(commands.demo, sort_key=0)
app.command(commands.train, sort_key=1)
app.command(commands.generate, sort_key=2)
app.command(commands.evaluate, name="eval", sort_key=3)


def main() -> None:
    # Torch's million objects live to the end. Searching them for cycles, as they are made and
    # again at exit, takes most of a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app(exit_on_error=False, print_error=False)
    except (CycloptsError, UserError) as error:
        _fail(f"Error: {error}", status=2)
    except BrokenPipeError:  # The reader has all it wants, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"Error: {place}{error.strerror or error}.", status=2)
    except KeyboardInterrupt:
        _fail("Interrupted.", status=130)


def _fail(message: str, status: int) -> NoReturn:
    say(message, style="red")
    sys.exit(status)
