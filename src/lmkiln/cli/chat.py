"""`lmkiln chat`: a conversation in the terminal, or through a pipe."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from lmkiln.cli import flags
from lmkiln.cli.options import keywords, option_group
from lmkiln.config import values
from lmkiln.config.generation import ChatSampling
from lmkiln.errors import UserError
from lmkiln.terminal import say, show, warn

Sampling = option_group("Sampling", ChatSampling)
SAMPLING = Sampling()


def chat(
    model: flags.Model,
    /,
    *,
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    context: int | None = None,
    sampling: Sampling = SAMPLING,
    loading: flags.Loading = flags.LOADING,
) -> None:
    """Talk to a model that has a chat template. Each line of standard input is a turn.

    Ctrl-C ends a reply, and Ctrl-D leaves. Where the model's generation config has a setting for
    sampling, that is its default.

    Parameters
    ----------
    system
        The system prompt. By default the chat template's own, if it has one.
    context
        The most tokens that the model reads. By default all its positions.
    """
    options = keywords(sampling)
    values.decode(ChatSampling, options)  # Before the model takes its time to load.
    conversation = loading.load(model).chat(system, context=context, **options)
    is_typed = sys.stdin.isatty()
    for turn in _typed_lines() if is_typed else sys.stdin:
        if not turn.strip():
            continue
        try:
            show(conversation.stream(turn.rstrip("\r\n")))
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print()
        except UserError as error:
            if not is_typed:
                raise
            warn(str(error))
        if conversation.finish_reason == "length":
            warn("The reply was cut at --max-tokens, or at the end of the context.")


def _typed_lines() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C clears the line, as in a shell."""
    with suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` line editing and a history.
    say("Ctrl-C ends a reply, and Ctrl-D leaves.")
    while True:
        try:
            if not sys.stdout.isatty():  # The replies alone go to a file.
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
