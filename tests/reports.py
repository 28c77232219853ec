"""Reports made by hand, for the tests of everything that shows one."""

import math

from sidecar.records import Coverage, Finding, LayerReport, ModelInfo, Report

NOW = 1_800_000_000.0


def layer_report(name, kind="Linear", std=1.0, **changes):
    baseline = {"mean": 0.0, "std": std, "min": -4 * std, "max": 4 * std, "dead_channels": 0}
    band = {"mean": (-0.3 * std, 0.3 * std), "std": (0.7 * std, 1.3 * std)}
    if kind == "Tanh":
        baseline["saturation"], band["saturation"] = 0.04, (0.0, 0.12)
    values = {**baseline, "std": 1.01 * std, "channels": 64, "newly_dead_channels": 0, "judged": True}
    deviation = dict.fromkeys(band, 0.1)
    return LayerReport(name, kind, **{**values, "baseline": baseline, "band": band, "deviation": deviation, **changes})


def healthy_report(layers=6):
    names = [(f"blocks.{i // 2}.act", "Tanh") if i % 2 else (f"blocks.{i // 2}.fc", "Linear") for i in range(layers)]
    return Report(
        "ok",
        2048,
        entropy=0.41,
        baseline_entropy=0.43,
        layers=[layer_report(name, kind, 0.6 + 0.3 * math.cos(i)) for i, (name, kind) in enumerate(names)],
        inputs=[layer_report("x", "input")],
        outputs=[layer_report("output", "output")],
        outputs_moved=False,
        drift_distance=0.1,
        entropy_histogram=[5, 4, 3, 2, 1, 0, 0, 0, 0, 1],
        entropy_ratio_sum=3.9,
        window_samples={"fast": 2048, "slow": 9000},
        window_age_seconds={"fast": 30.0, "slow": 600.0},
        model=ModelInfo("ranker", "7", "a" * 16, "f" * 16),
        coverage=Coverage(layers),
        baseline_date="2027-01-01T00:00:00Z",
        weights_match=True,
        history=[verdict(NOW - 10 * age) for age in range(20, -1, -1)],
        time=NOW,
        observed_samples=9000,
        calls=500,
        monitor_seconds=0.25,
        sample_ratio=0.5,
    )


def failing_report(layers=6):
    """The weights of `blocks.1.fc` are eight times too large."""
    report = healthy_report(layers)
    linear, activation = report.layers[2:4]
    linear.std, linear.deviation["std"] = 8 * linear.baseline["std"], 70.0
    activation.saturation, activation.deviation["saturation"] = 0.73, 26.0
    message = f"{activation.name} (Tanh) is 73% saturated; the baseline is 4%."
    report.incident = Finding(
        "saturated", "critical", activation.name, message, 8.7, "saturation", 0.73, 0.04, linear.name, NOW - 60
    )
    report.status, report.culprit, report.findings = "critical", linear.name, [report.incident]
    report.outputs_moved, report.weights_match = True, False
    report.history[-6:] = [
        verdict(past["time"], "critical", "saturated", activation.name) for past in report.history[-6:]
    ]
    return report


def verdict(time, status="ok", kind=None, layer=None):
    return {"time": time, "status": status, "kind": kind, "layer": layer, "drift_distance": 0.1, "entropy": 0.41}
