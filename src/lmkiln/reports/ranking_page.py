"""The report on a sweep or a folder of runs: their ranking, and curves with a band over seeds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmkiln.reports import tables
from lmkiln.reports.charts import COLOURS, Line, chart, sheet
from lmkiln.reports.escaping import for_html
from lmkiln.reports.history import History
from lmkiln.reports.page import document, figure, grid
from lmkiln.reports.ranking import Group, Ranking
from lmkiln.terminal import printable

_AXES = {"step": "steps", "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds"}
_COLOURED, _GREY = COLOURS[:-1], "#aaa"
_MOST_POINTS = 60
_KEY = "A line is the mean over seeds, and its band goes from the lowest to the highest."


class Figure(NamedTuple):
    name: str  # For its file.
    title: str
    drawing: str


def ranking_page(ranking: Ranking, title: str) -> str:
    header, *body = tables.cells(ranking.rows())
    rows = ["".join(f"<th>{for_html(cell)}</th>" for cell in header)]
    for number, (rank, *others) in enumerate(body):
        key = f'<td><span class="key" style="background: {_colour(number)}"></span>{rank}</td>'
        rows.append(key + "".join(f"<td>{for_html(cell)}</td>" for cell in others))
    command = ranking.winner and ranking.winner.command
    errors = {x.path.name: x.error for own in ranking.groups for x in own.members if x.error}
    parts = [
        f"<h1>{for_html(title)}</h1>",
        f'<p class="notice">{for_html(" ".join(ranking.verdict()))}</p>',
        f"<p>To train it on a larger budget:</p><pre>{for_html(command)}</pre>" if command else "",
        f'<div class="scrolls"><table><tr>{"</tr><tr>".join(rows)}</tr></table></div>',
        grid((figure(x.title, x.drawing) for x in figures(ranking)), is_wide=True),
        f"<p>{_KEY}</p>",
        *(f"<p>{for_html(f'{name}: {error}')}</p>" for name, error in errors.items()),
    ]
    return document(title, parts)


def figures(ranking: Ranking) -> Iterator[Figure]:
    """Tokens and FLOPs are left out where some runs have other tokens, or no count."""
    if not (metric := ranking.metric):
        return
    for kind in ("validation", "training"):
        for axis, unit in _AXES.items():
            lines = [
                line
                for number, group in enumerate(ranking.groups)
                if (line := _line(group, kind, metric, axis, _colour(number)))
            ]
            if lines and (axis != "tokens" or metric == "loss"):
                title = f"{kind.capitalize()} {metric.replace('_', ' ')} by {unit}"
                drawing = chart(title, unit, lines[::-1], settled_from=0.2)  # The best on top.
                yield Figure(f"{kind}-{unit.lower()}", title, drawing)


def image(ranking: Ranking, shown: Sequence[Figure]) -> str:
    """An SVG file."""
    labels = (f"■ {printable(group.label)}" for group in ranking.groups)
    legend = list(zip(labels, _COLOURED, strict=False))
    if (others := len(ranking.groups) - len(legend)) > 0:
        legend.append((f"■ {others:,} more", _GREY))
    return sheet([(x.title, x.drawing) for x in shown], [*legend, (_KEY, "#555")])


def _colour(number: int) -> str:
    return _COLOURED[number] if number < len(_COLOURED) else _GREY


def _line(group: Group, kind: str, metric: str, axis: str, colour: str) -> Line | None:
    """As far as the shortest run goes. Under a budget of minutes, seeds have other steps."""
    curves = [x for own in group.members if len(x := _curve(own.history, kind, metric, axis))]
    if not curves or group.status == "diverged":
        return None
    xs = min(curves, key=lambda curve: curve[-1, 0])[:, 0]
    ys = np.array([np.interp(xs, *curve.T) for curve in curves])
    points = list(zip(xs.tolist(), ys.mean(0).tolist(), strict=True))
    band = list(zip(ys.min(0).tolist(), ys.max(0).tolist(), strict=True)) if curves[1:] else []
    return Line(points, colour, band=band, name=printable(group.label))


def _curve(history: History, kind: str, metric: str, axis: str) -> np.ndarray:
    """[N, 2], of the means of neighbouring points if there are many."""
    points = history.validations if kind == "validation" else history.points
    name, scale = ("tokens", history.flops_a_token) if axis == "flops" else (axis, 1)
    curve = np.array([(x[name] * scale, x[metric]) for x in points if metric in x and scale])
    if len(curve) <= _MOST_POINTS:
        return curve
    return np.array([part.mean(0) for part in np.array_split(curve, _MOST_POINTS)])
