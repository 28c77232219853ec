import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

# In a process of its own, since this one may have made the kernels for the interpreter.
BUILD = """
import sys, torch
from triton.backends.compiler import GPUTarget
from sidecar.kernels import View, cuda

last = torch.empty(4, 128, 768).transpose(1, 2)
short, long = torch.empty(4, 64, 49), torch.empty(4, 8, 4096)
cases = [(last, torch.bfloat16, True), (short, torch.float16, False), (long, torch.float32, False)]
variants = [cuda.plan_launch(View.of(x), dtype, masked, True, True).variant for x, dtype, masked in cases]
for variant in (*variants, cuda._ALARMS[torch.float32]):
    code = cuda.compile_variant(variant, GPUTarget("cuda", int(sys.argv[1]), 32)).asm
    print(len(code["cubin"]) > 0, f".target sm_{sys.argv[1]}" in code["ptx"], "ld.global.v4" in code["ptx"])
"""


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_the_kernels_compile_with_vector_loads_where_aligned(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-c", BUILD, architecture], env=environment, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == ["True True True", "True True False"] * 2, result.stderr
