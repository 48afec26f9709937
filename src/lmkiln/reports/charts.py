"""Line charts as SVG. A plotting library would take a second from training to draw each page."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

COLOURS = "#d9622b", "#2b7bd9", "#2a9d62", "#a35cd6", "#c49a00", "#d6457f", "#1aa3b0", "#808080"
SVG_OPENING = '<svg xmlns="http://www.w3.org/2000/svg" class="lmkiln"'

_WIDTH, _HEIGHT = 360, 220
_COLUMNS = 2
_LINE = 20  # The height of a line of text.
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 346, 10, 184


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]
    colour: str
    is_faint: bool = False
    has_dots: bool = False
    band: Sequence[tuple[float, float]] = ()  # For each point, a low and a high value.
    name: str = ""


def chart(
    title: str,
    x_label: str,
    lines: Sequence[Line],
    from_zero: bool = False,
    settled_from: float = 0.05,
) -> str:
    """Unless it is `from_zero`, it leaves a loss's first plunge out, so that the rest shows: what
    comes before the fraction `settled_from` of a line.
    """
    points = [point for line in lines for point in line.points]
    longest = max(x for x, _ in points) or 1
    settled = [
        y for line in lines for x, y in line.points if x >= settled_from * line.points[-1][0]
    ]
    settled += [high for line in lines for _, high in line.band if not settled_from]
    xs = _ticks(0, longest)
    # A run that has diverged must not flatten the others.
    sane = 10 * max(1, min(line.points[0][1] for line in lines))
    highest = max(y for y in [*settled, min(y for _, y in points)] if from_zero or y <= sane)
    lows = [*(y for _, y in points), *(low for line in lines for low, _ in line.band)]
    ys = _ticks(0 if from_zero else min(lows), highest)

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        height = (y - ys[0]) / (ys[-1] - ys[0])
        return _LEFT + (_RIGHT - _LEFT) * x / longest, _BOTTOM - (_BOTTOM - _TOP) * min(99, height)

    def path(corners: Iterable[tuple[float, float]]) -> str:
        return " ".join("{:.1f},{:.1f}".format(*to_pixels(*corner)) for corner in corners)

    parts = []
    for y in ys:
        level = to_pixels(0, y)[1]
        parts.append(f'<path d="M{_LEFT} {level:.1f}H{_RIGHT}" stroke="#8884"/>')
        parts.append(_text(_LEFT - 6, level + 4, short(y), "end"))
    parts += [_text(to_pixels(x, 0)[0], _BOTTOM + 15, short(x)) for x in xs if x <= longest]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 5, x_label))
    for line in lines:
        style = f'stroke="{line.colour}" opacity="{0.45 if line.is_faint else 1}"'
        if line.band:
            spans = list(zip(line.points, line.band, strict=True))
            lower, upper = ([(x, span[side]) for (x, _), span in spans] for side in (0, 1))
            outline = path([*lower, *reversed(upper)])
            parts.append(f'<polygon points="{outline}" fill="{line.colour}" opacity="0.2"/>')
        name = f"<title>{escape(line.name)}</title>" if line.name else ""
        style += ' fill="none" stroke-width="1.6"'
        parts.append(f'<polyline points="{path(line.points)}" {style}>{name}</polyline>')
        for x, y in line.points if line.has_dots or len(line.points) == 1 else ():
            centre = 'cx="{:.1f}" cy="{:.1f}"'.format(*to_pixels(x, y))
            tip = f"<title>{y:.4g} at {escape(x_label)} {x:,.0f}</title>"
            parts.append(f'<circle {centre} r="2.4" fill="{line.colour}">{tip}</circle>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}" '
        f'font-size="11" font-family="sans-serif">{"".join(parts)}</svg>'
    )


def sheet(charts: Sequence[tuple[str, str]], legend: Sequence[tuple[str, str]]) -> str:
    """An SVG file of `charts`, each a title and its drawing, under a `legend` of coloured texts."""
    columns = _COLUMNS if charts[1:] else 1
    lines = [
        (line, colour) for text, colour in legend for line in textwrap.wrap(text, 55 * columns)
    ]
    parts = [
        f'<text x="12" y="{(number + 1) * _LINE}" fill="{colour}">{escape(line)}</text>'
        for number, (line, colour) in enumerate(lines)
    ]
    top = (len(lines) + 1) * _LINE
    cell_height = _LINE + _HEIGHT + _LINE // 2
    for number, (title, drawing) in enumerate(charts):
        row, column = divmod(number, columns)
        x, y = column * _WIDTH, top + row * cell_height
        parts.append(f'<text x="{x + _LEFT}" y="{y + 14}" font-weight="600">{escape(title)}</text>')
        parts.append(f'<svg x="{x}" y="{y + _LINE}" width="{_WIDTH}" height="{_HEIGHT}">')
        parts.append(f"{drawing}</svg>")
    height = top + math.ceil(len(charts) / columns) * cell_height
    return (
        f'{SVG_OPENING} width="{columns * _WIDTH}" height="{height}" font-size="12" '
        f'font-family="sans-serif"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(parts)}</svg>\n"
    )


def short(value: float) -> str:
    for power, suffix in zip(range(24, 0, -3), "YZEPTGMk", strict=True):
        if abs(value) >= (size := 10.0**power):
            return f"{value / size:.4g}{suffix}"
    return f"{value:.0e}".replace("e-0", "e-") if _is_tiny_and_round(value) else f"{value:.4g}"


def _is_tiny_and_round(value: float) -> bool:
    return 0 < abs(value) < 1e-3 and math.isclose(value, float(f"{value:.0e}"))


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="#888">{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span both."""
    high = max(high, low + (abs(low) / 100 or float(high <= low)))
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(n * unit for n in (1, 2, 5, 10) if (high - low) / (n * unit) <= 5.001)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]
