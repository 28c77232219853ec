"""The check that every output gets: does it hold a NaN or an infinity?"""

import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sidecar.kernels import cpu
from sidecar.kernels.contract import DTYPES

_FLOORS = {dtype: torch.finfo(dtype).min for dtype in DTYPES}


def bad_values(x: Tensor, maskable: bool) -> Tensor:
    """Where x is not finite. If it is `maskable`, -inf is allowed."""
    return ~(x < math.inf) if maskable else ~x.isfinite()


def any_bad(x: Tensor, maskable: bool) -> bool:
    """For a contiguous tensor. Waits for its device."""
    if x.is_cpu and (kernels := cpu.compiler.get(x.dtype)):
        return kernels.any_bad(0, x.data_ptr(), x.numel(), -math.inf if maskable else _FLOORS[x.dtype])
    return bool(bad_values(x, maskable).any())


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
