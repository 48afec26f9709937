"""The report: one page for one run or several, with no script and nothing to fetch."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from importlib import resources
from typing import NamedTuple

from lmkiln.reports.charts import COLOURS, Line, chart, sheet, short
from lmkiln.reports.comparison import Basis, shares_unit
from lmkiln.reports.escaping import for_html
from lmkiln.reports.evaluations import evaluation_charts
from lmkiln.reports.history import X_AXES, History, Point
from lmkiln.reports.labels import sections
from lmkiln.terminal import printable

OPENING = '<!DOCTYPE html>\n<html lang="en"><meta name="generator" content="lmkiln">'

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_KEY = "Dots are validations. The faint line beside them is training."
_TRAINING_CHARTS = {
    "lr": "Learning rate",
    "speed": "Tokens a second",
    "gradient_norm": "Gradient norm",
}


class _Run(NamedTuple):
    name: str
    history: History
    colour: str
    basis: Basis


def page(
    histories: Mapping[str, History],
    reloads: bool = False,
    bases: Mapping[str, Basis] | None = None,
) -> str:
    """Several runs need their `bases`, by the same names."""
    runs = _runs(histories, bases)
    metrics = _shared_metrics(runs)
    parts = [
        "<h1>Runs compared</h1>" if len(runs) > 1 else "",
        *(f'<p class="notice">{for_html(notice)}</p>' for notice in _notices(runs, metrics)),
        *(_headline(run, "h3" if runs[1:] else "h1", metrics) for run in runs),
        grid(figure(*found) for found in _charts(runs, metrics)),
        f"<p>{_KEY}</p>",
    ]
    if samples := [_sample(run, *x, bool(runs[1:])) for run in runs for x in run.history.samples]:
        parts += "<h2>Samples</h2>", grid(samples)
    for run in runs:
        if run.history.labels:
            parts += sections(run.history.labels, f" of {_name(run)}" * bool(runs[1:]))
    parts += "<h2>Data and model</h2>", *(_facts(run, bool(runs[1:])) for run in runs)
    return document(", ".join(histories), parts, reloads)


def document(title: str, parts: Iterable[str], reloads: bool = False) -> str:
    style = (resources.files(__package__) / "page.css").read_text(encoding="utf-8")
    head = [
        OPENING,
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta http-equiv="refresh" content="20">' if reloads else "",
        f"<title>{for_html(title)}</title><style>{style}</style>",
    ]
    return "\n".join([*head, *parts]) + "\n</html>\n"


def image(histories: Mapping[str, History], bases: Mapping[str, Basis] | None = None) -> str:
    """The page's charts alone, as an SVG file."""
    runs = _runs(histories, bases)
    metrics = _shared_metrics(runs)
    legend = [(f"■ {printable(run.name)}", run.colour) for run in runs]
    legend += [(printable(note), "#555") for note in (*_notices(runs, metrics), _KEY)]
    return sheet(list(_charts(runs, metrics)), legend)


def _runs(histories: Mapping[str, History], bases: Mapping[str, Basis] | None) -> list[_Run]:
    return [
        _Run(name, history, COLOURS[n % len(COLOURS)], bases[name] if bases else Basis())
        for n, (name, history) in enumerate(histories.items())
    ]


def _shared_metrics(runs: Sequence[_Run]) -> list[str]:
    """Those that have one unit in all the runs that report them. "tokens" is one."""
    reporters: dict[str, list[Basis]] = {}
    for run in runs:
        for point in (*run.history.points[-1:], *run.history.validations[-1:], run.history.best):
            for name in _distinct(point):
                reporters.setdefault(name, []).append(run.basis)
    names = [name for name, bases in reporters.items() if shares_unit(bases, name)]
    return sorted(names, key=lambda name: name != "bits_per_byte") if runs[1:] else names


def _notices(runs: Sequence[_Run], metrics: Sequence[str]) -> Iterable[str]:
    groups: dict[object, list[str]] = {}
    for run in runs:
        if run.history.best:
            groups.setdefault(run.basis.validation_data, []).append(run.name)
    if len(groups) > 1:
        sets = "; ".join(" and ".join(names) for names in groups.values())
        yield (
            f"These runs were validated on different data ({sets}), so their scores cannot be "
            "ranked. To rank them, run lmkiln eval with each on the same files."
        )
    if not shares_unit([run.basis for run in runs], "loss"):
        has_one_objective = len({run.basis.objective for run in runs}) == 1
        cause = "tokenizers" if has_one_objective else "objectives, or other settings of one"
        has_bytes = has_one_objective and "bits_per_byte" in metrics
        advice = ": compare them by bits per byte" if has_bytes else ""
        yield (
            f"These runs have different {cause}. Only figures in a unit that they share are shown"
            f"{advice}. Each run's own report has the rest."
        )


def _headline(run: _Run, tag: str, metrics: Sequence[str]) -> str:
    history = run.history
    best = _distinct(history.best)
    sample = ", on a sample" if history.is_sampled else ""
    tiles = {}
    for name in metrics:
        if name in best and name not in X_AXES:
            before = f"{history.before[name]:.4f} → " if name in history.before else ""
            tiles[f"Validation {_label(name)}{sample}"] = f"{before}{best[name]:.4f}"
    if history.points:
        step, tokens, seconds = (history.points[-1][name] for name in X_AXES)
        tiles["Steps"] = f"{step:,.0f}"
        if "tokens" in metrics:
            tiles["Tokens"] = short(float(f"{tokens:.3g}"))
        tiles["Time"] = str(timedelta(seconds=round(seconds)))
    status = f"{history.status} at {history.done:.0%}" if history.done < 1 else history.status
    if history.skipped_steps:
        tiles["Skipped steps"] = f"{history.skipped_steps:,}"
    cells = (f"<div><dt>{for_html(k)}</dt><dd>{for_html(x)}</dd></div>" for k, x in tiles.items())
    return (
        f'<{tag}>{_name(run)} <small class="{history.status}">{status}</small></{tag}>'
        f'<dl class="tiles">{"".join(cells)}</dl>'
    )


def _charts(runs: Sequence[_Run], metrics: Sequence[str]) -> Iterable[tuple[str, str]]:
    """Titles and drawings. Runs may differ in their batches, so several go by tokens, or time."""
    x_axis = "step" if len(runs) == 1 else "tokens" if "tokens" in metrics else "seconds"
    yield from evaluation_charts([(run.history, run.colour) for run in runs], x_axis)
    scores = [name for name in metrics if name not in (*_TRAINING_CHARTS, *X_AXES)]
    charts = [(name, x_axis) for name in scores]
    if x_axis == "tokens" and scores:
        charts.append((scores[0], "seconds"))
    for name in _TRAINING_CHARTS:
        if name != "speed" or "tokens" in metrics:
            charts.append((name, x_axis))
    for name, axis in charts:
        lines = []
        for _, history, colour, _ in runs:
            validations = _curve(history.validations, axis, name)
            lines += [Line(_curve(history.points, axis, name), colour, is_faint=bool(validations))]
            lines += [Line(validations, colour, has_dots=True)]
        if lines := [line for line in lines if line.points]:
            title = _TRAINING_CHARTS.get(name) or _label(name).capitalize()
            crops = {} if any(not line.has_dots for line in lines) else {"settled_from": 0.0}
            drawing = chart(title, axis, lines, name in _TRAINING_CHARTS, **crops)
            yield printable(title), drawing


def figure(title: str, drawing: str) -> str:
    return f"<figure><figcaption>{for_html(title)}</figcaption>{drawing}</figure>"


def _distinct(point: Point) -> Point:
    """Without a term that is the whole loss."""
    return {k: x for k, x in point.items() if not (k.endswith("_loss") and x == point.get("loss"))}


def _curve(points: Sequence[Point], x_axis: str, name: str) -> list[tuple[float, float]]:
    return [(point[x_axis], point[name]) for point in points if name in point]


def _sample(run: _Run, step: int, text: str, named: bool) -> str:
    when = f"step {step:,}" if step else "before training"
    heading = f"{_name(run)}, {when}" if named else when.capitalize()
    return f'<section><h3>{heading}</h3><pre dir="auto">\n{for_html(text)}</pre></section>'


def _facts(run: _Run, named: bool) -> str:
    rows = (f"<dt>{for_html(k)}</dt><dd>{for_html(x)}</dd>" for k, x in run.history.facts.items())
    heading = f"<h3>{_name(run)}</h3>" if named else ""
    return (
        f'{heading}<dl class="facts">{"".join(rows)}</dl>'
        f"<details><summary>Settings</summary><pre>{for_html(run.history.settings)}</pre></details>"
    )


def _name(run: _Run) -> str:
    return f'<span class="key" style="background: {run.colour}"></span>{for_html(run.name)}'


def grid(cells: Iterable[str], is_wide: bool = False) -> str:
    return f'<div class="grid{" wide" * is_wide}">{"".join(cells)}</div>'


def _label(name: str) -> str:
    return name.replace("_", " ")
