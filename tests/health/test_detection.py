"""Traffic with classes. benchmarks/detection.py measures the same on real models."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sidecar
from tests.models import normal_rows
from tests.programs import fashion_mnist
from tests.traffic import Traffic

CENTRES = normal_rows(10, 16, seed=7) * 1.5


class Residual(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def clustered(classes, seed):
    return CENTRES[classes] + normal_rows(len(classes), 16, seed=seed)


@pytest.mark.parametrize(("layers", "output_kind"), [(10, "logits"), (10, "embedding"), (500, "logits")])
def test_clean_data_replayed_in_bursts_is_silent(layers, output_kind):
    model = nn.Sequential(*(Residual(nn.Linear(16, 16), nn.Tanh()) for _ in range(layers // 2))).eval()
    healthy = clustered(torch.arange(1000) % 10, seed=1)
    traffic = Traffic(sidecar.Baseline.record(model, [healthy], output_kind=output_kind))
    traffic.serve(model)
    reports = [
        traffic.send(clustered(torch.full((150,), step % 10), 2 + step), after=31).report() for step in range(10)
    ]
    assert [report.status for report in reports] == ["ok"] * 10
    model[2][0].weight.data *= 8
    assert traffic.send(clustered(torch.full((150,), 3), 99), after=31).report().culprit == "2.0"


def test_a_rotation_pages_while_one_class_does_not():
    data = fashion_mnist()
    model, (images, labels) = data.train(rows=2000), data.read("test", 3600)
    baseline, images, labels = sidecar.Baseline.record(model, images[:2000].split(250)), images[2000:], labels[2000:]

    def verdict(rows):
        traffic = Traffic(baseline)
        traffic.serve(model)
        return traffic.send(rows[:128]).report()

    assert [verdict(images[labels == label]).status for label in range(10)] == ["ok"] * 10
    turned = verdict(images.rot90(1, (2, 3)))
    assert (turned.status, turned.culprit) == ("critical", "input")


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    fashion_mnist()
    script = Path(__file__).parents[2] / "benchmarks/detection.py"
    output = subprocess.check_output(
        [sys.executable, script, "mlp", "--effort", "0.01", "--cache", tmp_path], text=True
    )
    assert "| false pages | 0 in " in output
