"""A NaN reply is caught and traced, even when its call was not sampled."""

import math

import pytest
import torch
from torch import nn

from tests.models import normal_rows
from tests.watching import Net, watch


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def fragile():
    return Net(lambda net, x, **_: net.head(net.root(x)), root=Root(), head=nn.Linear(64, 4))


def test_one_nan_reply_in_10000_is_caught_and_its_first_bad_layer_named():
    model, good = fragile(), normal_rows(1).abs()
    with watch(model, sample_rate=0) as monitor, torch.no_grad():
        for call in range(10_000):
            x = -good if call == 6000 else good
            model(x)
            x.abs_()  # the caller reuses its buffer
        report = monitor.report()
    assert (report.incident.kind, report.incident.severity, report.incident.layer) == ("nonfinite", "critical", "root")
    assert (report.samples, report.calls) == (0, 10_000)


@pytest.mark.parametrize("rate", [0, 1])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_callers_own_nonfinite_value_is_only_a_warning(rate, bad):
    model = fragile()
    with watch(model, sample_rate=rate) as monitor:
        model(torch.tensor([[bad] + [1.0] * 63]))
        assert (monitor.report().incident.kind, monitor.report().status) == ("nonfinite", "warning")
        model(-torch.ones(1, 64))
        assert (monitor.report().incident.layer, monitor.report().status) == ("root", "critical")


def test_where_a_second_pass_is_unsafe_the_next_calls_are_observed():
    model = fragile()
    with watch(model, sample_rate=0) as monitor:
        model(-torch.ones(1, 64), past_key_values=object())
        assert (monitor.report().status, monitor.report().incident.layer) == ("critical", None)
        for _ in range(40):
            model(-torch.ones(1, 64), past_key_values=object())
        assert (monitor.report().incident.layer, monitor.report().samples) == ("root", 16)


@pytest.mark.parametrize(("row", "bad"), [([0, -math.inf], False), ([-math.inf], True), ([0, math.inf], True)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_minus_infinity_among_scores_is_a_mask(row, bad, dtype):
    model = Net(lambda _, x: {"y": torch.tensor([row], dtype=dtype)})
    with watch(model, sample_rate=0) as monitor:
        model(torch.ones(1, 2))
        assert (monitor.report().status == "critical") == bad
