"""The check that every output gets: does it hold a NaN or an infinity?"""

import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sidecar.kernels import cpu


def bad_values(x: Tensor, maskable: bool) -> Tensor:
    """Where x is not finite. If it is `maskable`, -inf is allowed."""
    return ~(x < math.inf) if maskable else ~x.isfinite()


def plainly_finite(x: Tensor) -> bool:
    """The usual case, in a microsecond: a dense CPU tensor, whose kernel is ready, with only finite values."""
    kernels = cpu.compiler.ready.get(x.dtype)
    if kernels is None or not (x.is_cpu and x.layout is torch.strided and x.is_contiguous()):
        return False
    try:
        return not kernels.any_bad(0, x.data_ptr(), x.numel())
    except RuntimeError:  # it has no memory of its own, as under vmap
        return False


def count_bad(x: Tensor, maskable: bool) -> int:
    """Waits for the tensor's device."""
    if x.is_cpu:
        cpu.compiler.get(x.dtype)
    return 0 if plainly_finite(x) else int(bad_values(x, maskable).sum())


class Alarm:
    """For CUDA: the device writes the number of a call with a bad output into host memory, so nobody waits."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._cell = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self.latest = self._cell.numpy().data
        """Holds one number: that of the latest bad call, or 0."""
        self._fused: Any = import_module("sidecar.kernels.cuda") if find_spec("triton") else None
        self._on_device: dict[torch.device, Tensor] = {}

    def check(self, x: Tensor, maskable: bool, call: int) -> None:
        if self._fused is None or not self._fused.sound_alarm(x, maskable, call, self._cell):
            latest = self._on_device.get(x.device)
            latest = x.new_zeros(1, dtype=torch.int64) if latest is None else latest
            self._on_device[x.device] = latest = latest.masked_fill(bad_values(x, maskable).any(), call)
            self._cell.copy_(latest, non_blocking=True)
