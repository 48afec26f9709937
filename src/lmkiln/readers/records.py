"""What every format's reader shares: numbered records, their limits, and how faults are told."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from lmkiln.errors import UserError

LARGEST_RECORD = 2**27  # Characters, or bytes in a binary format. The Bible has 2**22.
DEEPEST_RECORD = 256
TOO_LARGE = f"it is too large: the limit for a record is {LARGEST_RECORD:,} characters."

# The line or record number, from 1, and a string, a list, a dict of fields or an array.
Records = Iterator[tuple[int, Any]]


@dataclass
class Faults:
    """Where the reader of one file reports. A report raises, unless bad records are skipped."""

    path: Path
    unit: str = "line"
    skip_bad: bool = False
    skipped: int = 0
    first: str | None = None
    abandoned: str | None = None

    def bad_record(self, number: int, reason: str) -> None:
        """`reason` is the cause, and the remedy if there is one of its own, as sentences."""
        message = f"{self.place(number)}: {reason}"
        if not self.skip_bad:
            raise UserError(f"{message} --skip-bad passes over bad records.")
        self.skipped += 1
        self.first = self.first or message

    def damage(self, number: int, reason: str) -> None:
        """The next record cannot be found, so the reader ends after this."""
        message = f"{self.place(number)}: {reason}"
        if not self.skip_bad:
            skipped = "the rest of the file" if number > 1 else "the file"
            raise UserError(f"{message} --skip-bad passes over {skipped}.")
        self.skipped += 1
        self.abandoned = message

    def place(self, number: int) -> str:
        """0 is the file as a whole."""
        return f"{self.path}, {self.unit} {number}" if number else str(self.path)


def bounded_lines(stream: TextIO) -> Iterator[str | None]:
    """None stands for a line over the limit, which is never held whole."""
    while line := stream.readline(LARGEST_RECORD + 1):
        if len(line) <= LARGEST_RECORD or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = stream.readline(2**16)
