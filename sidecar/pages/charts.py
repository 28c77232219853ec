"""The geometry of a chart, which the macro `chart` in charts.html draws.

Coordinates are percentages from the top left, so that a chart fills any width while its text and dots keep their size.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from sidecar.pages import formats
from sidecar.pages.formats import known

Values = Sequence[float | None]
Band = tuple[float, float] | None
Scale = Literal["linear", "log", "percent", "count"]
Style = Literal["dots", "bars", "line"]

_LARGEST = 1e300  # Leaves room to subtract two values.


@dataclass(slots=True)
class Chart:
    title: str
    note: str
    style: Style
    size: int = 0
    ticks: list[tuple[float, str]] = field(default_factory=list)
    ends: tuple[str, str] = ("", "")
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
) -> Chart:
    """One value per name, left to right. `tones` colours places, by index, as "warning" or "critical"."""
    size = len(names)
    baseline, band, tones = baseline or [None] * size, band or [None] * size, tones or {}
    chart = Chart(title, note, style, size)
    if not any(map(known, values)):
        return chart
    # On a log scale a band's lower edge may come arbitrarily close to zero, so it is cut off rather than shown.
    edges = [edge for pair in band if pair for edge in (pair[1:] if scale == "log" else pair)]
    floor = [0.0] if style != "dots" or scale in ("percent", "count") else []
    y, chart.ticks = _axis([value for value in (*values, *baseline, *edges, *floor) if known(value)], scale)
    step = 100 / size
    x = [(index + 0.5) * step for index in range(size)]
    half = min(0.36 * step, 4) if size <= 120 else step / 2

    def column(index: int, low: float, high: float) -> str:
        top = min(y(low), y(high))
        height = max(abs(y(low) - y(high)), 0.8)
        return f"M{x[index] - half:.2f} {min(top, 100 - height):.1f}h{2 * half:.3f}v{height:.1f}h{-2 * half:.3f}z"

    chart.band = "".join(column(i, *pair) for i, pair in enumerate(band) if pair and not any(map(math.isnan, pair)))
    reach = step / 2 if style == "line" else half
    chart.baseline = "".join(
        f"M{x[i] - reach:.2f} {y(value):.1f}h{2 * reach:.3f}" for i, value in enumerate(baseline) if known(value)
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
    positive = [value for value in values if value > 0]
    # Within one decade a log scale would have no ticks to read.
    log = scale == "log" and bool(positive) and max(positive) > 10 * min(positive)

    def warp(value: float) -> float:
        if log:
            return math.log10(min(value, _LARGEST)) if value > 0 else -math.inf
        return min(max(value, 0.0), 1.0) if scale == "percent" else min(max(value, -_LARGEST), _LARGEST)

    warped = [warp(value) for value in (positive if log else values)]
    low, high = min(warped), max(warped)
    if scale == "log" and not log:
        low = min(low, 0.0)
    if high - low <= max(1e-3 * abs(high), 1 / _LARGEST):
        margin = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1.0
        low, high = low if low == 0 else low - margin, high + margin
    step = _round_up((high - low) / 5)
    if log or scale == "count":
        step = max(step, 1)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)

    def height(position: float) -> float:
        return min(max(100 * (last - position / step) / (last - first), 0.0), 100.0)

    def label(position: float) -> str:
        if log:
            return formats.number(10.0 ** min(position, 308))
        if scale == "percent":
            return f"{100 * position:g}%"
        return formats.number(position) if abs(position) < 100 * step else f"{position:.6g}"

    ticks = [(height(index * step), label(index * step)) for index in range(first, last + 1)]
    return lambda value: height(warp(value)), ticks


def _round_up(step: float) -> float:
    """The next of 1, 2 and 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(step))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= step * (1 - 1e-9))
