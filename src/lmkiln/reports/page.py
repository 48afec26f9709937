"""The report: one page for one run or several, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from importlib import resources
from typing import NamedTuple

from lmkiln.reports.charts import COLOURS, Line, chart, short
from lmkiln.reports.history import PLACES, History, Point
from lmkiln.terminal import printable

OPENING = '<!DOCTYPE html>\n<html lang="en"><meta name="generator" content="lmkiln">'

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_OF_TRAINING = {"lr": "Learning rate", "speed": "Tokens a second", "gradient_norm": "Gradient norm"}


class _Run(NamedTuple):
    name: str
    history: History
    colour: str


def page(histories: Mapping[str, History], reloads: bool = False) -> str:
    runs = [_Run(*item, COLOURS[n % len(COLOURS)]) for n, item in enumerate(histories.items())]
    title = _text(", ".join(histories))
    style = (resources.files(__package__) / "page.css").read_text(encoding="utf-8")
    parts = [
        OPENING,
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta http-equiv="refresh" content="20">' * reloads,
        f"<title>{title}</title><style>{style}</style>",
        "<h1>Runs compared</h1>" * (len(runs) > 1),
        *(_headline(run, "h3" if runs[1:] else "h1") for run in runs),
        _grid(_figures(runs)),
        "<p>Dots are validations. The faint line beside them is training.</p>",
    ]
    if samples := [_sample(run, *x, bool(runs[1:])) for run in runs for x in run.history.samples]:
        parts += "<h2>Samples</h2>", _grid(samples)
    parts += "<h2>Data and model</h2>", *(_facts(run, bool(runs[1:])) for run in runs)
    return "\n".join(parts) + "\n</html>\n"


def _headline(run: _Run, tag: str) -> str:
    history, tiles = run.history, {}
    for name, value in _distinct(history.best).items():
        tiles[f"Validation {_label(name)}"] = f"{value:.4f}"
    if history.points:
        step, tokens, seconds = (history.points[-1][name] for name in PLACES)
        tiles |= {"Steps": f"{step:,.0f}", "Tokens": short(float(f"{tokens:.3g}"))}
        tiles["Time"] = str(timedelta(seconds=round(seconds)))
    tiles.pop("Validation step", None)
    status = history.status + f" at {history.done:.0%}" * (history.done < 1)
    if history.skipped_steps:
        tiles["Skipped steps"] = f"{history.skipped_steps:,}"
    cells = (f"<div><dt>{_text(k)}</dt><dd>{_text(x)}</dd></div>" for k, x in tiles.items())
    return (
        f"<{tag}>{_name(run)} <small>{status}</small></{tag}>"
        f'<dl class="tiles">{"".join(cells)}</dl>'
    )


def _figures(runs: Sequence[_Run]) -> Iterable[str]:
    """Runs may differ in their batches, so several are laid out by tokens."""
    across = "tokens" if runs[1:] else "step"
    lasts = (x for run in runs for x in (*run.history.points[-1:], *run.history.validations[-1:]))
    names = dict.fromkeys(name for x in lasts for name in _distinct(x) if name not in PLACES)
    scores = [name for name in names if name not in _OF_TRAINING]
    charts = [(name, across) for name in scores]
    if runs[1:] and scores:
        charts.append(("bits_per_byte" if "bits_per_byte" in scores else scores[0], "seconds"))
    for name, axis in charts + [(name, across) for name in _OF_TRAINING]:
        lines = []
        for _, history, colour in runs:
            held = _curve(history.validations, axis, name)
            lines += [Line(_curve(history.points, axis, name), colour, is_faint=bool(held))]
            lines += [Line(held, colour, has_dots=True)]
        if lines := [line for line in lines if line.points]:
            title = _OF_TRAINING.get(name) or _label(name).capitalize()
            drawing = chart(title, axis, lines, from_zero=name in _OF_TRAINING)
            yield f"<figure><figcaption>{_text(title)}</figcaption>{drawing}</figure>"


def _distinct(point: Point) -> Point:
    """Without a term that is the whole loss."""
    return {k: x for k, x in point.items() if not (k.endswith("_loss") and x == point.get("loss"))}


def _curve(points: Sequence[Point], across: str, name: str) -> list[tuple[float, float]]:
    return [(point[across], point[name]) for point in points if name in point]


def _sample(run: _Run, step: int, text: str, named: bool) -> str:
    heading = f"{_name(run)}, step {step:,}" if named else f"Step {step:,}"
    return f'<section><h3>{heading}</h3><pre dir="auto">\n{_text(text)}</pre></section>'


def _facts(run: _Run, named: bool) -> str:
    rows = (f"<dt>{_text(k)}</dt><dd>{_text(x)}</dd>" for k, x in run.history.facts.items())
    return (
        f"<h3>{_name(run)}</h3>" * named
        + f'<dl class="facts">{"".join(rows)}</dl>'
        + f"<details><summary>Settings</summary><pre>{_text(run.history.settings)}</pre></details>"
    )


def _name(run: _Run) -> str:
    return f'<span class="key" style="background: {run.colour}"></span>{_text(run.name)}'


def _grid(cells: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(cells)}</div>'


def _label(name: str) -> str:
    return name.replace("_", " ")


def _text(text: str) -> str:
    return html.escape(printable(text))
