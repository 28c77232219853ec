"""The monitor's fixed costs: a scrape, its memory, the first call and `--help`. Linux only.

python benchmarks/footprint.py [--batches 1000000]
"""

import argparse
import ctypes
import gc
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import torch
from prometheus_client import CollectorRegistry, generate_latest
from timing import hardware, header, in_turn, row
from torch import nn

import sidecar
from sidecar.metrics import exposition

FIRST_CALL = """
import time, torch, sidecar.monitor
model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()), torch.randn(8, 64)
model(x)
start = time.perf_counter()
monitor = sidecar.watch(model)
ready = time.perf_counter()
model(x)
print(ready - start, time.perf_counter() - ready)
assert monitor.report().samples == 8
"""


def stack(layers, width):
    return nn.Sequential(*(m for _ in range(layers // 2) for m in (nn.Linear(width, width), nn.Tanh()))).eval()


def resident_mb():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def large_model(width=768):
    model, registry = stack(512, width), CollectorRegistry()
    for layer in model[::2]:
        nn.init.orthogonal_(layer.weight, 1.1) if layer is model[0] else setattr(layer, "weight", model[0].weight)
    content = sidecar.Baseline.record(model, torch.randn(512, width).split(64)).to_bytes()
    before = resident_mb()
    with sidecar.watch(model, sidecar.Baseline.from_bytes(content), sample_rate=1, window=1, registry=registry):
        for _ in range(80):
            model(torch.randn(32, width))
            exposition(registry)
        row(
            f"memory, 512 layers of {width} channels, with a baseline and full windows",
            f"{resident_mb() - before:.0f} MB",
        )
        ours, generic = in_turn([lambda: exposition(registry), lambda: generate_latest(registry)])
        row("a scrape of 512 layers, from `sidecar serve`", f"{ours * 1e3:.0f} ms")
        row("the same through prometheus-client's own `generate_latest`", f"{generic * 1e3:.0f} ms")


def many_batches(batches):
    model, marks = stack(4, 64), []
    baseline = sidecar.Baseline.record(model, [torch.randn(2000, 64)])
    with sidecar.watch(model, baseline, sample_rate=1, window=0.5, registry=None) as monitor:
        for _ in range(10):
            for _ in range(batches // 10):
                model(torch.randn(1, 64))
            monitor.report()
            marks.append(resident_mb())
    row(f"growth from {batches // 5:,} to {batches:,} observed batches", f"{marks[-1] - marks[1]:+.1f} MB")


def start_up():
    # No locator finds a place for numba's cache, as when every folder is read-only.
    uncached = {"NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    for label, extra in (("a cached kernel", {}), ("no cache", uncached)):
        output = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=os.environ | extra)
        start, first = map(float, output.split())
        row(f"`watch()`, then the first call, with {label}", f"{start:.1f} s, then {first * 1e3:.1f} ms")
    times = []
    for _ in range(9):
        started = perf_counter()
        subprocess.run([sys.executable, "-m", "sidecar", "--help"], check=True, capture_output=True)
        times.append(perf_counter() - started)
    row("`sidecar --help`", f"{statistics.median(times):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1_000_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware("cpu"), "\n")
    header("measure", "result")
    start_up()
    with torch.no_grad():
        large_model()
        many_batches(options.batches)
