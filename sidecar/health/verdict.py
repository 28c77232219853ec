"""The tests. Each yields its findings in execution order, so that the first one that is not muted can be taken."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sidecar.health import messages
from sidecar.health.comparison import MIN_ODD_SAMPLES, MIN_SAMPLES, Comparison
from sidecar.health.features import ENTROPY
from sidecar.health.gauges import PEAK
from sidecar.health.policy import Policy
from sidecar.health.tracker import NONFINITE_HOLD_SECONDS
from sidecar.health.view import CONSTANT_SAMPLES, View
from sidecar.health.windows import SLOW_SAMPLES
from sidecar.records import Finding
from sidecar.records.report import Severity

STUCK_SAMPLES = 100
# A smaller rise is a by-product of a change in scale.
_SATURATION_RISE = 0.05
_SQUASHING = ("tanh", "sigmoid")

# A layer's name, and how to word its finding should it be chosen.
Candidate = tuple[str | None, Callable[[], Finding]]


class Verdict:
    def __init__(self, view: View, policy: Policy, now: float) -> None:
        self._view, self._policy, self._limits, self._now = view, policy, policy.limits, now
        self.findings: list[Finding] = []
        self.muted: list[Finding] = []
        # A window that reaches back must not keep an incident alive once the latest samples are all ordinary.
        self._recent = view.fast if view.state.gauges.odd_samples else []
        self._gross = [(comparison, comparison.gross(self._limits)) for comparison in self._recent]
        self._take("nonfinite", self._nonfinite())
        self._take("saturated", self._saturated())
        self._take("scale", self._scale())
        self._take("dead_channels", self._dead_channels())
        self._take("overflow_risk", self._overflow_risk())
        self._take("entropy", self._entropy())
        self._take("drift", self._drift())

    def _take(self, kind: str, candidates: Iterator[Candidate]) -> None:
        shown = False
        for layer, word in candidates:
            if not self._policy.mutes_finding(kind, layer, self._now):
                self.findings.append(word())
                return
            if not shown:
                self.muted.append(word())
                shown = True

    def _nonfinite(self) -> Iterator[Candidate]:
        view = self._view
        bursts = [burst for burst in view.state.bursts if self._now - burst.time < NONFINITE_HOLD_SECONDS]
        named = {burst.from_input for burst in bursts if burst.layer}
        last = len(view.layers)
        for layer, from_input, _ in sorted(
            bursts, key=lambda b: (b.from_input, view.rows.get(("layer", b.layer or ""), last))
        ):
            if layer or from_input not in named:
                severity: Severity = "warning" if from_input else "critical"
                row = view.rows.get(("layer", layer or ""))
                yield (
                    layer,
                    partial(
                        Finding,
                        "nonfinite",
                        severity,
                        layer,
                        messages.nonfinite(layer, from_input),
                        stat="nonfinite",
                        value=None if row is None else float(view.state.nonfinite_totals[row]),
                        culprit="input" if from_input else layer,
                    ),
                )

    def _saturated(self) -> Iterator[Candidate]:
        for comparison, ratios in self._gross:
            rise = np.maximum(comparison.odd_shift, comparison.deviation) * comparison.profile.sigma
            yield from self._shifted(
                "saturated",
                comparison,
                ratios,
                (comparison.reference.stats == "saturation") & (rise > _SATURATION_RISE),
            )
        saturation = self._view.statistics["saturation"]
        for row in self._unmatched(saturation > self._limits.saturation):
            if (
                any(name in self._view.layers[row].kind.lower() for name in _SQUASHING)
                and "log" not in self._view.layers[row].kind.lower()
            ):
                advice = "Most of its values sit where it no longer responds to its input."
                yield self._absolute("saturated", row, "saturation", saturation[row] / self._limits.saturation, advice)

    def _scale(self) -> Iterator[Candidate]:
        for comparison, ratios in self._gross:
            yield from self._shifted("scale", comparison, ratios, np.isin(comparison.reference.stats, ("mean", "std")))
        std, limits = self._view.statistics["std"], self._limits
        for row in self._unmatched((std < limits.min_std) | (std > limits.max_std)):
            ratio = max(std[row] / limits.max_std, limits.min_std / max(std[row], 1e-300))
            advice = f"The signal has {'vanished' if std[row] < limits.min_std else 'exploded'} by this depth."
            yield self._absolute("scale", row, "std", ratio, advice)

    def _unmatched(self, flagged: np.ndarray) -> list[int]:
        """Those of the flagged layers that no baseline speaks for, once there are enough samples to tell."""
        view = self._view
        if view.state.distinct("fast") < CONSTANT_SAMPLES:
            return []
        rows = np.flatnonzero(flagged & (view.baseline_rows < 0) & (view.seen >= CONSTANT_SAMPLES)).tolist()
        return [row for row in rows if view.layers[row].role == "layer" and view.layers[row].tied]

    def _absolute(self, kind: str, row: int, stat: str, ratio: float, advice: str) -> Candidate:
        layer, value = self._view.layers[row], float(self._view.statistics[stat][row])
        message = f"{messages.label(layer)} {messages.level(stat, value)}. {advice} {messages.DIAGNOSE}"
        return layer.name, partial(
            Finding, kind, "warning", layer.name, message, float(ratio), stat, value, None, layer.name
        )

    def _shifted(
        self, kind: str, comparison: Comparison, ratios: np.ndarray, wanted: np.ndarray
    ) -> Iterator[Candidate]:
        features = comparison.profile.features
        owners: dict[tuple[str, str], list[int]] = {}
        for place in np.flatnonzero(wanted & (ratios > 1) & (comparison.reference.roles != "input")).tolist():
            owners.setdefault(features[place][:2], []).append(place)
        for owner, places in owners.items():
            if owner in self._view.rows:
                place = max(places, key=lambda place: abs(comparison.deviation[place]))
                yield owner[1], partial(self._word_shift, kind, comparison, place, float(ratios[places].max()))

    def _word_shift(self, kind: str, comparison: Comparison, place: int, ratio: float) -> Finding:
        view, feature = self._view, comparison.profile.features[place]
        row = view.rows[feature[:2]]
        value, normal = float(view.statistics[feature.stat][row]), float(view.normal[feature.stat][row])
        share = f" So far {comparison.odd_share:.0%} of samples are affected." if comparison.odd_share < 0.8 else ""
        culprit, blame = self._blame(comparison, self._origin(comparison, place))
        message = f"{messages.label(view.layers[row])} {messages.level(feature.stat, value, normal)}.{share} {blame}"
        return Finding(kind, "critical", feature.layer, message, ratio, feature.stat, value, normal, culprit)

    def _origins(self, comparison: Comparison) -> list[int]:
        """Where changes start, less those that on-call has accepted by muting them."""
        features = comparison.profile.features
        return (
            [
                place
                for place in comparison.origins
                if not any(
                    self._policy.mutes_finding(kind, features[place].layer, self._now)
                    for kind in ("scale", "saturated")
                )
            ]
            if self._policy.mutes
            else comparison.origins
        )

    def _origin(self, comparison: Comparison, latest: int) -> int:
        """A change cannot start after the feature that shows it."""
        return min([latest, *(self._origins(comparison) or comparison.origins)[:1]])

    def _row(self, comparison: Comparison, place: int) -> int | None:
        """The layer that a feature describes. The hidden and the output sketches fall to the nearest one before."""
        for feature in reversed(comparison.profile.features[: place + 1]):
            if feature[:2] in self._view.rows:
                return self._view.rows[feature[:2]]
        return None

    def _blame(self, comparison: Comparison, place: int) -> tuple[str | None, str]:
        view, feature, row = self._view, comparison.profile.features[place], self._row(comparison, place)
        if feature.role == "input":
            return "input", messages.blame_input(feature.layer)
        if row is None:
            return None, messages.DIAGNOSE
        std, normal = view.statistics["std"][row], view.normal["std"][row]
        change = (
            f"std is {messages.times(std / normal)} the baseline"
            if normal > 0 and abs(std / normal - 1) > 0.05
            else None
        )
        inputs_judged = bool(comparison.present[comparison.reference.roles == "input"].any())
        return view.layers[row].name, messages.blame_layer(view.layers[row], change, inputs_judged)

    def _dead_channels(self) -> Iterator[Candidate]:
        view = self._view
        for row in np.flatnonzero(view.newly_dead >= self._limits.dead_channels).tolist():
            layer, count = view.layers[row], float(view.newly_dead[row])
            message = (
                f"{messages.label(layer)} has {count:.0f} of {layer.channels} channels that no longer respond, and "
                f"did in the baseline. Suspect pruned, zeroed or badly quantised weights. {messages.DIAGNOSE}"
            )
            ratio = count / self._limits.dead_channels
            yield (
                layer.name,
                partial(
                    Finding,
                    "dead_channels",
                    "warning",
                    layer.name,
                    message,
                    ratio,
                    "newly_dead_channels",
                    count,
                    0.0,
                    layer.name,
                ),
            )

    def _overflow_risk(self) -> Iterator[Candidate]:
        view = self._view
        peaks = view.state.gauges.table[:, PEAK]
        for row in np.flatnonzero(peaks > self._limits.overflow_share).tolist():
            layer = view.layers[row]
            # An additive mask is the dtype's lowest value on purpose.
            value = float(
                view.statistics["max"][row]
                if peaks[row] > 0.999
                else max(view.statistics["max"][row], -view.statistics["min"][row])
            )
            if layer.role != "input" and value > self._limits.overflow_share * layer.largest:
                message = (
                    f"{messages.label(layer)} reaches {value:.3g}, which is {value / layer.largest:.0%} of the largest "
                    f"{layer.dtype}. A little more becomes infinity; use a wider dtype. {messages.DIAGNOSE}"
                )
                ratio = value / layer.largest / self._limits.overflow_share
                yield (
                    layer.name,
                    partial(
                        Finding, "overflow_risk", "warning", layer.name, message, ratio, "max", value, None, layer.name
                    ),
                )

    def _drifting(self) -> Iterator[tuple[Comparison, Severity, float, str, float]]:
        """The window, the severity, the measure over its limit, the measure's name and its value; worst first."""
        limits = self._limits
        for comparison in self._recent:
            if comparison.odd_samples >= MIN_ODD_SAMPLES and comparison.samples >= MIN_SAMPLES:
                share = comparison.odd_share
                if share > limits.odd_share_critical and comparison.outputs_moved:
                    yield comparison, "critical", share / limits.odd_share_critical, "odd_share", share
                elif share > limits.odd_share_warning:
                    yield comparison, "warning", share / limits.odd_share_warning, "odd_share", share
        for comparison in self._view.slow:
            distance = comparison.distance or 0.0
            if comparison.samples >= SLOW_SAMPLES and distance > limits.drift_distance:
                yield comparison, "warning", distance / limits.drift_distance, "drift_distance", distance

    def _entropy(self) -> Iterator[Candidate]:
        for comparison, *_ in self._drifting():
            place = comparison.reference.places.get(ENTROPY)
            ratio = 0.0 if place is None else abs(comparison.shift[place]) / self._limits.entropy_deviation
            origins = self._origins(comparison)
            if place is not None and ratio > 1 and origins:
                normal = float(comparison.profile.mean[place])
                value = normal + float(comparison.deviation[place] * comparison.profile.sigma[place])
                culprit, blame = self._blame(comparison, origins[0])
                message = (
                    f"The model has become {'less' if value > normal else 'more'} confident: its entropy is "
                    f"{value:.3g} nats, and the baseline's {normal:.3g}. {blame}"
                )
                yield (
                    None,
                    partial(
                        Finding, "entropy", "warning", None, message, float(ratio), "entropy", value, normal, culprit
                    ),
                )
                return

    def _drift(self) -> Iterator[Candidate]:
        view = self._view
        for comparison, severity, ratio, stat, value in self._drifting():
            what = (
                f"{value:.0%} of samples are unlike any that the baseline leads one to expect."
                if stat == "odd_share"
                else f"The layers have drifted together, to a distance of {value:.2f} from the baseline."
            )
            for place in self._origins(comparison):
                culprit, blame = self._blame(comparison, place)
                yield (
                    culprit,
                    partial(Finding, "drift", severity, culprit, f"{what} {blame}", ratio, stat, value, 0.0, culprit),
                )
        if view.baseline and view.state.same_inputs >= STUCK_SAMPLES and not math.isinf(view.state.starts["fast"]):
            count = view.state.same_inputs
            message = (
                f"The inputs have stopped varying: the last {count:,} samples were identical. Either only a probe is "
                "calling, or a source is stuck. Next: check the callers"
            )
            yield (
                "input",
                partial(
                    Finding,
                    "drift",
                    "warning",
                    "input",
                    message,
                    count / STUCK_SAMPLES,
                    "identical_inputs",
                    count,
                    None,
                    "input",
                ),
            )
        for comparison in view.fast:
            if comparison.outputs_constant:
                culprit, blame = self._blame(comparison, self._origin(comparison, len(comparison.present) - 1))
                message = f"The outputs have stopped varying: different inputs get the same answer. {blame}"
                yield culprit, partial(Finding, "drift", "warning", culprit, message, culprit=culprit)
