"""How far the upstream's answers are from the local copy's, and whether that is more than rounding."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidecar.records.report import Finding, Severity

GROSS = 0.5
MIN_REPLAYS = 8
_KEPT_REPLAYS = 4096
_KEPT_SECONDS = 24 * 3600
# Scores are masked with -inf, -1e9 or -1e4, as the dtype allows. Left in, they would dwarf every real difference.
_MASK = -9984.0

Outputs = Mapping[str, NDArray]


@dataclass(frozen=True, slots=True)
class Difference:
    """One output of one request. Both fields are root mean squares; for labels, `error` is the share that differ."""

    error: float
    size: float


def differences(local: Outputs, upstream: Outputs) -> dict[str, Difference]:
    """By the local output's name. Outputs that cannot be paired are left out."""
    return {ours: _difference(local[ours], upstream[theirs]) for ours, theirs in _pairs(local, upstream)}


def _pairs(local: Outputs, upstream: Outputs) -> Iterator[tuple[str, str]]:
    """Exporters rename outputs and servers reorder them, so after the names, pair only what cannot be mistaken."""

    def form(array: NDArray) -> tuple[str, int]:
        return _sort(array), array.size if len(local) > 1 or len(upstream) > 1 else 0

    yield from ((name, name) for name in local if name in upstream and _sort(local[name]) == _sort(upstream[name]))
    ours = {name: form(array) for name, array in local.items() if name not in upstream}
    theirs = {name: form(array) for name, array in upstream.items() if name not in local}
    for name, wanted in ours.items():
        matches = [other for other, found in theirs.items() if found == wanted]
        if len(matches) == 1 and list(ours.values()).count(wanted) == 1:
            yield name, matches[0]


def _sort(array: NDArray) -> str:
    return {"f": "scores", "O": "strings"}.get(array.dtype.kind, "labels")


def _difference(local: NDArray, upstream: NDArray) -> Difference:
    if local.size != upstream.size:
        return Difference(np.inf, 1.0)
    # Some servers give [rows] as [rows, 1].
    local, upstream = local.ravel(), upstream.ravel()
    if local.dtype.kind != "f":
        return Difference(float((local != upstream).sum() / max(local.size, 1)), 1.0)
    local, upstream = local.astype(np.float64), upstream.astype(np.float64)
    agreed = ~(np.isfinite(local) | np.isfinite(upstream)) | ((local <= _MASK) & (upstream <= _MASK) & _masks(local))
    local, upstream = local[~agreed], upstream[~agreed]
    if not (np.isfinite(local).all() and np.isfinite(upstream).all()):
        return Difference(np.inf, 1.0)
    with np.errstate(over="ignore"):
        return Difference(_rms(upstream - local), _rms(local))


def _masks(values: NDArray) -> NDArray:
    """A mask is one value, repeated exactly, beside ordinary ones. Large negative answers are not."""
    lowest = np.nanmin(values, initial=0.0)
    return (values == lowest) & (np.abs(values) < -_MASK / 10).any()


def _rms(values: NDArray) -> float:
    peak = np.abs(values).max(initial=0.0)
    return float(peak * np.sqrt(np.mean((values / peak) ** 2))) if 0 < peak < np.inf else float(peak)


class Comparison:
    """The recent replays. Under light traffic it reaches back beyond the window, until it has enough."""

    def __init__(self, window_seconds: float, tolerance: float) -> None:
        self._window_seconds = window_seconds
        self._tolerance = tolerance
        self._replays: deque[tuple[float, dict[str, Difference]]] = deque(maxlen=_KEPT_REPLAYS)
        self._held = 0.0

    def add(self, replay: dict[str, Difference], now: float) -> None:
        self._replays.append((now, replay))

    def clear(self) -> None:
        self._replays.clear()

    def judge(self, now: float) -> tuple[float | None, Finding | None]:
        """The worst output's relative error, or None with too few replays; and the finding, if there is one."""
        self._expire(now)
        names = {name for _, replay in self._replays for name in replay}
        errors = {name: _relative([replay[name] for _, replay in self._replays if name in replay]) for name in names}
        errors = {name: values for name, values in errors.items() if len(values) >= MIN_REPLAYS}
        if not errors:
            self._held = 0.0
            return None, None
        name = max(sorted(errors), key=lambda name: _at_least(errors[name]))
        mean, count = float(errors[name].mean()), len(errors[name])
        # A limit is crossed only beyond doubt, and then holds until the mean is back under it: one fault, one alert.
        limits = (self._tolerance, max(GROSS, self._tolerance))
        crossed = [it for it in limits if (mean if it <= self._held else _at_least(errors[name])) > it]
        self._held = max(crossed, default=0.0)
        if not crossed:
            return mean, None
        text = (
            f"The upstream's answers differ from the local copy's by {mean:.1%} in {name}, over {count} replayed "
            f"requests; up to {self._tolerance:.2%} passes as rounding. Check that both have the same version of the "
            "model, and how the upstream's was converted or quantised."
        )
        severity: Severity = "critical" if len(crossed) == 2 else "warning"
        ratio = mean / self._tolerance
        return mean, Finding("upstream_mismatch", severity, None, text, ratio, "relative_error", mean, None, "upstream")

    def _expire(self, now: float) -> None:
        while self._replays:
            limit = self._window_seconds if len(self._replays) > 2 * MIN_REPLAYS else _KEPT_SECONDS
            if now - self._replays[0][0] <= limit:
                break
            self._replays.popleft()


def _relative(replays: list[Difference]) -> NDArray:
    """Each replay's error over its size, at most 1, so that no single replay decides."""
    errors, sizes = np.array([(replay.error, replay.size) for replay in replays]).T
    # An answer near zero is the difference of larger numbers, and carries their rounding.
    sizes = np.maximum(sizes, max(np.quantile(sizes, 0.5, method="lower"), np.finfo(np.float64).tiny))
    return np.minimum(errors, sizes) / sizes


def _at_least(errors: NDArray) -> float:
    """The mean, less three standard errors: rounding alone flips a near tie now and then."""
    return float(errors.mean() - 3 * errors.std(ddof=1) / np.sqrt(len(errors)))
