"""The geometry of a chart, which the macro `chart` in charts.html draws.

Coordinates are percentages from the top left, so that a chart fills any width while its text and dots keep their size.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from sidecar.pages import formats
from sidecar.pages.formats import known

Values = Sequence[float | None]
Band = tuple[float, float] | None
Scale = Literal["linear", "log", "percent", "count", "distance"]
Style = Literal["dots", "bars", "line"]

_LARGEST = 1e150  # Leaves room for the ticks beyond a value.
_NAMED_PLACES = 40
_NAME_LETTERS = 20


@dataclass(slots=True)
class Chart:
    title: str
    note: str
    style: Style
    size: int = 0
    first: int = 0
    """For a chart of part of a list: where in the list it begins."""
    ticks: list[tuple[float, str]] = field(default_factory=list)
    ends: tuple[str, str] = ("", "")
    names: list[tuple[float, str]] = field(default_factory=list)
    """The end of each name, at its place, when there is room for them all."""
    band: str = ""
    baseline: str = ""
    line: str = ""
    marks: dict[str, str] = field(default_factory=dict)
    """The path of the dots or bars of each tone."""
    culprit: tuple[float, str] | None = None
    tips: list[list[str]] = field(default_factory=list)
    """What the pointer shows at each place: a heading, then details."""


def plot(
    title: str,
    names: Sequence[str],
    values: Values,
    *,
    baseline: Values = (),
    band: Sequence[Band] = (),
    tones: Mapping[int, str] | None = None,
    culprit: int | None = None,
    scale: Scale = "linear",
    style: Style = "dots",
    note: str = "",
    reach: float | None = None,
) -> Chart:
    """One value per name, left to right. `tones` colours places, by index, as "warning" or "critical".

    The axis covers `reach` too, so that noise does not fill the chart.
    """
    size = len(names)
    baseline, band, tones = baseline or [None] * size, band or [None] * size, tones or {}
    chart = Chart(title, note, style, size)
    if not any(map(known, values)):
        return chart
    # On a log scale a band's lower edge may come arbitrarily close to zero, so it is cut off rather than shown.
    edges = [edge for pair in band if pair for edge in (pair[1:] if scale == "log" else pair)]
    floor = [0.0] if style != "dots" or scale in ("percent", "count") else []
    y, chart.ticks = _axis([value for value in (*values, *baseline, *edges, *floor, reach) if known(value)], scale)
    step = 100 / size
    x = [(index + 0.5) * step for index in range(size)]
    half = min(0.36 * step, 2.5 if style == "bars" else 4) if size <= 120 else step / 2

    def column(index: int, low: float, high: float) -> str:
        top = min(y(low), y(high))
        height = max(abs(y(low) - y(high)), 0.8)
        return f"M{x[index] - half:.2f} {min(top, 100 - height):.1f}h{2 * half:.3f}v{height:.1f}h{-2 * half:.3f}z"

    chart.band = "".join(column(i, *pair) for i, pair in enumerate(band) if pair and not any(map(math.isnan, pair)))
    arm = step / 2 if style == "line" else half
    chart.baseline = "".join(
        f"M{x[i] - arm:.2f} {y(value):.1f}h{2 * arm:.3f}" for i, value in enumerate(baseline) if known(value)
    )
    points = [(i, value) for i, value in enumerate(values) if known(value)]
    if style == "line" or (style == "dots" and size <= 60):
        # A line over time breaks where nothing was measured; by depth it steps over layers that lack the statistic.
        starts = {points[0][0]} | {i for i, _ in points if style == "line" and not known(values[i - 1])}
        chart.line = "".join(f"{'M' if i in starts else 'L'}{x[i]:.2f} {y(value):.1f}h0" for i, value in points)
    chart.marks = dict.fromkeys(("plain", "warning", "critical"), "")
    for i, value in points if style != "line" else points[-1:]:
        mark = column(i, 0.0, value) if style == "bars" else f"M{x[i]:.2f} {y(value):.1f}h0"
        chart.marks[tones.get(i, "plain")] += mark
    chart.ends = (names[0], names[-1] if size > 1 else "")
    if size <= _NAMED_PLACES:
        short = [name if len(name) <= _NAME_LETTERS else f"…{name[1 - _NAME_LETTERS :]}" for name in names]
        chart.names = list(zip(x, short, strict=True))
    if culprit is not None:
        chart.culprit = (x[culprit], names[culprit])
    show = {"percent": formats.percent, "count": formats.count}.get(scale, formats.number)
    chart.tips = [_tip(show, *place) for place in zip(names, values, baseline, band, strict=True)]
    return chart


def _tip(
    show: Callable[[float | None], str], name: str, value: float | None, baseline: float | None, band: Band
) -> list[str]:
    tip = [name, show(value)]
    if known(baseline):
        tip.append(f"baseline {show(baseline)}")
    if band and all(map(known, band)):
        tip.append(f"band {show(band[0])} to {show(band[1])}")
    return tip


def _axis(values: list[float], scale: Scale) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """A map from value to height that covers the values, and its labelled ticks."""
    least, most = (0.0, 1.0) if scale == "percent" else (-_LARGEST, _LARGEST)
    values = [min(max(value, least), most) for value in values]
    positive = [max(value, 1 / _LARGEST) for value in values if value > 0]
    warp: Callable[[float], float] = float
    if scale == "distance":
        warp, ticks = _linear_then_log, [0.0, *_log_ticks(1, max(10, *values), thirds=False)]
    elif scale == "log" and positive and max(positive) > 5 * min(positive):
        warp, ticks = math.log10, _log_ticks(min(positive), max(positive), thirds=True)
    else:
        ticks = _linear_ticks(min(0.0, *values) if scale == "log" else min(values), max(values), scale == "count")
    low, high = ticks[0], ticks[-1]
    top, span = warp(high), warp(high) - warp(low)

    def height(value: float) -> float:
        return 100 * (top - warp(low if value < low else high if value > high else value)) / span

    def label(tick: float) -> str:
        if scale == "percent":
            return f"{100 * tick:g}%"
        return formats.number(tick) if abs(tick) < 10 * (high - low) else f"{tick:.6g}"

    return height, [(height(tick), label(tick)) for tick in ticks]


def _linear_then_log(value: float) -> float:
    return value if value < 1 else 1 + math.log10(value)


def _linear_ticks(low: float, high: float, whole: bool) -> list[float]:
    """About five, at multiples of 1, 2 or 5 times a power of ten."""
    if high - low <= max(1e-3 * abs(high), 1 / _LARGEST):
        margin = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1.0
        low, high = low if low == 0 else low - margin, high + margin
    least = max((high - low) / 5, whole)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _log_ticks(low: float, high: float, thirds: bool) -> list[float]:
    """Powers of ten; with `thirds`, over a short range, three times each as well."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if thirds and high < 300 * low:
        ticks = [factor * 10.0**power for power in range(first, last + 1) for factor in (1, 3)]
        return ticks[max(bisect_right(ticks, low) - 1, 0) : bisect_left(ticks, high) + 1]
    step = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + step, step)]
