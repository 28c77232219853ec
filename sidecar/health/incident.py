"""What must be remembered from one verdict to the next, so that one fault gives one page."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from sidecar.health.policy import KINDS, Policy
from sidecar.records import Finding, Report

_HISTORY = 240


def rank(finding: Finding) -> tuple[bool, int]:
    """Lowest first: the most severe, and then by kind."""
    return finding.severity != "critical", KINDS.index(finding.kind) if finding.kind in KINDS else len(KINDS)


@dataclass(slots=True)
class Memory:
    since: dict[str, float] = field(default_factory=dict)
    """When each kind that holds began to."""
    labels: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    """The layer and the culprit with which each kind and severity that holds was first the incident."""
    critical: tuple[float, float] | None = None
    """The span of the samples behind the latest critical shift."""
    recovered: bool = True
    history: list[dict[str, Any]] = field(default_factory=list)

    def dated(self, findings: Sequence[Finding], now: float) -> list[Finding]:
        self.since = {finding.kind: self.since.get(finding.kind, finding.since or now) for finding in findings}
        return sorted((replace(finding, since=self.since[finding.kind]) for finding in findings), key=rank)

    def incident(self, ranked: Sequence[Finding], policy: Policy, now: float) -> Finding | None:
        """The first finding, under the labels that it had when it became the incident: new labels would page again."""
        keys = [f"{finding.kind}/{finding.severity}" for finding in ranked]
        self.labels = {key: labels for key, labels in self.labels.items() if key in keys}
        if not ranked:
            return None
        first = ranked[0]
        layer, culprit = self.labels.get(keys[0], (None, None))
        if (layer is None and culprit is None) or policy.mutes_finding(first.kind, layer, now):
            layer, culprit = first.layer, first.culprit
        self.labels[keys[0]] = layer, culprit
        return replace(first, layer=layer, culprit=culprit)

    def note(self, report: Report, now: float, spacing_seconds: float) -> None:
        incident = report.incident
        entry = {
            "time": now,
            "status": report.status,
            "kind": incident and incident.kind,
            "layer": incident and incident.layer,
            "drift_distance": report.drift_distance,
            "entropy": report.entropy,
        }
        last = self.history[-1] if self.history else None
        if (
            last is None
            or abs(now - last["time"]) >= spacing_seconds
            or any(last[key] != entry[key] for key in ("status", "kind"))
        ):
            self.history = [*self.history[1 - _HISTORY :], entry]

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(**json.loads(content))
