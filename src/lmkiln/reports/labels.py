"""A classifier's part of the report: its confusion matrix, its labels, and its worst mistakes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lmkiln.reports.escaping import for_html

_LARGEST_MATRIX = 20  # Of more labels, those that are confused most.
_MOST_LISTED = 500


@dataclass(frozen=True)
class LabelFigures:
    label: str
    precision: float
    recall: float
    f1: float
    rows: int


@dataclass(frozen=True)
class Mistake:
    text: str
    label: str
    predicted: str
    score: float | None


@dataclass(frozen=True)
class LabelReport:
    """Of the best validation."""

    rows: int
    figures: list[LabelFigures] = field(default_factory=list)
    confusion: list[tuple[int, int, int]] = field(default_factory=list)  # True, predicted, count.
    mistakes: list[Mistake] = field(default_factory=list)


def sections(report: LabelReport, title: str) -> Iterator[str]:
    """`title` is HTML, and follows each heading."""
    if report.confusion:
        yield f"<h2>Confusion matrix{title}</h2>"
        yield from _matrix(report)
    if figures := [x for x in report.figures if x.rows or x.precision]:
        yield f"<h2>Labels, the weakest first{title}</h2>"
        weakest = sorted(figures, key=lambda x: (x.f1, -x.rows))[:_MOST_LISTED]
        rows = (
            [x.label, *(f"{y:.3f}" for y in (x.precision, x.recall, x.f1)), f"{x.rows:,}"]
            for x in weakest
        )
        yield _table(["Label", "Precision", "Recall", "F1", "Examples"], rows, "tall")
    if report.mistakes:
        has_scores = report.mistakes[0].score is not None
        yield f"<h2>{'Most confident mistakes' if has_scores else 'Largest errors'}{title}</h2>"
        yield f"<p>Among {report.rows:,} held-out examples. Some may be wrongly labelled.</p>"
        header = ["Text", "Label", "Predicted", *["Score"] * has_scores]
        rows = ([x.text, x.label, x.predicted, f"{x.score or 0:.3f}"] for x in report.mistakes)
        yield _table(header, (row[: len(header)] for row in rows), "prose")


def _matrix(report: LabelReport) -> Iterator[str]:
    counts = {(true, predicted): count for true, predicted, count in report.confusion}
    worst_first = sorted(counts, key=lambda cell: (cell[0] == cell[1], -counts[cell]))
    present = list(dict.fromkeys(label for cell in worst_first for label in cell))
    shown = sorted(present[:_LARGEST_MATRIX])
    part = f" These are the {len(shown)} most confused of {len(present):,} labels."
    part *= len(present) > len(shown)
    yield f"<p>A row is a true label, and a column a predicted one.{part}</p>"
    names = [for_html(report.figures[label].label) for label in shown]
    lines = ["<tr><td></td>" + "".join(f'<th scope="col"><span>{x}</span></th>' for x in names)]
    for true, name in zip(shown, names, strict=True):
        total = report.figures[true].rows
        cells = (_cell(counts.get((true, x), 0), total, x == true) for x in shown)
        lines.append(f'<tr><th scope="row">{name}</th>{"".join(cells)}')
    yield f'<div class="scrolls"><table class="matrix">{"".join(lines)}</table></div>'


def _cell(count: int, total: int, is_right: bool) -> str:
    if not count:
        return "<td></td>"
    opacity = round(255 * (0.15 + 0.55 * count / total))
    return (
        f'<td style="background: #{"2a9d5c" if is_right else "d63b3b"}{opacity:02x}">{count:,}</td>'
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], style: str) -> str:
    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(
        "<tr>" + "".join(f'<td dir="auto">{for_html(cell)}</td>' for cell in row) for row in rows
    )
    return f'<div class="scrolls {style}"><table><tr>{head}{body}</table></div>'
