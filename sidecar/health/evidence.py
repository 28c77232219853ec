"""Samples measured against a baseline, as sums that windows can add up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sidecar.health.features import STATS, Feature
from sidecar.health.gauges import Indices
from sidecar.health.profile import CLIP, Profile, Singles, whitener
from sidecar.records.observation import Floats

# The rows of `Evidence.sums`, each over samples. SURPRISE is a score given the features before it and the class.
PRESENT, SCORE, SQUARE, CLIPPED, FAR, SURPRISE, ODD_SCORE, ODD_SURPRISE = range(8)
# The entries of `Evidence.totals`. The counts of the common classes follow them.
JOINT_SAMPLES, ODD_SAMPLES, NOVELTY, CLASSES = range(4)
# A value is far when it lies this many spreads beyond everything that the baseline saw.
FAR_MARGIN = 3.0
_ODD_KEYS = 64


@dataclass(frozen=True, slots=True)
class Evidence:
    samples: int = 0
    """Distinct ones. Without a baseline, there is nothing else."""
    sums: Floats = field(default_factory=lambda: np.empty((8, 0)))
    """[8, the baseline's features]"""
    totals: Floats = field(default_factory=lambda: np.zeros(CLASSES))
    odd_keys: frozenset[int] = frozenset()
    """Some odd samples' keys. Several workers may each have counted the same one."""

    def __add__(self, other: Self) -> Self:
        if not (self.samples and other.samples):
            return self if self.samples else other
        keys = self.odd_keys if len(self.odd_keys) >= _ODD_KEYS else self.odd_keys | other.odd_keys
        return type(self)(self.samples + other.samples, self.sums + other.sums, self.totals + other.totals, keys)


@dataclass(frozen=True, slots=True)
class Match:
    """The features that a layout shares with the baseline."""

    observed: Indices
    known: Indices
    """Their places among the baseline's features, ascending."""
    joint: Indices
    """Which of the shared ones are in the covariance."""
    joint_places: Indices
    """Their places in the covariance."""


@dataclass(frozen=True, slots=True)
class Measured:
    """One batch against the baseline. The arrays' first axis is the samples."""

    match: Match
    present: NDArray[np.bool_] | None
    scores: Floats
    clipped: Singles
    far: NDArray[np.bool_]
    surprise: Singles
    totals: Floats
    odd: NDArray[np.bool_]


class Reference:
    """A profile, prepared for measuring."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.places = {feature: place for place, feature in enumerate(profile.features)}
        self.stats = np.array([feature.stat.partition(":")[0] for feature in profile.features], str)
        self.roles = np.array([feature.role for feature in profile.features], str)
        self.owners = {
            (role, layer): tuple(self.places.get(Feature(role, layer, stat), -1) for stat in STATS)
            for role, layer, _ in profile.features
        }
        # A small baseline has seen less of the healthy range.
        caution = 1 + 64 / profile.samples
        self._low = profile.low - FAR_MARGIN * caution
        self._high = profile.high + FAR_MARGIN * caution
        self.odd_limit = float(profile.novelty[1]) * caution
        self._whitened = b"", np.empty((0, 0), np.float32), np.empty((0, 0), np.float32)
        self._whitening(np.arange(len(profile.joint)))

    def match(self, features: Sequence[Feature]) -> Match:
        pairs = sorted((self.places[feature], at) for at, feature in enumerate(features) if feature in self.places)
        known, observed = np.array(pairs, np.intp).reshape(-1, 2).T
        _, joint, joint_places = np.intersect1d(known, self.profile.joint, assume_unique=True, return_indices=True)
        return Match(observed, known, joint, joint_places)

    def measure(self, match: Match, rows: Floats, shortness: Floats, predicted: np.ndarray) -> Measured:
        profile = self.profile
        scores = profile.standardize(rows[:, match.observed], match.known, shortness)
        absent = np.isnan(scores)
        present, whole = None, np.ones(len(rows), bool)
        if absent.any():
            scores[absent] = 0.0
            present, whole = ~absent, ~absent[:, match.joint].any(1)
        np.clip(scores, -1e12, 1e12, out=scores)
        far = (scores < self._low[match.known]) | (scores > self._high[match.known])
        clipped = np.clip(scores, -CLIP, CLIP).astype(np.float32)

        weights, class_surprise = self._whitening(match.joint_places)
        surprise = (clipped if len(match.joint) == len(match.known) else clipped[:, match.joint]) @ weights
        surprise[~whole] = 0.0
        novelty = np.einsum("ij,ij->i", surprise, surprise) / self.odd_limit
        odd = (novelty > 1) | far.any(1)
        members = predicted[:, None] == profile.classes
        if members.size:
            surprise -= (members & whole[:, None]).astype(np.float32) @ class_surprise
        totals = np.column_stack([whole, odd, np.minimum(novelty, 4.0), members])
        return Measured(match, present, scores, clipped, far, np.clip(surprise, -CLIP, CLIP), totals, odd)

    def evidence(self, measured: Measured, counted: NDArray[np.bool_], keys: NDArray[np.int64]) -> Evidence:
        """The sums over the samples where `counted` is true."""
        match, odd = measured.match, counted & measured.odd
        weights = np.stack([counted, odd]).astype(np.float32)
        every = counted.astype(np.float64)
        shared = np.zeros((8, len(match.known)))
        shared[PRESENT] = every.sum() if measured.present is None else every @ measured.present
        shared[SCORE] = every @ measured.scores
        shared[SQUARE] = every @ measured.scores**2
        shared[CLIPPED], shared[ODD_SCORE] = weights @ measured.clipped
        shared[SURPRISE, match.joint], shared[ODD_SURPRISE, match.joint] = weights @ measured.surprise
        shared[FAR] = measured.far[odd].sum(0)
        sums = np.zeros((8, len(self.places)))
        sums[:, match.known] = shared
        return Evidence(int(counted.sum()), sums, every @ measured.totals, frozenset(keys[odd][:_ODD_KEYS].tolist()))

    def _whitening(self, places: Indices) -> tuple[Singles, Singles]:
        """The whitener of some joint features, and the classes' means under it. Only the latest is kept."""
        whitened = self._whitened
        if whitened[0] != b"." + places.tobytes():
            profile = self.profile
            weights = whitener(profile.covariance[np.ix_(places, places)], profile.noise[profile.joint[places]])
            whitened = self._whitened = b"." + places.tobytes(), weights, profile.class_means[:, places] @ weights
        return whitened[1], whitened[2]
