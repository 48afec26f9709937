"""Parallel text: two files, in which line n of one is the input for line n of the other."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lmkiln.errors import UserError
from lmkiln.readers.compression import READ_ERRORS, open_bytes, probe, unreadable
from lmkiln.readers.decoding import BAD_BYTE, as_text, not_valid
from lmkiln.readers.detection import DataFile
from lmkiln.readers.records import TOO_LARGE, Faults, bounded_lines

_HEAD = 2**20  # Characters, by which the kind of line end is told.


class _Line(NamedTuple):
    text: str
    fault: str | None = None

    @property
    def is_blank(self) -> bool:
        return not (self.fault or self.text.strip())


@dataclass
class _Side:
    """One pass over one of the files."""

    file: DataFile
    faults: Faults
    lines: int = 0
    last_filled: int = 0  # The number of the last line that is not blank.
    is_cut_short: bool = False

    def __iter__(self) -> Iterator[_Line]:
        if self.file.fault:
            self._stop(0, self.file.fault)
            return
        try:
            for line in _lines(self.file):
                self.lines += 1
                self.last_filled = self.last_filled if line.is_blank else self.lines
                yield line
        except READ_ERRORS as error:
            self._stop(self.lines + 1, unreadable(error))

    def accepts(self, number: int, line: _Line) -> bool:
        if line.fault:
            self.faults.bad_record(number, line.fault)
        return not line.fault

    def _stop(self, number: int, reason: str) -> None:
        self.faults.damage(number, reason)
        self.is_cut_short = True


def read_sentences(file: DataFile, faults: Faults) -> Iterator[str]:
    """Of one file alone. Blank lines count, so that each line gets its result."""
    side = _Side(file, faults)
    return (line.text for line in side if side.accepts(side.lines, line))


def read_parallel(
    inputs: DataFile, outputs: DataFile, input_faults: Faults, output_faults: Faults
) -> Iterator[tuple[str, str]]:
    """A blank or bad line takes its partner with it. Unequal lengths are an error, at the end."""
    first, second = _Side(inputs, input_faults), _Side(outputs, output_faults)
    both_blank = 0  # They count only once a sentence follows them.
    for number, (source, target) in enumerate(itertools.zip_longest(first, second), start=1):
        if first.is_cut_short or second.is_cut_short:
            return
        if source is None or target is None:
            continue
        if source.is_blank and target.is_blank:
            both_blank += 1
            continue
        for blank in range(number - both_blank, number):
            input_faults.empty_record(blank)
        both_blank = 0
        if source.is_blank or target.is_blank:
            (input_faults if source.is_blank else output_faults).empty_record(number)
        elif first.accepts(number, source) and second.accepts(number, target):
            yield source.text, target.text
    if not (first.is_cut_short or second.is_cut_short):
        _check_lengths(first, second)


def count_lines(file: DataFile) -> int:
    """Without blank ones at the end."""
    side = _Side(file, file.faults(skip_bad=True))
    for _ in side:
        pass
    return side.last_filled


def _check_lengths(first: _Side, second: _Side) -> None:
    if first.last_filled == second.last_filled:
        return
    if first.lines != second.lines:
        raise UserError(
            f"{first.file.source} has {first.last_filled:,} line(s), and {second.file.source} has "
            f"{second.last_filled:,}. Parallel files need equally many, since line n of one goes "
            "with line n of the other. Add or remove the lines that have no partner."
        )
    shorter, longer = sorted([first, second], key=lambda side: side.last_filled)
    finding = (
        f"its last sentence is on line {shorter.last_filled:,}, and that of {longer.file.source} "
        f"on line {longer.last_filled:,}."
    )
    advice = "If a line is missing before that, the pairs after it are wrong."
    shorter.faults.remarks = [*shorter.faults.remarks, (finding, advice)]


def _lines(file: DataFile) -> Iterator[_Line]:
    """Only a line feed ends a line, as for `wc -l`, unless the file has none."""
    assert file.encoding
    with as_text(probe(file.source, file.compression), file.encoding, newline="") as stream:
        head = stream.read(_HEAD)
    newline = "\n" if "\n" in head else None
    with open_bytes(file.source, file.compression) as raw:
        for line in bounded_lines(as_text(raw, file.encoding, newline)):
            if line is None:
                yield _Line("", TOO_LARGE)
            elif BAD_BYTE in line:
                yield _Line("", not_valid(file.encoding))
            else:  # Files that were joined have a byte order mark wherever one began.
                yield _Line(line.rstrip("\r\n").removeprefix("\ufeff"))
