"""The scores of `--eval` over a run: which are kept, and their charts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lmkiln.evaluation.names import BASELINES, STANDARD_ERROR
from lmkiln.reports.charts import Line, chart
from lmkiln.reports.history import X_AXES, History, Point, finite
from lmkiln.terminal import printable

_NOT_THE_MODELS = *BASELINES, "trained_fraction"  # How such scores' names begin.


def followed(scores: Mapping[str, Any]) -> Point:
    """Of what `eval` gives, those that training changes. Its counts are whole numbers."""
    own = {name: value for name, value in scores.items() if not name.startswith(_NOT_THE_MODELS)}
    return finite({name: float(value) for name, value in own.items() if isinstance(value, float)})


def summary_line(point: Point) -> str:
    def shown(name: str) -> str:
        error = f" ± {point[name + STANDARD_ERROR]:.4f}" if name + STANDARD_ERROR in point else ""
        return f"{name.replace('_', ' ')} {point[name]:.4f}{error}"

    return ", ".join(map(shown, _names(point)))


def evaluation_charts(
    runs: Sequence[tuple[History, str]], x_axis: str
) -> Iterator[tuple[str, str]]:
    """Titles and drawings, for histories with their colours. A band is one standard error wide on
    either side.
    """
    lines: dict[str, list[Line]] = {}
    for history, colour in runs:
        for data, points in history.evaluations.items():
            for name in dict.fromkeys(name for point in points for name in _names(point)):
                own = [point for point in points if name in point]
                spreads = [(x[name], x.get(name + STANDARD_ERROR, 0.0)) for x in own]
                curve = [(point[x_axis], point[name]) for point in own]
                band = [(value - error, value + error) for value, error in spreads]
                title = f"{name.replace('_', ' ').capitalize()} on {data}"
                lines.setdefault(title, []).append(Line(curve, colour, has_dots=True, band=band))
    for title, drawn in lines.items():
        yield printable(title), chart(printable(title), x_axis, drawn, settled_from=0)


def _names(point: Point) -> list[str]:
    """Perplexity only repeats the loss."""
    others = (*X_AXES, "duration", "perplexity")
    return [name for name in point if not (name in others or name.endswith(STANDARD_ERROR))]
