"""The fused kernels against a bare sum (CPU) or a copy (CUDA), and against the same statistics in plain torch.

python benchmarks/kernel.py [--device cuda]
"""

import argparse
import math

import torch
from timing import hardware, header, in_turn, plain_statistics, row

from sidecar.kernels import View, new_sheet

RELU = (0.0, math.inf)
SHAPES = {
    "cpu": [(8, 64, 56, 56), (8, 1024, 14, 14), (8, 2048, 7, 7), (3, 100, 37, 41), (1024, 768), (8, 128, 768)],
    "cuda": [
        (256, 64, 112, 112),
        (256, 256, 56, 56),
        (256, 1024, 14, 14),
        (1024, 2048, 7, 7),
        (2, 64, 1024, 1024),
        (131072, 768),
        (256, 197, 768),
        (64, 512, 3072),
        (16, 256, 50257),
    ],
}


def cases(device):
    """Each as a label, and a tensor whose channels are on axis 1."""
    for shape in SHAPES[device]:
        for dtype in (torch.float32, torch.bfloat16):
            x = torch.randn(shape, device=device, dtype=dtype).relu_()
            label = "x".join(map(str, shape)), str(dtype).removeprefix("torch.")
            if len(shape) == 4:
                yield *label, "first", x
                yield *label, "last", x.contiguous(memory_format=torch.channels_last)
            else:
                yield *label, "last", x.movedim(-1, 1)


def measure(x, device, plain=True):
    """Seconds for the kernel, for its yardstick, and for plain torch."""
    cube = x.flatten(2) if x.dim() > 2 else x[..., None]
    sheet, view = new_sheet(x.device, len(x), 1, x.shape[1], wait=True), View.of(cube)
    target = torch.empty_like(x)

    def fused():
        if device == "cuda":
            # As in a real call: a program skips the atomics that would change nothing, so they must start fresh.
            sheet.channels.copy_(empty)
        sheet.add(0, 0, cube, view, None, RELU)

    empty = torch.as_tensor(sheet.channels).clone()
    yardstick = (lambda: target.copy_(x)) if device == "cuda" else x.sum
    return in_turn([fused, yardstick, *[lambda: plain_statistics(x, RELU)] * plain], device, 5, 0.01)


def main(device):
    print(hardware(device), "\n")
    yardstick = "of copy bandwidth" if device == "cuda" else "times `sum()`"
    header("shape", "dtype", "channels", "kernel, µs", yardstick, "times faster than plain torch")
    for *label, x in cases(device):
        fused, bare, plain = measure(x, device)
        # A copy moves each byte twice.
        ratio = f"{bare / 2 / fused:.0%}" if device == "cuda" else f"{fused / bare:.1f}"
        row(*label, f"{fused * 1e6:.0f}", ratio, f"{plain / fused:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    torch.set_num_threads(1)
    main(parser.parse_args().device)
