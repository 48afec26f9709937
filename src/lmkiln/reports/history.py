"""A run's metrics over time, downsampled so that their size does not grow with its steps."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lmkiln.files import read_record
from lmkiln.reports.labels import LabelReport

FORMAT = 1
X_AXES = "step", "tokens", "seconds"  # Each point has these, as they were at its last step.

_MOST_POINTS = 400

Point = dict[str, float]


@dataclass
class History:
    facts: dict[str, str] = field(default_factory=dict)  # What was said before training.
    settings: str = ""  # TOML.
    status: Literal["running", "stopped", "finished", "diverged"] = "running"
    done: float = 0.0
    stride: int = 1  # Each of `points` holds the means of so many steps; the last, of up to that.
    points: list[Point] = field(default_factory=list)
    validations: list[Point] = field(default_factory=list)
    best: Point = field(default_factory=dict)
    samples: list[tuple[int, str]] = field(default_factory=list)
    skipped_steps: int = 0
    flops_a_token: float = 0.0  # Where they are known.
    # By the name of each file of --eval. A point also has the `duration` of its scoring.
    evaluations: dict[str, list[Point]] = field(default_factory=dict)
    labels: LabelReport | None = None
    format: int = FORMAT

    @property
    def is_sampled(self) -> bool:
        """Whether its validations scored only some of the held-out data."""
        return "sample" in self.facts.get("Validation", "")

    @property
    def before(self) -> Point:
        """The scores of the starting weights, if those were validated."""
        return next((point for point in self.validations[:1] if point["step"] == 0), {})

    def add_step(self, values: Mapping[str, float]) -> None:
        point = finite(values)
        before = (int(values["step"]) - 1) % self.stride  # Steps already in the last point.
        if before and self.points:
            old = self.points.pop()
            means = {k: x + (point.get(k, x) - x) / (before + 1) for k, x in old.items()}
            point = point | means | {name: point[name] for name in X_AXES}
        self.points.append(point)
        if len(self.points) >= _MOST_POINTS and before + 1 == self.stride:
            self.stride *= 2
            self.points = [_merged(self.points[n : n + 2]) for n in range(0, len(self.points), 2)]


def finite(values: Mapping[str, float]) -> Point:
    return {name: value for name, value in values.items() if math.isfinite(value)}


def _merged(points: list[Point]) -> Point:
    names = dict.fromkeys(name for point in points for name in point)
    means = {name: statistics.fmean(x[name] for x in points if name in x) for name in names}
    return means | {name: points[-1][name] for name in X_AXES}


def read_history(path: Path) -> History:
    return read_record(path, History, FORMAT)
