"""Small line charts as SVG text, with no script, font or file behind them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle

from evictd.trials.timeline import Sample
from evictd_core.errors import printable

# Mostly Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31")
RED, GREY, BLACK = "#d55e00", "#767676", "#111"

_WIDTH, _PLOT_HEIGHT = 720, 230
_LEFT, _RIGHT, _BELOW = 72, 32, 48
_LEGEND_LINE, _LETTER_WIDTH, _LONGEST_NAME = 20, 7.5, 48


@dataclass(frozen=True, kw_only=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    colour: str
    dashed: bool = False
    marked: bool = False
    """Whether each point is a measurement, which gets a dot and a tooltip."""


@dataclass(frozen=True, kw_only=True)
class Axis:
    title: str
    label: Callable[[float], str]
    ticks: Sequence[float]
    """In rising order. The first and the last are the ends of the axis."""
    logarithmic: bool = False

    def fraction(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)


def round_ticks(highest: float, *, lowest: float = 0) -> list[float]:
    """About five round numbers that span the range."""
    span = highest - lowest or 1
    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 6)
    first = math.floor(lowest / step)
    return [step * n for n in range(first, max(first + 1, math.ceil(highest / step)) + 1)]


def bytes_axis(title: str, highest: int) -> Axis:
    step = 1 << (highest // 8).bit_length()
    return Axis(title=title, label=_short_size, ticks=range(0, highest + step, step))


def doubling_bytes_axis(title: str, sizes: Sequence[float]) -> Axis:
    first = math.floor(math.log2(min(sizes)))
    last = max(first + 1, math.ceil(math.log2(max(sizes))))
    stride = math.ceil((last - first) / 8)
    ticks = [2.0**power for power in range(first, last + stride, stride)]
    return Axis(title=title, label=_short_size, ticks=ticks, logarithmic=True)


def count_axis(title: str, count: int) -> Axis:
    ticks = [tick for tick in round_ticks(count) if tick < 0.9 * count and tick == int(tick)]
    return Axis(title=title, label="{:,.0f}".format, ticks=[*ticks, count])


def level(name: str, value: float, x: Axis, colour: str) -> Series:
    """A dashed line across the chart."""
    return Series(name=name, points=[(x.ticks[0], value), (x.ticks[-1], value)], colour=colour, dashed=True)


def memory_chart(title: str, samples: Sequence[Sample], target: int, ceiling: int) -> str:
    """The job's bytes and each table's, step by step, under the target and the ceiling."""
    steps = count_axis("step", samples[-1].step)
    lines = [
        level("ceiling", ceiling, steps, RED),
        level("target", target, steps, GREY),
        Series(name="all tables", points=[(s.step, s.total) for s in samples], colour=BLACK),
        *(
            Series(name=name, points=[(s.step, s.tables[name]) for s in samples], colour=colour)
            for name, colour in zip(samples[0].tables, cycle(COLOURS))
        ),
    ]
    highest = max(ceiling, *(sample.total for sample in samples))
    return line_chart(title, steps, bytes_axis("memory", highest), lines)


def line_chart(title: str, x: Axis, y: Axis, lines: Sequence[Series]) -> str:
    legend, top = _legend(lines)
    bottom, right = top + _PLOT_HEIGHT, _WIDTH - _RIGHT
    height = bottom + _BELOW

    def place(across: float, up: float) -> tuple[str, str]:
        from_left, from_bottom = x.fraction(across) * (right - _LEFT), y.fraction(up) * _PLOT_HEIGHT
        return _number(_LEFT + from_left), _number(bottom - from_bottom)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        'role="img" font-family="system-ui, sans-serif" font-size="12" fill="#444">',
        f"<title>{markup_text(title)}</title>",
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        f'<text x="{_LEFT}" y="22" font-size="14" font-weight="600" fill="#111">{markup_text(title)}</text>',
        *legend,
        f'<text x="{(_LEFT + right) // 2}" y="{height - 8}" text-anchor="middle">{markup_text(x.title)}</text>',
        f'<text x="8" y="{top - 14}">{markup_text(y.title)}</text>',
    ]
    for tick in y.ticks:
        _, down = place(x.ticks[0], tick)
        parts.append(f'<path d="M{_LEFT} {down}H{right}" stroke="#e4e4e4"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{down}" dy="4" text-anchor="end">{y.label(tick)}</text>')
    for tick in x.ticks:
        across, _ = place(tick, y.ticks[0])
        parts.append(f'<path d="M{across} {bottom}v5" stroke="#999"/>')
        parts.append(f'<text x="{across}" y="{bottom + 19}" text-anchor="middle">{x.label(tick)}</text>')
    for line in lines:
        path = " ".join(",".join(place(*point)) for point in line.points)
        parts.append(f'<polyline points="{path}" fill="none" {_stroke(line)}/>')
        for point in line.points if line.marked else ():
            across, down = place(*point)
            tooltip = markup_text(f"{line.name}: {y.label(point[1])} at {x.label(point[0])}")
            dot = f'<circle cx="{across}" cy="{down}" r="4" fill="{line.colour}">'
            parts.append(f"{dot}<title>{tooltip}</title></circle>")
    return "\n".join([*parts, "</svg>\n"])


def _legend(lines: Sequence[Series]) -> tuple[list[str], int]:
    """The legend's elements, wrapped into rows, and the top of the plot below them."""
    parts, across, down = [], _LEFT, 42
    for line in lines:
        name = line.name if len(line.name) <= _LONGEST_NAME else line.name[: _LONGEST_NAME - 1] + "…"
        width = 40 + round(len(name) * _LETTER_WIDTH)
        if across + width > _WIDTH:
            across, down = _LEFT, down + _LEGEND_LINE
        parts.append(f'<path d="M{across} {down}h20" {_stroke(line)}/>')
        parts.append(f'<text x="{across + 26}" y="{down + 4}">{markup_text(name)}</text>')
        across += width
    return parts, down + 40


def _stroke(line: Series) -> str:
    dashes = ' stroke-dasharray="5 4"' if line.dashed else ""
    return f'stroke="{line.colour}" stroke-width="1.6" stroke-linejoin="round"{dashes}'


def _short_size(size: float) -> str:
    """Unlike `format_size`, exact for a tick: 1.25 MiB, and 2 MiB."""
    power = min(5, max(0, (int(size).bit_length() - 1) // 10))
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


def _number(value: float) -> str:
    return f"{round(value, 1):g}"


def markup_text(text: str) -> str:
    """Users' text as SVG or HTML text."""
    return escape(printable(text))
