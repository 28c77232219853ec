"""Runs every CUDA test and benchmark from a checkout: offline, with nothing installed.

python3 benchmarks/cuda.py
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main():
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    tests = [*sorted(map(str, ROOT.glob("tests/*/test_cuda.py"))), "tests/kernels/test_contract.py"]
    commands = [
        ["-c", "import torch; torch.cuda.is_available() or exit('torch sees no CUDA device')"],
        ["-m", "pytest", "-q", "--tb=short", "-rs", "-p", "no:cacheprovider", *tests],
        ["benchmarks/kernel.py", "--device", "cuda"],
        ["benchmarks/overhead.py", "--device", "cuda", "--seconds", "3"],
    ]
    failed = False
    for number, command in enumerate(commands):
        failed |= subprocess.run([sys.executable, *command], cwd=ROOT, env=environment).returncode != 0
        if failed and number == 0:
            break
    sys.exit(failed)


if __name__ == "__main__":
    main()
