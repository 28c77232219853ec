import pytest

from sidecar.monitor.sampler import BUDGET, Sampler


def simulate(rate, calls, gap_seconds, cost_seconds, model_seconds, rows=1):
    """Which calls are observed, on a simulated clock."""
    now = 0.0
    sampler = Sampler(rate, 30, clock=lambda: now)
    sampler._random.seed(0)
    chosen = []
    for _ in range(calls):
        now += gap_seconds
        chosen.append(sampler.due())
        if chosen[-1]:
            sampler.count(rows)
            sampler.charge(cost_seconds, model_seconds)
    return chosen


@pytest.mark.parametrize("rate", [0, 0.01, 0.5, 1])
def test_a_fixed_rate_holds_for_both_sides_of_an_alternating_load(rate):
    chosen = simulate(rate, 200_000, 1, 1, 1)
    for side in (chosen[::2], chosen[1::2]):
        assert sum(side) / len(side) == pytest.approx(rate, rel=0.1)


def test_under_steady_load_the_cost_keeps_to_the_budget():
    chosen = simulate(None, 400_000, 1e-4, 1e-4, 1e-4)[50_000:]
    assert sum(chosen) / len(chosen) == pytest.approx(BUDGET, rel=0.15)


def test_light_traffic_is_observed_in_full_whatever_it_costs():
    assert all(simulate(None, 3000, 0.25, 0.1, 0.001))


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(("busy", "samples"), [(0.3, 128), (0.9, 16)])
def test_a_costly_model_still_gets_its_floor_of_samples_in_each_window(rows, busy, samples):
    chosen = simulate(None, 36_000, 0.01, 1, 0.01 * busy, rows)[6000:]
    assert sum(chosen) * rows / 10 == pytest.approx(samples, rel=0.1)


def test_a_slow_model_at_full_load_keeps_to_one_percent():
    chosen = simulate(None, 5000, 0.125, 0.008, 0.12)[1000:]
    assert sum(chosen) * 0.008 / (len(chosen) * 0.12) < 0.01


def test_a_new_deployment_is_observed_in_full_at_first():
    chosen = simulate(None, 3000, 1e-4, 1e-4, 1e-4)
    assert all(chosen[:2048])
    assert sum(chosen[2048:]) < 30
