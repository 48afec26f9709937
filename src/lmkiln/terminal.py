"""Messages, on standard error, and results, on standard output. What they quote stays text."""

import math
import sys
from collections.abc import Iterable

from rich.console import Console

console = Console(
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
    """Spells out the control characters that a terminal would obey."""
    return text.translate(_ESCAPES)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style)


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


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
