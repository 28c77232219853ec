"""Observations in, one verdict out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sidecar.errors import BaselineError, OptionError
from sidecar.health import messages
from sidecar.health.baseline import Baseline
from sidecar.health.incident import Memory
from sidecar.health.policy import Policy, PolicyFile
from sidecar.health.recorder import assemble
from sidecar.health.snapshot import Snapshot
from sidecar.health.tables import layer_tables, unjudged
from sidecar.health.tracker import Tracker
from sidecar.health.verdict import Verdict
from sidecar.health.view import View
from sidecar.health.windows import FAST_SAMPLES, SLOW_FACTOR
from sidecar.records import Coverage, Finding, ModelInfo, Observation, Report
from sidecar.records.report import Status

# Overflow in a broken model's statistics is expected, and is reported as a finding.
_quietly = np.errstate(all="ignore")
_LEAST_JUDGING_SECONDS = 2.0


class Judge:
    """Not thread-safe. With `live=False` it watches a data set, and every sample has the same say in its baseline."""

    def __init__(
        self,
        model: ModelInfo,
        baseline: Baseline | None = None,
        window_seconds: float = 30,
        policy: PolicyFile | None = None,
        *,
        live: bool = True,
    ) -> None:
        if not 0 < window_seconds < math.inf:
            raise OptionError(f"the window must be a positive number of seconds, not {window_seconds}")
        self.model = model
        self.baseline = baseline
        self.window_seconds = window_seconds
        self._policy_file = policy
        self._live = live
        self._tracker = Tracker(baseline, window_seconds, live)
        self._memory = Memory()
        self._judged_at: float | None = None
        self._outside: tuple[Coverage, Sequence[Finding]] = Coverage(), ()

    @_quietly
    def add(self, observation: Observation, now: float) -> None:
        if not observation.samples:
            return
        self._tracker.add(observation, now)
        # The history, and what the slow window drops, must not depend on whether anybody asks for reports.
        if self._judged_at is None:
            self._judged_at = now
        elif abs(now - self._judged_at) >= max(self.window_seconds / 2, _LEAST_JUDGING_SECONDS):
            self.report(now, *self._outside)

    def add_nonfinite(
        self, now: float, layer: str | None, values: int, from_input: bool, observation: Observation | None = None
    ) -> None:
        """An unsampled call answered NaN or infinity. It stays out of the drift statistics."""
        self._tracker.add_nonfinite(now, layer, values, from_input, observation)

    def note_traffic(self, now: float) -> None:
        self._tracker.note_traffic(now)

    @_quietly
    def snapshot(self, now: float) -> Snapshot:
        for phase in self._tracker.phases.values():
            phase.forget_fixed_fault(now)
        return self._tracker.snapshot(now)

    def memory(self) -> bytes:
        """The incident's labels and the history, for `restore` in another worker's judge."""
        return self._memory.to_bytes()

    def restore(self, memory: bytes) -> None:
        self._memory = Memory.from_bytes(memory)
        self._quarantine()

    @_quietly
    def report(
        self, now: float, coverage: Coverage, findings: Sequence[Finding] = (), state: Snapshot | None = None
    ) -> Report:
        """`findings` come from outside; `state` replaces this judge's own windows."""
        self._judged_at, self._outside = now, (coverage, tuple(findings))
        policy = self._policy_file.current() if self._policy_file else Policy()
        baseline = self.baseline
        view = View(state or self.snapshot(now), baseline, self.model)
        verdict = Verdict(view, policy, now)
        if self._live and self._memory.follow(verdict.findings, verdict.muted, view.state.starts, now):
            self._quarantine()
            if state is None:
                # The slow window has just lost blocks, and a second report for this moment must agree with this one.
                view = View(self.snapshot(now), baseline, self.model)
                verdict = Verdict(view, policy, now)
        state = view.state
        enough = self._has_enough(view)
        found, muted = list(verdict.findings), list(verdict.muted)
        for finding in (*findings, *self._blind(state, coverage, enough, now)):
            (muted if policy.mutes_finding(finding.kind, finding.layer, now) else found).append(finding)
        found = self._memory.dated(found, now)
        incident = self._memory.choose(found, policy, now)
        status: Status = incident.severity if incident else "ok" if enough else "unknown"
        tables = layer_tables(view, policy.limits.deviation)
        distances = [*(each.slight_distance for each in view.slow), *(each.distance for each in view.fast)]
        report = Report(
            status=status,
            samples=state.gauges.samples,
            culprit=next((finding.culprit for finding in found if finding.culprit), None),
            entropy=state.gauges.entropy,
            findings=found,
            layers=tables["layer"],
            inputs=tables["input"],
            outputs=tables["output"],
            incident=incident,
            muted=muted,
            outputs_moved=view.fast[0].outputs_moved if view.fast else None,
            drift_distance=max((distance for distance in distances if distance is not None), default=None),
            baseline_entropy=baseline.entropy if baseline else None,
            entropy_histogram=state.entropy_histogram.astype(int).tolist() if state.entropy_histogram.any() else [],
            entropy_ratio_sum=state.entropy_ratio_sum,
            window_samples={window: state.distinct(window) for window in ("fast", "slow")},
            window_age_seconds={window: max(0.0, now - at) for window, at in state.starts.items() if at < math.inf},
            unjudged=unjudged(view, paused=not self._memory.recovered),
            model=self.model,
            coverage=coverage,
            baseline_date=baseline.date if baseline else None,
            baseline_fingerprint=baseline.model.fingerprint if baseline else None,
            baseline_live=bool(baseline and baseline.live),
            weights_match=view.weights_match,
            policy_error=self._policy_file.error if self._policy_file else None,
            time=now,
            observed_samples=state.observed_samples,
        )
        self._memory.note(report, now, self.window_seconds / 2)
        report.history = list(self._memory.history)
        return report

    @_quietly
    def live_baseline(self, now: float, selection: dict[str, Any]) -> Baseline:
        """The slow window as a baseline. During a critical incident, only the samples since it began."""
        state, memory = self.snapshot(now), self._memory
        since = state.starts["slow"] if memory.recovered or not memory.critical else memory.critical[0]
        if not memory.recovered:
            # The incident's first window also holds samples from before it.
            since = max(since, min(state.starts["fast"], since + 2 * self.window_seconds))
        fitted = {name: phase.reservoir.profile(state.layers, since) for name, phase in self._tracker.phases.items()}
        profiles = {name: profile for name, profile in fitted.items() if profile}
        held = max((profile.samples for profile in profiles.values()), default=0)
        if self._live and held < FAST_SAMPLES:
            raise BaselineError(f"a live baseline needs {FAST_SAMPLES} distinct samples; send more traffic first")
        return assemble(self.model, selection, state, profiles, self._tracker.habits, now, self._live)

    def _quarantine(self) -> None:
        if self._memory.critical:
            for phase in self._tracker.phases.values():
                phase.quarantine(*self._memory.critical, over=self._memory.recovered)

    def _has_enough(self, view: View) -> bool:
        if self.baseline is None:
            return view.state.gauges.samples >= FAST_SAMPLES and bool(view.seen.any())
        return any(each.present.max(initial=0) >= FAST_SAMPLES for each in view.fast)

    def _blind(self, state: Snapshot, coverage: Coverage, enough: bool, now: float) -> list[Finding]:
        patience = self.window_seconds * SLOW_FACTOR
        reason = coverage.blind
        if not reason and not enough and now - state.last_traffic < patience < state.last_traffic - state.last_progress:
            reason = f"no new sample has been judged for {now - state.last_progress:.0f} s while calls keep coming"
        forward = state.evidence.get("forward.fast")
        if not reason and not enough and self._live and self.baseline and forward and forward.samples >= FAST_SAMPLES:
            reason = "its baseline has too few samples, or none of the layers that are observed"
        return [Finding("blind", "warning", None, messages.blind(reason))] if reason else []
