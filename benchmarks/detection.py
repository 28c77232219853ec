"""How often the shipped verdict cries wolf, and what it catches. Prints Markdown tables of rates, and no timings.

python benchmarks/detection.py                       every model; the first run also fills the cache
python benchmarks/detection.py cnn --effort 0.02     a quick look
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from detection_subjects import subjects
from detection_traffic import Bench, KolmogorovSmirnov, Part, observations

from sidecar.health import Judge
from sidecar.records import Coverage, ModelInfo

BENIGN_WINDOWS = {"cnn": 4200, "mlp": 4200, "resnet": 1050, "distilbert": 1200, "reranker": 1000, "deep": 700}
PAGING_WINDOWS = {"cnn": 10_000, "mlp": 10_000, "resnet": 10_000, "distilbert": 10_000, "deep": 50_000}
SIZES = {128: 0.85, 512: 0.1, 2048: 0.05}
SHARES = (0.1, 0.5, 1.0)
LADDER = (1, 2, 4, 6, 8, 12, 16, 32, 64, 100, 250, 1000)
HARMFUL_POINTS = 10
POWER = 0.9
# Peers are allowed at least this rate of false alarms, even where the sidecar raises fewer.
LEAST_FALSE_ALARMS = 0.001


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), flush=True)


class Run:
    """Every measurement on one model."""

    def __init__(self, bench: Bench, effort: float) -> None:
        self.bench, self.subject, self.effort = bench, bench.subject, effort
        self.trials = max(4, round(20 * effort))
        self.summary: dict[str, str] = {}

    def benign(self) -> None:
        bench, rows, totals = self.bench, [], Counter[str]()
        scenarios = bench.benign()
        windows = max(4, round(BENIGN_WINDOWS[self.subject.name] * self.effort / len(scenarios) + 0.5))
        for name, window in scenarios.items():
            sizes = bench.random.choice(list(SIZES), windows, p=list(SIZES.values()))
            found = Counter(bench.judge(window(size)).status for size in sizes)
            rows.append((name, windows, found["critical"], found["warning"]))
            totals.update(windows=windows, pages=found["critical"])
            if name != "one class":
                totals.update(mixed=windows, warnings=found["warning"])
        if paging := PAGING_WINDOWS.get(self.subject.name):
            kinds, count = ("wobble", "bursts", "one class"), max(3, round(paging * self.effort))
            pages = sum(bench.would_page(bench.part("healthy", 128, kinds[at % 3])[1]) for at in range(count))
            rows.append((f"{', '.join(kinds)}: the paging tests alone", count, pages, ""))
            totals.update(windows=count, pages=pages)
        table(f"{self.subject.name}: benign traffic", ("traffic", "windows", "pages", "warnings"), rows)
        self.summary["false pages"] = f"{totals['pages']} in {totals['windows']:,}"
        self.summary["false warnings, one class aside"] = f"{totals['warnings'] / totals['mixed']:.3%}"

    def calibrate_peers(self) -> None:
        """Each peer's limit gives it the sidecar's rate of false alarms under a wobbling class mix.

        That favours the peers: a limit that also kept them quiet under bursts would leave them little power.
        """
        bench = self.bench
        self.peers = {on: KolmogorovSmirnov(bench, on) for on in ("softmax", "inputs")}
        self.limits: dict[int, list[float]] = {}
        for samples in LADDER:
            count = max(20, round(self.effort * (1000 if samples == 100 else 300 if samples < 100 else 60)))
            windows = [[bench.part("healthy", samples, "wobble")] for _ in range(count)]
            rate = np.mean([self._alarms(parts) for parts in windows]) if samples == 100 else 0
            scores = [[peer.statistic(parts) for peer in self.peers.values()] for parts in windows]
            self.limits[samples] = np.quantile(scores, 1 - max(rate, LEAST_FALSE_ALARMS), axis=0).tolist()

        bursts = [[bench.part("healthy", 100, "bursts")] for _ in range(5 * self.trials)]
        for (on, peer), limit in zip(self.peers.items(), self.limits[100], strict=True):
            rate = np.mean([peer.statistic(parts) > limit for parts in bursts])
            self.summary[f"false alarms under bursts: KS on {on}"] = f"{rate:.0%}"

    def _alarms(self, parts: list[Part]) -> bool:
        return bool(self.bench.judge(self._window(parts)).findings)

    def _window(self, parts: list[Part]) -> list:
        """A stuck source sends one and the same input, however often it is drawn."""
        return [
            pool.observation(0 * chosen)
            if (pool.arrays["inputs"][:2] == pool.arrays["inputs"][0]).all()
            else observations([(pool, chosen)])[0]
            for pool, chosen in parts
            if len(chosen)
        ]

    def _power(self, fault: str, samples: int, share: float = 1.0) -> np.ndarray:
        """[3]: the share of windows caught by the sidecar, and by each peer."""
        caught = []
        for _ in range(self.trials if samples <= 100 else self.trials // 4):
            parts = self.bench.faulty(fault, samples, share)
            scores = [peer.statistic(parts) for peer in self.peers.values()]
            caught.append([self._alarms(parts), *np.greater(scores, self.limits[samples])])
        return np.mean(caught, 0)

    def _samples_needed(self, fault: str) -> tuple[float, float]:
        """For the sidecar, and for the better peer."""
        needed = np.full(3, np.inf)
        for samples in LADDER:
            needed[(self._power(fault, samples) >= POWER) & np.isinf(needed)] = samples
            if np.isfinite(needed[0]) and np.isfinite(needed[1:]).any():
                break
        return needed[0], needed[1:].min()

    def _outcomes(self, fault: str, share: float, culprit: str | None) -> tuple[float, float, float]:
        """The shares of windows of 128, on top of wobble and bursts, with a page, a finding, and the right culprit."""
        draws = (self.bench.faulty(fault, 128, share, "wobble and bursts") for _ in range(self.trials))
        reports = [self.bench.judge(self._window(parts)) for parts in draws]
        marks = [(r.status == "critical", bool(r.findings), bool(r.findings) and r.culprit == culprit) for r in reports]
        return tuple(np.mean(marks, 0))

    def _samples_to_page(self, fault: str) -> float:
        """One request every ten seconds, after an hour of healthy ones; the worst of several runs."""
        worst = 0.0
        for _ in range(max(1, self.trials // 10)):
            judge, (healthy, before) = Judge(ModelInfo(), self.bench.baseline), self.bench.part("healthy", 360)
            for step, chosen in enumerate(before.reshape(-1, 6)):
                judge.add(healthy.observation(chosen), 60.0 * step)
            pool, after = self.bench.part(fault, 128)
            for count, index in enumerate(after, 1):
                judge.add(pool.observation(np.array([index])), now := 3600.0 + 10 * count)
                if judge.report(now, Coverage()).status == "critical":
                    break
            else:
                return np.inf
            worst = max(worst, count)
        return worst

    def faults(self) -> None:
        name, rows, harmful, culprits, gains = self.subject.name, [], [], [], []
        for fault, (culprit, _) in self.subject.model_faults().items():
            cost, (pages, found, right) = self.bench.cost(fault), self._outcomes(fault, 1.0, culprit)
            ours, peer = self._samples_needed(fault)
            harmful += [(fault, pages)] * (cost > HARMFUL_POINTS)
            culprits += [(found, right)] * bool(culprit)
            gains += [peer >= 10 * ours] * bool(min(ours, peer) < np.inf)
            blamed = f"{right:.0%}" if culprit else ""
            rows.append((fault, round(cost), f"{pages:.0%}", f"{found:.0%}", blamed, _count(ours), _count(peer)))
        header = ("fault", "points lost", "pages", "any finding", "culprit", "samples needed", "best peer needs")
        table(f"{name}: model faults", header, rows)
        found, right = np.sum(culprits, 0)
        self.summary["right culprit for a model fault, of findings"] = f"{right / found:.1%}"
        self.summary["right culprit for a model fault, of all windows"] = f"{right / len(culprits):.1%}"
        self.summary["model faults seen with 10x fewer samples"] = f"{sum(gains)} of {len(gains)}"
        gross = [
            fault
            for fault in (*self.subject.model_faults(), *self.subject.input_faults)
            if "x8" in fault or "x255" in fault
        ]
        self.summary["samples to page a gross fault"] = _count(max(map(self._samples_to_page, gross)))
        if self.subject.input_faults:
            self._input_faults(harmful)

    def _input_faults(self, harmful: list[tuple[str, float]]) -> None:
        rows, powers, culprits = [], [], []
        cases = [(fault, share) for fault in self.subject.input_faults for share in SHARES]
        for fault, share in (*cases, *(("a missing class", share) for share in SHARES)):
            cost = share * self.bench.cost(fault) if fault in self.subject.input_faults else 0
            pages, found, right = self._outcomes(fault, share, "input")
            powers.append(self._power(fault, 100, share))
            harmful += [(fault, pages)] * (cost > HARMFUL_POINTS)
            culprits.append((found, right))
            rates = (f"{rate:.0%}" for rate in (pages, found, right))
            rows.append((fault, f"{share:.0%}", round(cost), *rates, *(f"{power:.2f}" for power in powers[-1])))
        header = (
            "fault",
            "samples",
            "points lost",
            "pages",
            "any finding",
            "culprit",
            "power",
            "KS softmax",
            "KS inputs",
        )
        table(f"{self.subject.name}: input faults", header, rows)
        found, right = np.sum(culprits, 0)
        self.summary["right culprit for an input fault, of findings"] = f"{right / found:.1%}"
        self.summary["harmful faults that page"] = f"{np.mean([pages for _, pages in harmful]):.0%}"
        varying = [pages for fault, pages in harmful if "stuck" not in fault]
        self.summary["the same, stuck inputs aside"] = f"{np.mean(varying):.0%}"
        for who, power in zip(("sidecar", "KS on softmax", "KS on inputs"), np.mean(powers, 0), strict=True):
            self.summary[f"power on input faults: {who}"] = f"{power:.2f}"


def _count(samples: float) -> str:
    return f"{samples:.0f}" if samples < np.inf else "never"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(BENIGN_WINDOWS))
    parser.add_argument("--effort", type=float, default=1.0, help="scales the number of windows")
    parser.add_argument("--only", choices=["benign", "faults"])
    parser.add_argument("--seed", type=int, default=0)
    cache = Path.home() / ".cache/stability-sidecar/detection"
    parser.add_argument("--cache", type=Path, default=cache, help="observed pools; empty it when the probe changes")
    options = parser.parse_args()
    if unknown := set(options.models) - set(BENIGN_WINDOWS):
        parser.error(f"unknown model: {', '.join(unknown)}")
    torch.set_num_threads(1)
    summaries = {}
    for name in options.models or BENIGN_WINDOWS:
        run = Run(Bench(subjects(options.cache)[name], options.seed), options.effort)
        if options.only != "faults":
            run.benign()
        if options.only != "benign" and run.subject.weights:
            run.calibrate_peers()
            run.faults()
        summaries[name] = run.summary
    measures = dict.fromkeys(measure for summary in summaries.values() for measure in summary)
    table("Summary", ("", *summaries), ((m, *(summary.get(m, "") for summary in summaries.values())) for m in measures))


if __name__ == "__main__":
    main()
