"""Line and bar charts as SVG, each complete in itself: for a page, or for a file of its own."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")

_WIDTH = 560
_CHARACTER_WIDTH = 6.8
_LONGEST_LABEL = 30
_MOST_POINTS = 400
_GRID = "#e4e4e4"


def line_chart(
    title: str,
    series: Mapping[str, Points],
    x_label: str,
    *,
    log_x: bool = False,
    percent: bool = False,
    dots: bool = False,
    x_marks: Mapping[str, float] | None = None,
    y_marks: Mapping[str, float] | None = None,
) -> str:
    """Draw a line for each series, from zero up. With `percent`, values are shares of one.

    The title names the vertical axis. Marks are labelled dashed lines, such as targets.
    """
    x_marks, y_marks = x_marks or {}, y_marks or {}
    parts, top = _heading(title, zip(series, _colours(), strict=False))
    left, right, bottom = 52, _WIDTH - 20, top + 200
    xs = [x for points in series.values() for x, _ in points] + list(x_marks.values())
    ys = [y for points in series.values() for _, y in points] + list(y_marks.values())
    x_ticks = _log_ticks(xs) if log_x else _ticks(max(xs, default=0))
    y_ticks = _ticks(1 if percent else max(ys, default=0))
    to_x = _scale(x_ticks, left, right, math.log if log_x else float)
    to_y = _scale(y_ticks, bottom, top, float)
    for tick in x_ticks:
        parts.append(_line(to_x(tick), top, to_x(tick), bottom, _GRID))
        parts.append(_text(to_x(tick), bottom + 16, _figure(tick), "middle"))
    for tick in y_ticks:
        parts.append(_line(left, to_y(tick), right, to_y(tick), _GRID))
        parts.append(_text(left - 6, to_y(tick) + 4, _figure(tick, percent), "end"))
    for points, colour in zip(series.values(), _colours(), strict=False):
        thinned = [*points[: -1 : len(points) // _MOST_POINTS + 1], *points[-1:]]
        path = " ".join(f"{to_x(x):.1f},{to_y(y):.1f}" for x, y in thinned)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [
            f'<circle cx="{to_x(x):.1f}" cy="{to_y(y):.1f}" r="3" fill="{colour}"/>'
            for x, y in (thinned if dots else ())
        ]
    for label, x in x_marks.items():
        parts.append(_line(to_x(x), top, to_x(x), bottom, "#222", dashes="4 3"))
        parts.append(_text(to_x(x), top - 4, label, "middle"))
    for label, y in y_marks.items():
        parts.append(_line(left, to_y(y), right, to_y(y), "#222", dashes="4 3"))
        parts.append(_text(left + 4, to_y(y) - 4, label))
    parts.append(_text((left + right) / 2, bottom + 34, x_label, "middle"))
    return _svg(title, parts, bottom + 44)


def bar_chart(
    title: str,
    groups: Mapping[str, Mapping[str, float]],
    *,
    percent: bool = False,
    marks: Mapping[str, float] | None = None,
) -> str:
    """Draw each group's values side by side. A name has the same colour in every group."""
    names = dict.fromkeys(name for values in groups.values() for name in values)
    colours = dict(zip(names, _colours(), strict=False))
    parts, top = _heading(title, colours.items())
    left, y = _label_width(groups), top
    values = [value for group in groups.values() for value in group.values()]
    most = 1 if percent else max([*values, *(marks or {}).values()], default=0) or 1
    to_x = _scale([0, most], left, _WIDTH - 56, float)
    for label, group in groups.items():
        parts.append(_text(left - 8, y + 7 * len(group) + 3, _short(label), "end"))
        for name, value in group.items():
            parts.append(_box(left, y, max(1, to_x(value) - left), 12, colours[name]))
            parts.append(_text(to_x(value) + 5, y + 10, _figure(value, percent)))
            y += 14
        y += 10
    for label, value in (marks or {}).items():
        parts.append(_line(to_x(value), top, to_x(value), y - 10, "#222", dashes="4 3"))
        parts.append(_text(to_x(value), top - 4, label, "middle"))
    return _svg(title, parts, y + 4)


def stacked_chart(
    title: str, bars: Mapping[str, Mapping[str, int]], colours: Mapping[str, str]
) -> str:
    """Draw one bar for each name, divided into its counts."""
    shown = {part: c for part, c in colours.items() if any(b.get(part) for b in bars.values())}
    parts, y = _heading(title, shown.items())
    left = _label_width(bars)
    for label, counts in bars.items():
        parts.append(_text(left - 8, y + 23, _short(label), "end"))
        x, total = left, sum(counts.values())
        for part, colour in shown.items():
            count = counts.get(part, 0)
            width = (_WIDTH - 12 - left) * count / total
            parts.append(_box(x, y, width, 38, colour))
            if width > _CHARACTER_WIDTH * len(f"{count:,}") + 4:
                parts.append(_text(x + width / 2, y + 23, f"{count:,}", "middle", "#fff"))
            x += width
        y += 48
    return _svg(title, parts, y + 4)


def _heading(title: str, legend: Iterable[tuple[str, str]]) -> tuple[list[str], float]:
    """Return the title and legend, and where the room below them starts."""
    parts = [f'<text x="12" y="22" font-size="14" font-weight="600">{escape(title)}</text>']
    x, y = 12.0, 42.0
    for name, colour in legend:
        width = 30 + _CHARACTER_WIDTH * len(_short(name))
        if x + width > _WIDTH:
            x, y = 12, y + 18
        parts += [_box(x, y - 10, 11, 11, colour), _text(x + 16, y, _short(name))]
        x += width
    return parts, y + 24


def _colours() -> Iterator[str]:
    while True:
        yield from COLOURS


def _ticks(most: float) -> list[float]:
    most = most or 1
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(step * power for step in (1, 2, 5, 10) if most / (step * power) <= 6)
    return [index * step for index in range(math.ceil(round(most / step, 6)) + 1)]


def _log_ticks(values: Sequence[float]) -> list[float]:
    powers = [math.log10(value) for value in values if value > 0] or [0.0]
    low = math.floor(min(powers))
    return [10.0**power for power in range(low, max(low + 1, math.ceil(max(powers))) + 1)]


def _scale(
    ticks: Sequence[float], start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    low, high = warp(ticks[0]), warp(ticks[-1])
    return lambda value: start + (end - start) * (warp(max(value, ticks[0])) - low) / (high - low)


def _figure(value: float, percent: bool = False) -> str:
    if percent:
        return f"{value:.0%}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _short(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[:14]}…{label[-15:]}"


def _label_width(labels: Iterable[str]) -> float:
    return 20 + _CHARACTER_WIDTH * max((len(_short(label)) for label in labels), default=0)


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#222") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, dashes: str = "none") -> str:
    path = f"M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"
    return f'<path d="{path}" stroke="{colour}" stroke-dasharray="{dashes}"/>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _svg(title: str, parts: Sequence[str], height: float) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height:.0f}" role="img" '
        f'aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="12">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )
