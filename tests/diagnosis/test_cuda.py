import copy

import pytest
import torch
from torch import nn

import sidecar
from sidecar.diagnosis import calibrate
from tests.diagnosis.models import fitted_convnet, scaled, skipped, tokens, transformer

pytestmark = pytest.mark.cuda


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.lstm, self.head = nn.LSTM(32, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.lstm(self.encoder(x))[0][:, -1])


def test_cuda_gives_the_diagnosis_of_the_cpu():
    images = torch.randn(64, 3, 8, 8) + 0.5
    for model, data in (
        (scaled(fitted_convnet(images), "3.weight", 8), images),
        (scaled(transformer(), "blocks.2.up.weight", 8), tokens()),
        (Recurrent().eval(), torch.randn(32, 6, 32)),
    ):
        expected, state = sidecar.diagnose(model, data), torch.cuda.get_rng_state()

        found = sidecar.diagnose(model.cuda(), data)

        assert [(f.kind, f.layer) for f in found.findings] == [(f.kind, f.layer) for f in expected.findings]
        assert skipped(found) == skipped(expected)
        for field in ("variance_gain", "gradient_norm", "int8_error"):
            values = [[getattr(layer, field) or 0 for layer in each.layers] for each in (found, expected)]
            assert values[0] == pytest.approx(values[1], rel=0.05)
        assert found.jacobian.largest == pytest.approx(expected.jacobian.largest, rel=0.05)
        assert torch.cuda.get_rng_state().equal(state)


def test_calibration_and_initialisation_on_cuda():
    images = torch.randn(128, 3, 8, 8) + 0.5
    healthy = fitted_convnet(images)
    model = scaled(copy.deepcopy(healthy), "0.weight", 8).cuda()
    model[4].running_mean += 2

    result = calibrate(model, [(images, healthy(images).argmax(1))])

    assert [(change.layer, change.action) for change in result.changes] == [("0", "rescaled"), ("4", "re-estimated")]
    torch.testing.assert_close(result.state, healthy.state_dict(), rtol=0.1, atol=0.03)
    fresh, rows = Recurrent().cuda(), torch.randn(32, 6, 32)
    assert sidecar.init_weights(fresh, rows)["lstm"].scheme == "orthogonal"
    sidecar.testing.assert_stable(fresh, rows)
