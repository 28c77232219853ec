"""How features depend on a sequence's length, so that a run of short texts does not look like damage.

Shortness is 1/sqrt(length), and 0 for a sample that has no length.
"""

from typing import NamedTuple

import numpy as np

from sidecar.records.observation import Floats

_KNOT_QUANTILES = (0.0, 0.3, 0.6, 0.85, 0.95)
TERMS = len(_KNOT_QUANTILES)
_SAMPLES_FOR_BENDS = 256


class LengthFit(NamedTuple):
    curve: Floats
    """[2 + TERMS, TERMS]: the knots of a broken line, its hinges' means, and the matrix that decorrelates them."""
    widening: Floats
    """The largest shortness seen; then a and b, where the scores' variance is a + b * shortness**2."""
    slopes: Floats
    """[TERMS, features]"""

    def spread(self, shortness: Floats) -> Floats:
        """[samples]. Short sequences average fewer positions, and past the shortest seen the fit is only a guess."""
        seen, a, b = self.widening
        if not seen:
            return np.ones(len(shortness))
        return np.sqrt(np.maximum(a + b * shortness**2, 1.0)) * np.maximum(shortness / seen, 1.0) ** 2


def curve_terms(curve: Floats, shortness: Floats) -> Floats:
    """[samples, TERMS], with mean 0 and variance 1 over the baseline."""
    hinges = np.maximum(shortness[:, None] - curve[0], 0)
    return np.where(shortness[:, None] > 0, hinges - curve[1], 0.0) @ curve[2:]


def fit_curve(shortness: Floats) -> Floats:
    curve, known = np.zeros((2 + TERMS, TERMS)), shortness[shortness > 0]
    if len(known):
        # The first knot stays at 0, so that the line goes on past the longest sequence.
        curve[0, 1:] = np.quantile(known, _KNOT_QUANTILES[1:]) if len(known) >= _SAMPLES_FOR_BENDS else 1.0
        curve[1] = np.maximum(known[:, None] - curve[0], 0).mean(0)
        curve[2:] = np.eye(TERMS)
        hinges = curve_terms(curve, shortness)
        variances, axes = np.linalg.eigh(hinges.T @ hinges / len(hinges))
        curve[2:] = axes * np.where(variances > 1e-8, np.maximum(variances, 1e-8) ** -0.5, 0.0)
    return curve


def fit_widening(shortness: Floats, energy: Floats) -> Floats:
    """energy: [samples], each one's mean squared score."""
    design = np.stack([np.ones(len(shortness)), shortness**2], 1)
    return np.array([shortness.max(), *np.linalg.lstsq(design, energy / max(energy.mean(), 1e-12))[0]])
