"""What the benchmarks of the kernel and the monitor share."""

import platform
import statistics
from pathlib import Path
from time import perf_counter

import torch


def seconds(function, calls):
    """Seconds for each of `calls` calls."""
    started = perf_counter()
    for _ in range(calls):
        function()
    return (perf_counter() - started) / calls


def in_turn(functions, rounds=9, round_seconds=0.02):
    """The median time of each function. They take turns, so that a change in the machine's speed hits all alike."""
    calls = [max(1, int(round_seconds / min(seconds(f, 1) for _ in range(3)))) for f in functions]
    times = [[seconds(f, n) for f, n in zip(functions, calls, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def hardware(device):
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    return f"{name}, {torch.get_num_threads()} thread, torch {torch.__version__}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))


def plain_statistics(y, flat):
    """The monitor's statistics as one would write them in torch: y is [samples, channels, ...]."""
    y = y.detach().float()
    rest = tuple(range(1, y.dim()))
    others = (0, *rest[1:])
    results = [*torch.var_mean(y, rest, correction=0), (~y.isfinite()).sum(rest), y.amin(others), y.amax(others)]
    if flat:
        in_flat = (y <= flat[0]) | (y >= flat[1])
        results += [in_flat.sum(rest), (~in_flat).reshape(*y.shape[:2], -1).any(2).sum(0)]
    return results
