"""Runs every CUDA test and benchmark from a checkout: offline, with nothing installed.

python3 benchmarks/cuda.py
"""

import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PYTEST = "-m", "pytest", "-q", "--tb=short", "-rs", "-p", "no:cacheprovider"


def compile_one(job):
    from sidecar.kernels import cuda, tiling

    target, name, dtype, masked, bounds = job
    cuda.compile_variant(cuda.Variant("reduce", dtype, tiling.make_form(name, dtype.itemsize, masked, bounds)), target)


def compile_all():
    """Every variant of the kernel, on all cores, so that the later steps find them in Triton's cache."""
    from triton.runtime import driver

    from sidecar.kernels.tiling import TILES

    dtypes = torch.float32, torch.float16, torch.bfloat16
    jobs = list(itertools.product([driver.active.get_current_target()], TILES, dtypes, (False, True), range(3)))
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(compile_one, jobs, 1)
    print(f"Compiled all {len(jobs)} variants of the kernel.", flush=True)


def python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, **options)


def main():
    started = time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    sys.path.insert(0, str(ROOT))
    compile_all()
    files = [*sorted(ROOT.glob("tests/*/test_cuda.py")), ROOT / "tests/kernels/test_contract.py"]
    with ThreadPoolExecutor(len(files)) as threads:
        results = list(threads.map(partial(python, *PYTEST, capture_output=True, text=True), files))
    for file, result in zip(files, results, strict=True):
        print(file.relative_to(ROOT), result.stdout + result.stderr, sep="\n", flush=True)
    results.append(python("benchmarks/kernel.py", "--device", "cuda"))
    results.append(python("benchmarks/overhead.py", "--device", "cuda", "--seconds", "2"))
    print(f"\nFinished in {time.monotonic() - started:.0f} s.")
    sys.exit(any(result.returncode for result in results))


if __name__ == "__main__":
    main()
