"""The verdict, as `check`, `/report`, the status page and the metrics all show it."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

Status = Literal["ok", "warning", "critical", "unknown"]
Severity = Literal["warning", "critical"]


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    severity: Severity
    layer: str | None
    message: str
    ratio: float = 1.0
    """The measure over its limit."""
    stat: str | None = None
    """What `value` and `baseline` measure, such as std or saturation."""
    value: float | None = None
    baseline: float | None = None
    culprit: str | None = None
    since: float | None = None
    """Unix time at which it began to hold."""


@dataclass(slots=True)
class LayerReport:
    """One layer, input or output over the fast window. A statistic is None when nothing was observed."""

    name: str
    kind: str
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    saturation: float | None = None
    channels: int | None = None
    dead_channels: int | None = None
    newly_dead_channels: int | None = None
    nonfinite: int = 0
    nonfinite_total: int = 0
    """Since the monitor started."""
    judged: bool = False
    """Whether it was compared with the baseline."""
    baseline: dict[str, float] = field(default_factory=dict)
    """The baseline's mean, std, min, max, saturation and dead_channels."""
    band: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For mean, std and saturation: the range in which the statistic raises no critical finding."""
    deviation: dict[str, float] = field(default_factory=dict)
    """For mean, std and saturation: the signed distance from the baseline, in its spreads across samples."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str = "model"
    version: str = ""
    architecture: str = ""
    """A hash of the parameters' names and shapes."""
    fingerprint: str = ""
    """A hash of the weights."""


@dataclass(frozen=True, slots=True)
class Coverage:
    """How much of the model the probe can see."""

    watched: int = 0
    notes: tuple[str, ...] = ()
    """Sentences on what is left out, and why."""
    blind: str | None = None
    """Why layers that should be observed are not."""
    skipped: int = 0
    """Outputs that the probe could not read."""


@dataclass(slots=True)
class Report:
    status: Status
    samples: int
    """Samples in the fast window, repeats included."""
    culprit: str | None = None
    entropy: float | None = None
    findings: list[Finding] = field(default_factory=list)
    layers: list[LayerReport] = field(default_factory=list)
    inputs: list[LayerReport] = field(default_factory=list)
    outputs: list[LayerReport] = field(default_factory=list)
    incident: Finding | None = None
    """The one finding that alerts."""
    muted: list[Finding] = field(default_factory=list)
    outputs_moved: bool | None = None
    drift_distance: float | None = None
    baseline_entropy: float | None = None
    entropy_histogram: list[int] = field(default_factory=list)
    """Samples since the start, in ten equal bins of entropy over its maximum."""
    entropy_ratio_sum: float = 0.0
    window_samples: dict[str, int] = field(default_factory=dict)
    """Distinct samples in the `fast` and `slow` windows."""
    window_age_seconds: dict[str, float] = field(default_factory=dict)
    unjudged: list[str] = field(default_factory=list)
    """Sentences that name each test that lacked samples, and the layers that were not compared."""
    model: ModelInfo = field(default_factory=ModelInfo)
    coverage: Coverage = field(default_factory=Coverage)
    baseline_date: str | None = None
    baseline_fingerprint: str | None = None
    baseline_live: bool = False
    weights_match: bool | None = None
    policy_error: str | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    """Recent verdicts, oldest first: time, status, kind, layer, drift_distance, entropy."""
    time: float | None = None
    observed_samples: int = 0
    """Since the monitor started, like the three below."""
    calls: int = 0
    monitor_seconds: float = 0.0
    monitor_errors: int = 0
    sample_ratio: float | None = None
    """The recent share of calls that were observed."""

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


def plain(value: Any) -> Any:
    """Records as JSON's types, with null in place of NaN and infinity."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {spec.name: plain(getattr(value, spec.name)) for spec in fields(value)}
    return value
