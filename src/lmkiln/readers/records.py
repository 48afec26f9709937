"""What every format's reader shares: numbered records, their limits, and how faults are told."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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

    name: str
    unit: str = "line"
    skip_bad: bool = False
    bad: int = 0
    first_bad: str | None = None
    abandoned: str | None = None
    empty: int = 0  # Records whose text is null, missing or blank.
    first_empty: int = 0
    fruitless: str | None = None  # Why the file gave no document.
    remarks: Sequence[tuple[str, str]] = ()  # What was detected in the file, and advice on it.

    @property
    def skipped(self) -> int:
        return self.bad + self.empty + bool(self.abandoned)

    def bad_record(self, number: int, reason: str) -> None:
        """`reason` is the cause, and the remedy if there is one of its own, as sentences."""
        message = f"{self.place(number)}: {reason}"
        if not self.skip_bad:
            raise UserError(f"{message} --skip-bad passes over bad records.")
        self.bad += 1
        self.first_bad = self.first_bad or message

    def empty_record(self, number: int) -> None:
        self.empty += 1
        self.first_empty = self.first_empty or number

    def damage(self, number: int, reason: str) -> None:
        """The next record cannot be found, so the reader ends after this."""
        message = f"{self.place(number)}: {reason}"
        if not self.skip_bad:
            skipped = "the rest of the file" if number > 1 else "the file"
            raise UserError(f"{message} --skip-bad passes over {skipped}.")
        self.abandoned = message

    def no_document(self, reason: str, is_expected: bool) -> None:
        """An empty file `is_expected` among the parts of a job's output, or in a folder."""
        if self.bad or self.abandoned:  # Then that is the reason, and has been told.
            return
        self.fruitless = f"{self.name}: {reason}"
        if not (is_expected or self.skip_bad):
            raise UserError(self.fruitless)

    def place(self, number: int) -> str:
        """0 is the file as a whole."""
        return f"{self.name}, {self.unit} {number}" if number else self.name


def notices(faults: Sequence[Faults]) -> list[str]:
    """What the user should know of the files that were read. The gravest comes last."""
    remarked: dict[tuple[str, str], list[str]] = {}
    for file in faults:
        for remark in file.remarks:
            remarked.setdefault(remark, []).append(file.name)
    told = [
        f"{names[0]}{_and_more(names)}: {finding} {advice}".strip()
        for (finding, advice), names in remarked.items()
    ]
    if empty := [file for file in faults if file.empty]:
        count, first = sum(file.empty for file in empty), empty[0].place(empty[0].first_empty)
        told.append(f"Skipped {count:,} empty record(s), with no text. The first: {first}.")
    if fruitless := [file.fruitless for file in faults if file.fruitless]:
        told.append(f"{len(fruitless):,} file(s) gave no document. The first: {fruitless[0]}")
    told += [f"Skipped from here on: {file.abandoned}" for file in faults if file.abandoned]
    if bad := [file for file in faults if file.bad]:
        count = sum(file.bad for file in bad)
        told.append(f"Skipped {count:,} bad record(s). The first: {bad[0].first_bad}")
    return told


def _and_more(names: Sequence[str]) -> str:
    return f" and {len(names) - 1:,} more" if names[1:] else ""


def bounded_lines(stream: TextIO) -> Iterator[str | None]:
    """None stands for a line over the limit, which is never held whole."""
    while line := stream.readline(LARGEST_RECORD + 1):
        if len(line) <= LARGEST_RECORD or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = stream.readline(2**16)
