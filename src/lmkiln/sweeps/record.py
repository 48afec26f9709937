"""sweep.json: what a sweep's runs have in common, and how far each has got."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from lmkiln.files import read_record, write_json
from lmkiln.run.folder import SWEEP

FORMAT = 1


@dataclass
class Entry:
    """A combination of settings."""

    settings: dict[str, Any]
    runs: list[str]  # Folders within the sweep's, one for each seed.
    command: str  # It trains with those settings on a larger budget.


@dataclass
class SweepRecord:
    shared: dict[str, Any]  # The settings outside the grid, and the data's fingerprint.
    vocab_size: int | None  # The sizing rule's, for all runs.
    entries: list[Entry] = field(default_factory=list)
    flops: float = 0.0  # Of a rank, as timed once, so that a budget of minutes sizes all alike.
    # Fingerprints of the files of --from, --vocab and --model, by the setting and its value.
    starting_files: dict[str, str] = field(default_factory=dict)
    rungs: list[float] = field(default_factory=list)  # They stay when the grid grows.
    errors: dict[str, str] = field(default_factory=dict)  # By run.
    format: int = FORMAT

    def save(self, folder: Path) -> None:
        write_json(folder / SWEEP, msgspec.to_builtins(self))


def read_sweep(folder: Path) -> SweepRecord:
    return read_record(folder / SWEEP, SweepRecord, FORMAT)
