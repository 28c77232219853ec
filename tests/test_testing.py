import pytest
import torch
from torch import nn

import sidecar
from sidecar.errors import ModelError, OptionError
from sidecar.testing import assert_stable, assert_width_stable
from tests.diagnosis.models import ResidualNet, classifier, linear_chain, relu_net, scaled
from tests.models import normal_rows, tanh_net

WIDTHS, ROWS = (32, 128, 512), normal_rows(16, 16)


@pytest.mark.parametrize(
    ("make", "width", "words"),
    [
        (lambda: linear_chain(1.1), 32, r"^0 is unstable \(exploding\).*117x"),
        (lambda: linear_chain(0.9), 32, r"^0 is unstable \(vanishing\).*0.00515x"),
        (lambda: tanh_net(1.0), 64, r"^blocks.0.fc is unstable \(exploding\)"),
        (lambda: scaled(relu_net(), "6.weight", 8), 128, r"^6 is unstable \(exploding\)"),
        (lambda: scaled(classifier(), "4.weight", 100), 16, r"^4 is unstable \(exploding\)"),
        (lambda: ResidualNet(8, style="unnormalised"), 64, r"^branches.0 is unstable \(residual_growth\)"),
        (lambda: scaled(relu_net(), "4.weight", torch.inf), 128, r"^4 \(Linear\) is the first to give NaN"),
    ],
)
def test_a_failure_names_the_layer(make, width, words):
    with pytest.raises(AssertionError, match=words):
        assert_stable(make(), normal_rows(256, width))


def test_stable_models_pass_and_the_limit_can_be_moved():
    assert assert_stable(relu_net(), normal_rows(64, 128)) is None
    assert_stable(linear_chain(1.1), normal_rows(64, 32), limit=200)
    with pytest.raises(AssertionError):
        assert_stable(linear_chain(1.1, depth=10), normal_rows(64, 32), limit=2)


def test_an_untrained_batchnorm_normalises_and_stays_untrained():
    model = nn.Sequential(*(part for _ in range(40) for part in (nn.Linear(16, 16), nn.BatchNorm1d(16))))
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=10)

    assert_stable(model, ROWS)

    assert model.training
    assert model[1].num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_whose_layers_are_hidden_does_not_pass():
    with pytest.raises(ModelError, match="nothing was tested"):
        assert_stable(torch.jit.script(tanh_net(1.0)), normal_rows(8))


def mup_model(width):
    model = classifier(width)
    nn.init.normal_(model[4].weight, std=1 / width)
    return model


def mup_adam(model, width):
    hidden = [model[2].weight, model[4].weight]
    others = [parameter for parameter in model.parameters() if all(parameter is not each for each in hidden)]
    return torch.optim.Adam([{"params": others}, {"params": hidden, "lr": 0.01 * 32 / width}], lr=0.01)


def test_mup_passes_the_coordinate_check():
    state = torch.get_rng_state()

    trends = assert_width_stable(mup_model, WIDTHS, ROWS, make_optimizer=mup_adam, seeds=1)

    assert {(trend.layer, trend.measure) for trend in trends} == {(n, m) for n in "01234" for m in ("output", "change")}
    assert torch.get_rng_state().equal(state)


def test_one_learning_rate_for_all_widths_fails_it():
    with pytest.raises(
        AssertionError, match=r"^2 is not stable in width: its change after 3 steps grows as width\^0.[6-9]"
    ):
        assert_width_stable(classifier, WIDTHS, (ROWS, torch.arange(16) % 5), seeds=1)


def test_a_fixed_std_fails_it_before_any_step():
    def fixed(width):
        model = classifier(width)
        nn.init.normal_(model[2].weight, std=0.1)
        return model

    with pytest.raises(AssertionError, match=r"^2 is not .* output at initialisation grows as width\^0.[45]"):
        assert_width_stable(fixed, WIDTHS, ROWS, steps=0, seeds=1)


def test_one_width_proves_nothing():
    with pytest.raises(OptionError, match="at least twice"):
        sidecar.testing.assert_width_stable(classifier, [64, 64], ROWS)
