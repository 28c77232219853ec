"""Identical inputs count once in each window, or a health probe would stand for the whole traffic."""

import math

import numpy as np
from numpy.typing import NDArray

from sidecar.health.evidence import Evidence
from sidecar.health.windows import Window
from sidecar.records.observation import Floats

_GENERATION = 16_384
# An input counts again once the model answers it differently, so a few replayed inputs still show a new fault.
_CHANGED_RESPONSE = 0.05


class Horizon:
    """How far back a repeat is recognised, for one window."""

    def __init__(self, window: Window[Evidence]) -> None:
        self._window = window
        self._keys: set[int] = set()
        self._since = -math.inf
        self._varied = False

    def start(self, keys: list[int], now: float) -> float:
        window = self._window
        if abs(now - self._since) >= window.seconds:
            self._varied, self._keys, self._since = len(self._keys) >= window.needed, set(), now
        if len(self._keys) < window.needed:
            self._keys.update(keys)
        # A replayed set that can fill the window alone renews it. Otherwise the window would reach back for a day.
        start = min(window.start(now), now)
        return max(start, now - window.seconds) if self._varied else start


class Repeats:
    """Remembers when each recent input was last counted. The longest unseen are forgotten, a generation at a time."""

    def __init__(self, fast: Window[Evidence], slow: Window[Evidence]) -> None:
        self._horizons = Horizon(fast), Horizon(slow)
        self._recent: dict[int, tuple[float, float, float]] = {}
        self._older: dict[int, tuple[float, float, float]] = {}

    def fresh(self, keys: list[int], responses: Floats, now: float) -> NDArray[np.bool_]:
        """[2, samples]: which samples the fast window lacks, and which the slow one does. They count from now on."""
        fast_start, slow_start = (horizon.start(keys, now) for horizon in self._horizons)
        fresh = np.ones((2, len(keys)), bool)
        recent, older = self._recent, self._older
        for index, (key, response) in enumerate(zip(keys, responses.tolist(), strict=True)):
            known = recent.get(key) or older.get(key)
            if known is None or abs(known[2] - response) > _CHANGED_RESPONSE:
                recent[key] = (now, now, response)
                continue
            fast, slow = known[0] < fast_start, known[1] < slow_start
            fresh[0, index], fresh[1, index] = fast, slow
            recent[key] = (now if fast else known[0], now if slow else known[1], known[2])
        if len(recent) >= _GENERATION:
            self._recent, self._older = {}, recent
        return fresh
