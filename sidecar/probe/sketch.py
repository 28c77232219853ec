"""A few numbers per sample that say where a tensor points, which its mean and std do not."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

WIDTH = 32
_LONGEST = 4096
_GRID = 4


def sketch(name: str, x: Tensor) -> Tensor | None:
    """[samples, ...] -> [samples, k] in float32, with k at most WIDTH. Baselines store these: never change one."""
    # Rank 3 is usually a sequence, whose padding is unknown here.
    if x.ndim not in (2, 4) or x.numel() == 0:
        return None
    with torch.autocast(x.device.type, enabled=False):
        if x.ndim == 4 and name.startswith("input:"):
            x = functional.adaptive_avg_pool2d(x.float(), _GRID).flatten(1)
        elif x.ndim == 4:
            x = x.mean((2, 3), dtype=torch.float32)
        stride = -(-x.shape[1] // _LONGEST)
        # Also the copy that keeps a later in-place operation away from the result.
        x = x[:, ::stride].float().nan_to_num(0.0, 0.0, 0.0)
        width = x.shape[1]
        return x if width <= WIDTH else x @ _signs(x.device)[:width] * width**-0.5


@lru_cache(maxsize=16)
def _signs(device: torch.device) -> Tensor:
    """[_LONGEST, WIDTH] of +1 and -1. An integer hash is the same on every device and in every torch."""
    with torch.inference_mode(False):
        bits = torch.arange(1, _LONGEST * WIDTH + 1, device=device)
        for _ in range(3):
            bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
        return ((bits >> 31) * 2 - 1).float().view(_LONGEST, WIDTH)
