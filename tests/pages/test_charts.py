import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.pages import formats
from sidecar.pages.charts import plot


def points(path):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", path)]


def labels(chart):
    return [label for _, label in chart.ticks]


def test_values_sit_at_their_ticks():
    chart = plot("", list("abcd"), [0.0, 5.0, None, 10.0], tones={3: "critical"}, culprit=1)
    assert labels(chart) == ["0", "2", "4", "6", "8", "10"]
    assert points(chart.marks["plain"]) == [(12.5, 100), (37.5, 50)]
    assert points(chart.marks["critical"]) == [(87.5, 0)]
    assert chart.culprit == (37.5, "b")


def test_a_log_scale_shows_a_vanishing_signal_and_puts_zero_at_the_bottom():
    chart = plot("", list("abcd"), [1.0, 1e-5, 1e-10, 0.0], scale="log")
    assert labels(chart) == ["1e-10", "1e-8", "1e-6", "0.0001", "0.01", "1"]
    assert [y for _, y in points(chart.marks["plain"])] == [0, 50, 100, 100]


def test_the_axis_covers_the_band_but_no_share_beyond_all_or_nothing():
    chart = plot("", ["a"], [0.5], baseline=[0.4], band=[(-0.2, 1.3)], scale="percent")
    assert (labels(chart)[0], labels(chart)[-1]) == ("0%", "100%")


def test_a_distance_is_linear_up_to_one_so_that_noise_stays_small():
    chart = plot("", list("abc"), [0.1, 1.0, 10.0], scale="distance")
    assert [y for _, y in points(chart.marks["plain"])] == [95, 50, 0]
    assert labels(plot("", ["a"], [0.01], scale="distance")) == ["0", "1", "10"]


def test_a_short_log_scale_fits_its_values():
    assert labels(plot("", list("ab"), [0.4, 5.5], scale="log")) == ["0.3", "1", "3", "10"]


def test_a_line_over_time_breaks_where_nothing_was_measured():
    assert re.findall("[ML]", plot("", list("abcde"), [1, 2, None, 3, 4], style="line").line) == list("MLML")


def test_ticks_differ_where_the_spread_is_small_beside_the_mean():
    chart = plot("", list("ab"), [1000.0, 1002.0])
    assert len(set(labels(chart))) == len(chart.ticks) > 2


maybe = st.none() | st.floats()


@given(
    st.lists(st.tuples(maybe, maybe, st.none() | st.tuples(st.floats(), st.floats())), min_size=1, max_size=4),
    st.sampled_from(["linear", "log", "percent", "count", "distance"]),
    st.sampled_from(["dots", "bars", "line"]),
)
def test_any_values_stay_inside_the_plot(places, scale, style):
    values, baseline, band = zip(*places, strict=True)
    chart = plot("", ["a"] * len(values), values, baseline=baseline, band=band, scale=scale, style=style)
    drawn = chart.band + chart.baseline + chart.line + "".join(chart.marks.values())
    assert not re.search("nan|inf|[ML]-| -", drawn)
    assert all(0 <= x <= 100 and 0 <= y <= 100 for x, y in points(drawn))
    assert bool(drawn) == any(map(formats.known, values))
    assert len(chart.ticks) <= 8


@pytest.mark.parametrize(
    ("show", "value", "text"),
    [
        (formats.number, 0.04567, "0.0457"),
        (formats.number, 9.1e-12, "9.1e-12"),
        (formats.number, 65504.0, "65,504"),
        (formats.number, 999.7, "1,000"),
        (formats.number, 3.4e38, "3.4e38"),
        (formats.number, -0.0, "0"),
        (formats.number, math.nan, formats.MISSING),
        (formats.percent, 0.731, "73%"),
        (formats.percent, 0.0412, "4.1%"),
        (formats.percent, 0.9996, ">99.9%"),
        (formats.percent, 0.0002, "<0.1%"),
        (formats.percent, 1.0, "100%"),
        (formats.duration, 95, "95 s"),
        (formats.duration, 600, "10 min"),
        (formats.utc, 1_800_000_000, "2027-01-15 08:00:00 UTC"),
    ],
)
def test_formats(show, value, text):
    assert show(value) == text
