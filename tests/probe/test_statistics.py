import math

import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from tests.models import normal_rows, tanh_net
from tests.watching import Net, assert_same_layers, assert_statistics, layers_of, report_of, watch


@pytest.mark.parametrize(("weight_std", "last_std"), [(0.01, 9e-12), (0.1, 0.05), (1.0, 0.95)])
def test_ten_tanh_blocks_match_float64_at_every_layer(weight_std, last_std):
    model, x = tanh_net(weight_std), normal_rows(1000)
    report = report_of(model, x)
    assert len(report.layers) == 20
    exact = tanh_net(weight_std).double()
    # At std 1 the net is chaotic, so each layer's float64 twin gets the input that the layer itself had.
    for layer in report.layers:
        expected = exact.get_submodule(layer.name)(x.double())
        assert_statistics(layer, expected)
        assert (layer.channels, layer.dead_channels, layer.nonfinite) == (64, 0, 0)
        flat = (expected.abs() >= 0.99).double().mean().item()
        assert layer.saturation == (pytest.approx(flat, abs=1e-4) if layer.kind == "Tanh" else None)
        x = model.get_submodule(layer.name)(x)
    assert report.layers[-1].std == pytest.approx(last_std, rel=0.25, abs=0)
    assert report.layers[-1].saturation == pytest.approx(0.73 if weight_std == 1 else 0, abs=0.01)


def test_many_calls_of_any_size_pool_to_one_answer():
    model, x = tanh_net(depth=2), normal_rows(500) + 3
    with watch(model) as monitor:
        for rows in x.split([1, 1, 2, 300, 1, 7, 188]):
            model(rows)
        assert monitor.report().samples == 500
        assert_same_layers(monitor.report(), report_of(tanh_net(depth=2), x))


@pytest.mark.parametrize(
    ("activation", "flat"),
    [
        (nn.Sigmoid(), lambda y: (y <= 0.005) | (y >= 0.995)),
        (nn.ReLU6(), lambda y: (y == 0) | (y == 6)),
        (nn.Hardtanh(-0.1, 0.3), lambda y: (y == y.min()) | (y == y.max())),
        (nn.Hardsigmoid(), lambda y: (y == 0) | (y == 1)),
        *[(kind(), lambda y: y <= 0) for kind in (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Mish)],
        *[(ACT2FN[name], lambda y: y <= 0) for name in ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "silu")],
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_saturation_is_the_share_in_the_flat_region(activation, flat, dtype):
    model, x = nn.Sequential(activation).to(dtype), (normal_rows(50) * 5).to(dtype)
    (layer,) = report_of(model, x).layers
    assert layer.saturation == pytest.approx(flat(model(x).double()).double().mean().item())


def test_dead_channels_are_constant_or_flat_on_one_side():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh())
    with torch.no_grad():
        model[0].weight[0] = 0
        model[0].bias[1] = 50
        model[0].weight[2] *= 1e6  # flat on both sides, and so alive
    conv, tanh = report_of(model, torch.randn(200, 3, 6, 6)).layers
    assert (conv.channels, conv.dead_channels, tanh.channels, tanh.dead_channels) == (8, 1, 8, 2)


def test_an_activation_inherits_its_inputs_channel_axis():
    def forward(net, x):
        x = net.a(net.conv(x) + 1)
        x = net.b(x.transpose(1, 2))
        return net.d(net.gpt(net.c(net.fc(x))))

    activations = {name: nn.ReLU() for name in "abcd"}
    model = Net(forward, conv=nn.Conv1d(3, 5, 1), fc=nn.Linear(5, 7), gpt=Conv1D(9, 7), **activations)
    channels = {layer.name: layer.channels for layer in report_of(model, torch.randn(2, 3, 11)).layers}
    assert channels == {"conv": 5, "a": 5, "b": 5, "fc": 7, "c": 7, "gpt": 9, "d": 9}


def test_an_in_place_activation_does_not_overwrite_the_layer_before():
    conv, x = nn.Conv2d(3, 4, 3), torch.randn(5, 3, 8, 8)
    report = report_of(nn.Sequential(conv, nn.ReLU(inplace=True)), x)
    assert_same_layers(report, report_of(nn.Sequential(conv, nn.ReLU()), x))
    assert_statistics(report.layers[0], conv(x))


def test_an_input_that_the_model_overwrites_is_read_first():
    x = normal_rows(8)
    assert_statistics(report_of(nn.Sequential(nn.ReLU(inplace=True)), x.clone()).inputs[0], x)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(2, 3),
        lambda x: x[:, :, ::2, 1:],
        lambda x: x[:, :, :1].expand_as(x),
        lambda x: x.half() * 300,
        lambda x: x.double() * 0.1 + 1000,
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to_mkldnn(),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    ],
)
@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_any_form_of_tensor_gives_the_plain_tensors_values(change):
    class Change(nn.Module):
        def forward(self, x):
            return change(x)

    x = torch.randn(4, 6, 5, 5)
    layer = report_of(nn.Sequential(Change()), x).layers[0]
    y = change(x)
    assert_statistics(layer, y.dequantize() if y.is_quantized else y.to_dense())
    assert layer.channels == 6


def test_empty_batches_and_tensors_are_passed_over():
    assert report_of(tanh_net(depth=1), torch.empty(0, 64)).samples == 0
    model = Net(lambda net, x: (net.a(x[:, :0]), net.b(x)), a=nn.Tanh(), b=nn.Tanh())
    assert list(layers_of(report_of(model, normal_rows(3)))) == ["b"]


def test_nonfinite_values_are_counted_apart():
    x = normal_rows(4)
    x[0, :3], x[1, 0] = math.nan, math.inf
    (layer,) = report_of(nn.Sequential(nn.LeakyReLU()), x).layers
    assert layer.nonfinite == 4
    assert_statistics(layer, nn.LeakyReLU()(x[x.isfinite()]))
