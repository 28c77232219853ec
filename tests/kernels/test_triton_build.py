import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

# In a process of its own, since this one may have made the kernels for the interpreter.
BUILD = """
import json, sys, torch
from triton.backends.compiler import GPUTarget
from sidecar.kernels import View, cuda, tiling

def build(variant):
    code = cuda.compile_variant(variant, GPUTarget("cuda", int(sys.argv[1]), 32)).asm
    assert code["cubin"] and f".target sm_{sys.argv[1]}" in code["ptx"]
    return code["ptx"]

found = {}
for x, dtype, masked in [
    (torch.empty(4, 1001, 1), torch.float32, False),
    (torch.empty(4, 128, 50257).transpose(1, 2), torch.bfloat16, True),
    (torch.empty(4, 64, 49), torch.float16, False),
    (torch.empty(4, 3, 4097), torch.bfloat16, False),
    (torch.empty(4, 99, 3).transpose(1, 2), torch.float32, True),
]:
    launch = tiling.plan_launch(View.of(x), dtype.itemsize, masked, (0.0, 6.0), False)
    ptx = build(cuda.Variant("reduce", dtype, launch.form))
    found[tiling.choose_tile(View.of(x))] = "ld.global.v4" in ptx, ptx.count("shfl.sync")
build(cuda._ALARMS[torch.float32])
print(json.dumps(found))
"""


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_the_kernels_compile_with_vector_loads_even_for_odd_rows(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-c", BUILD, architecture], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert {name for name, (vectors, _) in found.items() if vectors} == {"features", "last", "short", "long"}
    # A tile dealt to the threads in another way than the kernel expects is right, but takes 900 shuffles or more.
    assert max(shuffles for _, shuffles in found.values()) < 500, found
