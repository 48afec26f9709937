"""The `lmkiln` command: its subcommands, and how it ends."""

import atexit
import gc
import os
import sys
from typing import Any, Literal, NoReturn

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError, UnusedCliTokensError

import lmkiln
from lmkiln.cli import (
    advice,
    asm,
    cache,
    chat,
    data,
    evaluation,
    outcomes,
    sweeping,
    training,
    using,
    vectors,
)
from lmkiln.compat import gpt2_chinese
from lmkiln.errors import LockedError, UserError, explaining_memory
from lmkiln.terminal import logger, printable

_TRY_LATER = 75  # EX_TEMPFAIL, of sysexits.h.

app = App(
    name="lmkiln",
    help="Pre-train a transformer language model on your own files, with your own vocabulary.",
    version=lambda: lmkiln.__version__,
    help_format="plaintext",  # Importing Markdown's parser would be a fifth of the start.
    default_parameter=Parameter(negative=(), json_list=False),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
app.command(training.demo, sort_key=0)
app.command(training.train, sort_key=1)
app.command(training.finetune, sort_key=1.25)
app.command(training.plan, sort_key=1.5)
app.command(sweeping.sweep, sort_key=1.75)
app.command(using.generate, sort_key=2)
app.command(chat.chat, sort_key=2.5)
app.command(using.predict, sort_key=3)
app.command(evaluation.evaluate, name="eval", sort_key=4)
app.command(vectors.embed, sort_key=4.25)
app.command(vectors.index, sort_key=4.5)
app.command(vectors.search, sort_key=4.75)
app.command(data.inspect, sort_key=5)
app.command(data.prepare, sort_key=6)
app.command(using.export, sort_key=7)
app.command(training.report, sort_key=7)
app.command(training.status, sort_key=7.5)

binaries = App(name="asm", help="Functions of x86-64 binaries, and search among them.", sort_key=8)
binaries.command(asm.extract, sort_key=0)
binaries.command(asm.embed, sort_key=1)
binaries.command(asm.compare, sort_key=2)
binaries.command(asm.index, sort_key=3)
binaries.command(asm.search, sort_key=4)
binaries.command(asm.diff, sort_key=5, usage="lmkiln asm diff [OPTIONS] [MODEL] OLD NEW")
app.command(binaries)

cached = App(name="cache", help="Show and free the cache of prepared data.", sort_key=9)
cached.command(cache.list_entries, name="list", sort_key=0)
cached.command(cache.prune, sort_key=1)
app.command(cached)

compat = App(
    name="compat",
    help="The scripts of the Chinese GPT-2, flag for flag.",
    default_parameter=Parameter(name_transform=lambda name: name),
    sort_key=99,
)
compat.command(gpt2_chinese.prepare, name="gpt2-prepare", sort_key=0)
compat.command(gpt2_chinese.train, name="gpt2-train", sort_key=1)
compat.command(gpt2_chinese.generate, name="gpt2-generate", sort_key=2)
app.command(compat)


@app.command(sort_key=100)
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes commands and flags. Source it when your shell starts.

    Parameters
    ----------
    shell
        The shell that it is for.
    """
    print(app.generate_completion(shell=shell))
    if shell == "zsh":  # Sourcing the script only defines its function.
        print("compdef _cyclopts_lmkiln lmkiln")


def main() -> None:
    # Torch's million objects live to the end. Searching them for cycles, as they are made and
    # again at exit, takes most of a second.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    run_command(sys.argv[1:])


class _Dash(str):
    """A lone "-" is a value, such as standard input. cyclopts would take it for a flag."""

    def startswith(self, *_: Any) -> bool:
        return False


def run_command(arguments: list[str]) -> None:
    try:
        tokens = [_Dash(token) if token == "-" else token for token in arguments]
        with explaining_memory():
            app(tokens, exit_on_error=False, print_error=False)
    except UnknownOptionError as error:
        _refuse(advice.for_unknown_flag(error, arguments), arguments)
    except UnusedCliTokensError as error:
        _refuse(advice.for_unused_arguments(error), arguments)
    except CycloptsError as error:
        _refuse(str(error), arguments)
    except UserError as error:
        _fail(f"Error: {error}", status=_TRY_LATER if isinstance(error, LockedError) else 2)
    except BrokenPipeError:  # The reader has all it wants, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"Error: {place}{error.strerror or error}.", status=2)
    except KeyboardInterrupt:
        _fail("Interrupted.", status=130)


def _refuse(message: str, arguments: list[str]) -> NoReturn:
    """For a command line that cannot be parsed."""
    if arguments[0] in outcomes.TRAINING_COMMANDS and "--json" in arguments:
        outcomes.print_failure(message)
    _fail(f"Error: {message}", status=2)


def _fail(message: str, status: int) -> NoReturn:
    logger.error("%s", printable(message), extra={"style": "red"})
    sys.exit(status)
