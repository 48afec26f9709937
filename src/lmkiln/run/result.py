"""What training returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Outcome = Literal["trained", "already_finished", "nothing_new", "paused"]  # Only a sweep pauses.


@dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever its path can.

    Where the data had nothing new for the run of `from_`, it is that run.
    """

    path: Path
    summary: Mapping[str, Any]  # What summary.json holds.
    outcome: Outcome = field(default="trained", compare=False)

    def __fspath__(self) -> str:
        return str(self.path)
