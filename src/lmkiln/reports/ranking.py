"""Ranks groups of runs by their mean over seeds, and judges the winner's lead."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkiln.reports.comparison import Basis, shares_unit
from lmkiln.reports.history import History

_SIGNIFICANCE = 0.05
_STATUSES = "diverged", "failed", "running", "stopped", "finished"  # A group has its runs' first.


@dataclass(frozen=True)
class Member:
    path: Path
    history: History
    basis: Basis | None  # None until its training has begun.
    error: str | None = None

    @property
    def status(self) -> str:
        return "failed" if self.error and self.history.status != "diverged" else self.history.status


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seeds."""

    label: str
    settings: Mapping[str, Any]
    members: Sequence[Member]
    command: str | None = None  # That trains with its settings on a larger budget.

    @property
    def status(self) -> str:
        return min((member.status for member in self.members), key=_STATUSES.index)

    @property
    def done(self) -> float:
        return min(1 if x.status == "finished" else x.history.done for x in self.members)

    def scores(self, metric: str | None) -> list[float]:
        """None at all if a seed has diverged or failed, since the others would flatter it."""
        if metric is None or self.status in ("diverged", "failed"):
            return []
        return [x.history.best[metric] for x in self.members if metric in x.history.best]


def label_of(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in settings.items())


def value_text(value: Any) -> str:
    return (
        "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


class Ranking:
    """The best group first. One that stopped early comes after all that went further."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._bases = [x.basis for group in groups for x in group.members if x.basis]
        # A classifier's loss rises with its confidence, while its accuracy still gains.
        has_brier = any("brier" in x.history.best for group in groups for x in group.members)
        metrics = ("brier",) if has_brier else ("loss", "bits_per_byte")
        self.metric = next((x for x in metrics if shares_unit(self._bases, x)), None)

        def badness(group: Group) -> tuple[float, float]:
            scores = group.scores(self.metric)
            if not scores:
                return math.inf, 0
            _, rung = math.frexp(group.done or 2**-99)  # Runs pause a little past a power of two.
            return -rung, statistics.fmean(scores)

        self.groups = sorted(groups, key=badness)

    @property
    def winner(self) -> Group | None:
        first = self.groups[0]
        return first if first.status == "finished" and first.scores(self.metric) else None

    def rows(self) -> list[dict[str, Any]]:
        """What `lmkiln sweep --json` prints."""
        rows = []
        for group in self.groups:
            scores = group.scores(self.metric)
            row = {
                "settings": dict(group.settings),
                "mean": statistics.fmean(scores) if scores else None,
                "std": statistics.stdev(scores) if scores[1:] else None,
                "runs": [str(member.path) for member in group.members],
                "scores": scores,
                "metric": self.metric,
                "status": group.status,
                "done": group.done,
            }
            if errors := [member.error for member in group.members if member.error]:
                row["error"] = errors[0]
            if group is self.winner:
                lead, p_value = self._lead()
                is_beyond = None if p_value is None else p_value < _SIGNIFICANCE
                row |= {"lead": lead, "p_value": p_value, "beyond_noise": is_beyond}
                row |= {"at_edge": list(self._edges()), "command": group.command}
            rows.append(row)
        return rows

    def verdict(self) -> list[str]:
        """Sentences."""
        if self.metric is None:
            return ["These runs have different objectives, so no score can rank them."]
        if len({basis.validation_data for basis in self._bases}) > 1:
            return [
                "These runs were validated on different data, so their order means little. "
                "To rank them, run lmkiln eval with each on the same files."
            ]
        if not (winner := self.winner):
            return ["No combination has finished with a validation score, so there is no winner."]
        lines = [f"The best is {winner.label}."] if self.groups[1:] else []
        lead, p_value = self._lead()
        if lead is not None and p_value is None:
            lines.append(
                f"It leads by {lead:.4f}. One seed cannot tell that from noise: use three."
            )
        elif p_value is not None:
            is_within = "beyond" if p_value < _SIGNIFICANCE else "within"
            lines.append(f"Its lead of {lead:.4f} is {is_within} the noise (p = {p_value:.2g}).")
        edges = self._edges()
        for name, side in edges.items():
            lines.append(f"It lies at the edge of the grid: try a {side} {name}.")
        if not edges and self._numeric_axes():
            lines.append("It lies inside the grid.")
        return lines

    def _lead(self) -> tuple[float | None, float | None]:
        """Over the runner-up, and how often noise alone would give as much."""
        finished = [x.scores(self.metric) for x in self.groups if x.status == "finished"]
        if len(finished) < 2 or not finished[1]:
            return None, None
        first, second = finished[:2]
        lead = statistics.fmean(second) - statistics.fmean(first)
        return lead, _t_test(first, second) if first[1:] and second[1:] else None

    def _numeric_axes(self) -> dict[str, set[float]]:
        names = self.groups[0].settings
        axes = {x: [group.settings.get(x) for group in self.groups] for x in names}
        numbers = {x: {v for v in own if type(v) in (int, float)} for x, own in axes.items()}
        return {x: own for x, own in numbers.items() if len(own) > 1 and names[x] in [*own]}  # type: ignore[misc]

    def _edges(self) -> dict[str, str]:
        """Nothing lies below 0."""
        best = self.groups[0].settings
        return {
            name: "higher" if best[name] == max(values) else "lower"
            for name, values in self._numeric_axes().items()
            if best[name] in (min(values), max(values)) and best[name] != 0
        }


def _t_test(first: Sequence[float], second: Sequence[float]) -> float:
    """The two-sided p-value of Student's test, on the degrees of freedom that the smaller sample
    would give. Those are even, for which the distribution is a finite series.
    """
    error = math.sqrt(sum(statistics.variance(x) / len(x) for x in (first, second)))
    difference = abs(statistics.fmean(first) - statistics.fmean(second))
    half = min(len(first), len(second)) - 1
    angle = math.atan2(difference, error * math.sqrt(2 * half))
    series = sum(math.comb(2 * n, n) / 4**n * math.cos(angle) ** (2 * n) for n in range(half))
    return max(0.0, 1 - math.sin(angle) * series)
