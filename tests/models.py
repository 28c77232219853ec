"""Small seeded models that many tests share. Each also works as a MODEL: `tests.models:tanh_net`."""

from collections import OrderedDict

import torch
from torch import nn


def tanh_net(weight_std=0.1, depth=10, width=64):
    """Blocks of Linear + Tanh with zero bias, whose layers are `blocks.N.fc` and `blocks.N.act`."""
    generator = torch.Generator().manual_seed(0)
    blocks = [nn.Sequential(OrderedDict(fc=nn.Linear(width, width), act=nn.Tanh())) for _ in range(depth)]
    for block in blocks:
        nn.init.normal_(block.fc.weight, std=weight_std, generator=generator)
        nn.init.zeros_(block.fc.bias)
    return nn.Sequential(OrderedDict(blocks=nn.Sequential(*blocks))).eval()


def normal_rows(rows, width=64, seed=1):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
