"""Identical inputs count once in each window, or a health probe would stand for the whole traffic."""

import numpy as np
from numpy.typing import NDArray

from sidecar.records.observation import Floats

_GENERATION = 16_384
# An input counts again once the model answers it differently, so a replayed data set still shows a new fault.
_CHANGED_RESPONSE = 0.05


class Repeats:
    """Remembers when each recent input was last counted. The longest unseen are forgotten, a generation at a time."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[float, float, float]] = {}
        self._older: dict[int, tuple[float, float, float]] = {}

    def fresh(
        self, keys: NDArray[np.int64], responses: Floats, now: float, fast_start: float, slow_start: float
    ) -> NDArray[np.bool_]:
        """[2, samples]: which samples the fast window lacks, and which the slow one does. They count from now on."""
        fast_start, slow_start = min(fast_start, now), min(slow_start, now)
        fresh = np.ones((2, len(keys)), bool)
        recent, older = self._recent, self._older
        for index, (key, response) in enumerate(zip(keys.tolist(), responses.tolist(), strict=True)):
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
