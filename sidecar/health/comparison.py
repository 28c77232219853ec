"""One window's evidence as distances from the baseline."""

from functools import cached_property

import numpy as np

from sidecar.health.evidence import (
    CLASSES,
    CLIPPED,
    FAR,
    JOINT_SAMPLES,
    ODD_SAMPLES,
    ODD_SCORE,
    ODD_SURPRISE,
    PRESENT,
    SCORE,
    SQUARE,
    SURPRISE,
    Evidence,
    Reference,
)
from sidecar.health.policy import Limits
from sidecar.records.observation import Floats

# Fewer odd samples than this are outliers, and no fault.
MIN_ODD_SAMPLES = 12
MIN_SAMPLES = 64
_SIGNIFICANT = 5.0


class Comparison:
    def __init__(self, reference: Reference, evidence: Evidence) -> None:
        self.reference = reference
        self.profile = reference.profile
        self.evidence = evidence
        self.samples = evidence.samples
        self.present: Floats = evidence.sums[PRESENT]
        self._counts = np.maximum(self.present, 1)
        odd, keys = evidence.totals[ODD_SAMPLES], len(evidence.odd_keys)
        self.odd_samples = float(odd if keys >= MIN_ODD_SAMPLES else min(odd, keys))
        self.odd_share = self.odd_samples / self.samples

    @cached_property
    def deviation(self) -> Floats:
        """[features]: the window's mean less the baseline's, in spreads across samples."""
        return self.evidence.sums[SCORE] / self._counts

    @cached_property
    def shift(self) -> Floats:
        """[features]: the same, where no one sample can count for much."""
        return self.evidence.sums[CLIPPED] / self._counts

    @cached_property
    def odd_shift(self) -> Floats:
        """[features]: the shift of the odd samples alone, which healthy traffic does not dilute."""
        return self.evidence.sums[ODD_SCORE] / max(self.evidence.totals[ODD_SAMPLES], 1)

    def gross(self, limits: Limits) -> Floats:
        """[features]: the measure over its limit, for the two ways in which one feature can be critical."""
        if self.odd_samples < MIN_ODD_SAMPLES:
            return np.zeros(len(self.present))
        far = self.evidence.sums[FAR]
        ratio = np.minimum(far / self._counts / limits.far_share, np.abs(self.odd_shift) / limits.deviation)
        ratio[far < MIN_ODD_SAMPLES] = 0.0
        # Near-identical inputs can shift a mean by any amount while each of them is ordinary.
        if self.odd_share >= limits.odd_share_critical:
            ratio = np.maximum(ratio, np.where(self.present >= MIN_SAMPLES, np.abs(self.shift) / limits.deviation, 0))
        return ratio

    @cached_property
    def distance(self) -> float | None:
        """The joint distance of the window's mean, less what its class mix and chance explain."""
        samples = self.evidence.totals[JOINT_SAMPLES]
        if samples < MIN_SAMPLES or not self.present[self.profile.joint].any():
            return None
        squared = ((self.evidence.sums[SURPRISE] / samples) ** 2).sum()
        chance = self.profile.novelty[0] * (1 / samples + 1 / self.profile.samples)
        return float(np.sqrt(max(0.0, squared - chance)))

    @cached_property
    def outputs_moved(self) -> bool | None:
        answers = np.isin(self.reference.roles, ("output", "answer")) & (self.present > 0)
        if not answers.any() or self.samples < MIN_ODD_SAMPLES:
            return None
        chance = np.sqrt(1 / self.samples + 1 / self.profile.samples)
        shares = self.evidence.totals[CLASSES:] / self.samples
        mix = np.abs(shares - self.profile.class_shares).sum() / 2
        moved = np.abs(self.shift[answers]).max() > max(0.3, 3.5 * chance)
        return bool(moved or mix > 0.1 + chance * np.sqrt(len(shares)) / 2)

    @cached_property
    def outputs_constant(self) -> bool:
        """Whether distinct inputs now get one and the same answer, where the baseline's got different ones."""
        answers = np.isin(self.reference.roles, ("output", "answer")) & (self.present >= MIN_SAMPLES)
        answers &= self.profile.high - self.profile.low > 2
        spread = (self.evidence.sums[SQUARE] / self._counts - self.deviation**2)[answers]
        return bool(answers.any() and (spread < 1e-6).all())

    @cached_property
    def origins(self) -> list[int]:
        """The features, in execution order, that moved by more than those before them explain."""
        totals, sums = self.evidence.totals, self.evidence.sums
        if self.odd_samples >= MIN_ODD_SAMPLES and self.odd_share >= 0.05:
            samples, surprise = totals[ODD_SAMPLES], sums[ODD_SURPRISE]
        else:
            samples, surprise = max(totals[JOINT_SAMPLES], 1), sums[SURPRISE]
        size = np.abs(surprise) / samples
        if not size.any():
            size = np.abs(self.shift)
        chance = np.sqrt(1 / samples + 1 / self.profile.samples)
        least = min(max(size.max() / 3, _SIGNIFICANT * chance), size.max())
        return np.flatnonzero((size >= least) & (size > 0)).tolist()
