"""Windows of traffic, drawn from pools, and the peers that judge the same windows."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from detection_pools import BATCH, Pool
from detection_subjects import Subject
from scipy import special, stats

from sidecar.health import Judge
from sidecar.health.comparison import Comparison
from sidecar.health.evidence import Measured
from sidecar.health.features import Columns
from sidecar.health.policy import Limits
from sidecar.records import Coverage, ModelInfo, Observation, Report

MEAN_BURST = 20
# A pool, and the samples drawn from it.
Part = tuple[Pool, np.ndarray]


def draw(random: np.random.Generator, pool: Pool, classes: np.ndarray) -> np.ndarray:
    """One sample of each given class. None is drawn again until its class has run out."""
    chosen = np.empty(len(classes), np.intp)
    for label in np.unique(classes):
        members, wanted = np.flatnonzero(pool.arrays["labels"] == label), classes == label
        chosen[wanted] = np.resize(random.permutation(members), wanted.sum())
    return chosen


def mix(random: np.random.Generator, shares: np.ndarray, samples: int, kind: str) -> np.ndarray:
    """[samples] classes."""
    if kind == "one class":
        return np.full(samples, random.choice(len(shares), p=shares))
    if kind in ("wobble", "wobble and bursts"):
        shares = shares * np.exp(0.2 * random.standard_normal(len(shares)))
    if kind == "a missing class":
        shares = shares * (np.arange(len(shares)) != random.integers(len(shares)))
    classes = random.choice(len(shares), samples, p=shares / shares.sum())
    if kind in ("bursts", "wobble and bursts"):
        classes = classes[np.cumsum(random.random(samples) < 1 / MEAN_BURST) % samples]
    return classes


class Bench:
    """One model, with its baseline."""

    def __init__(self, subject: Subject, seed: int = 0) -> None:
        self.subject = subject
        self.random = np.random.default_rng(seed)
        self._pools: dict[str, Pool] = {}
        judge, reference = Judge(ModelInfo(), live=False), self.pool("baseline")
        for batch in np.arange(len(reference)).reshape(-1, BATCH):
            judge.add(reference.observation(batch), 0.0)
        self.baseline = judge.live_baseline(0.0, {})
        labels = self.pool("healthy").arrays["labels"]
        self.shares = np.bincount(labels) / len(labels)

    def pool(self, name: str) -> Pool:
        if name not in self._pools:
            pool = self.subject.pool(name)
            self._pools[name] = pool.beside(self._pools.get("baseline", pool))
        return self._pools[name]

    def part(self, name: str, samples: int, kind: str = "steady") -> Part:
        pool = self.pool(name)
        return pool, draw(self.random, pool, mix(self.random, self.shares, samples, kind))

    def faulty(self, name: str, samples: int, share: float = 1.0, kind: str = "steady") -> list[Part]:
        touched = round(samples * share)
        part = self.part("healthy", touched, name) if name == "a missing class" else self.part(name, touched, kind)
        return [part, *([self.part("healthy", samples - touched)] if share < 1 else [])]

    def benign(self) -> dict[str, Callable[[int], list[Observation]]]:
        """By name: a function from a number of distinct samples to a window."""
        if self.subject.name == "reranker":
            return {"2 to 20 queries of 100 candidates": self._queries}
        kinds = {kind: ("healthy", kind) for kind in ("wobble", "bursts", "one class")}
        kinds |= {name: (name, "wobble") for name in ("batch size 1", "bfloat16")}
        windows = {
            name: lambda samples, pool=pool, kind=kind: observations([self.part(pool, samples, kind)])
            for name, (pool, kind) in kinds.items()
        }
        windows |= {"duplicates": self._duplicates, "a probe that is 90% of traffic": self._probe}
        if "lengths" in self.pool("healthy").arrays:
            windows["short texts"] = self._short_texts
        return windows

    def judge(self, window: list[Observation]) -> Report:
        judge = Judge(ModelInfo(), self.baseline)
        for observation in window:
            judge.add(observation, 0.0)
        return judge.report(0.0, Coverage())

    def would_page(self, chosen: np.ndarray) -> bool:
        """The tests that can page on finite values, for distinct healthy samples that were each measured once.
        It skips the gauges and the report, which take most of `judge`'s time on hundreds of layers."""
        reference, measured = self.baseline.references["forward"], self._measured
        window = Measured(measured.match, *(None if part is None else part[chosen] for part in measured[1:]))
        evidence = reference.evidence(window, np.ones(len(chosen), bool), np.arange(len(chosen)))
        comparison = Comparison(reference, evidence)
        drift = comparison.large_drift(Limits())
        return bool(comparison.gross(Limits()).max() > 1 or (drift and drift.severity == "critical"))

    @cached_property
    def _measured(self) -> Measured:
        pool, reference = self.pool("healthy"), self.baseline.references["forward"]
        whole = pool.observation(np.arange(len(pool)))
        columns = Columns(whole.layout, *Columns.shape_of(whole))
        shortness = np.zeros(len(pool)) if whole.lengths is None else whole.lengths**-0.5
        return reference.measure(reference.match(columns.features), columns.read(whole), shortness, whole.predicted)

    def cost(self, fault: str) -> float:
        """Points of accuracy lost on the samples that the fault touches."""
        faulty, healthy = self.pool(fault).arrays, self.pool("healthy").arrays
        order = np.argsort(healthy["rows"])
        twins = order[np.searchsorted(healthy["rows"][order], faulty["rows"])]
        before, after = (self._answers(logits) for logits in (healthy["logits"][twins], faulty["logits"]))
        # The texts have no sentiment labels, so the healthy model's answers stand for them.
        truth = before if self.subject.name == "distilbert" else faulty["labels"]
        return 100 * float((before == truth).mean() - (after == truth).mean())

    def _answers(self, logits: np.ndarray) -> np.ndarray:
        return (np.nan_to_num(logits) @ self._readout if self.subject.name == "resnet" else logits).argmax(1)

    @cached_property
    def _readout(self) -> np.ndarray:
        """ImageNet's logits to Fashion-MNIST's classes, by ridge regression on the baseline's rows."""
        arrays = self.pool("baseline").arrays
        x = arrays["logits"].astype(np.float64)
        return np.linalg.solve(x.T @ x + 1e3 * np.eye(x.shape[1]), x.T @ np.eye(10)[arrays["labels"]])

    def _duplicates(self, samples: int) -> list[Observation]:
        pool, chosen = self.part("healthy", samples)
        popular = np.minimum(self.random.zipf(1.3, samples), samples) - 1
        return observations([(pool, chosen)], np.r_[np.arange(samples), popular])

    def _probe(self, samples: int) -> list[Observation]:
        # A window of over 128 gets the probe as often as one of 128 does: more repeats only cost time.
        calls = self.random.permutation(np.r_[np.arange(samples), np.zeros(9 * 128, int)])
        return observations([self.part("healthy", samples)], calls)

    def _short_texts(self, samples: int) -> list[Observation]:
        pool = self.pool("healthy")
        short = np.flatnonzero(pool.arrays["lengths"] <= np.quantile(pool.arrays["lengths"], 0.2))
        return observations([(pool, np.resize(self.random.permutation(short), samples))])

    def _queries(self, samples: int) -> list[Observation]:
        queries = self.random.choice(np.flatnonzero(self.shares), max(2, samples // 100), replace=False)
        return observations([(self.pool("healthy"), draw(self.random, self.pool("healthy"), queries.repeat(100)))])


def observations(parts: list[Part], calls: np.ndarray | None = None) -> list[Observation]:
    """A sample that is drawn twice stands for two different ones. `calls` says in what order each is really sent."""
    window = []
    for pool, chosen in parts:
        order = np.argsort(chosen, kind="stable")
        copies = np.empty(len(chosen), np.int64)
        copies[order] = np.arange(len(chosen)) - np.searchsorted(chosen[order], chosen[order])
        sent = np.arange(len(chosen)) if calls is None else calls
        window.append(pool.observation(chosen[sent], (pool.arrays["keys"][chosen] + copies)[sent]))
    return window


class KolmogorovSmirnov:
    """One two-sample test for each column, with Bonferroni's correction: the largest statistic decides."""

    def __init__(self, bench: Bench, on: str) -> None:
        self._on = on
        self._reference = np.sort(self._values(bench.pool("baseline")), 0)
        self._ranks: dict[int, np.ndarray] = {}
        # scipy.stats.ks_2samp would sort the baseline again for every window. This is checked to give its statistic.
        pool, chosen = bench.part("healthy", 100)
        expected = stats.ks_2samp(self._reference, self._values(pool)[chosen], method="asymp").statistic.max()
        np.testing.assert_allclose(self.statistic([(pool, chosen)]), expected, atol=1e-6)

    def statistic(self, parts: list[Part]) -> float:
        below, at_most = np.sort(np.concatenate([self._ranked(pool)[..., chosen] for pool, chosen in parts], -1))
        steps = np.arange(below.shape[1] + 1, dtype=np.float32) / below.shape[1]
        return float(max((below - steps[:-1]).max(), (steps[1:] - at_most).max()))

    def _values(self, pool: Pool) -> np.ndarray:
        values = np.nan_to_num(pool.arrays["inputs" if self._on == "inputs" else "logits"])
        return values if self._on == "inputs" else special.softmax(values.astype(np.float64), 1)

    def _ranked(self, pool: Pool) -> np.ndarray:
        """[2, columns, samples]: the baseline's distribution function just below each value, and at it."""
        if id(pool) not in self._ranks:
            columns = list(zip(self._reference.T, self._values(pool).T, strict=True))
            ranks = [[np.searchsorted(known, values, side) for known, values in columns] for side in ("left", "right")]
            self._ranks[id(pool)] = np.array(ranks, np.float32) / len(self._reference)
        return self._ranks[id(pool)]
