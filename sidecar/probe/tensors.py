"""Finding the tensor in what a layer returns, in a form that the kernels can read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sidecar.kernels.contract import DTYPES


def main_tensor(value: Any) -> Tensor | None:
    """The first floating tensor in an output, at any depth."""
    if isinstance(value, Tensor):
        return value if value.is_floating_point() or value.is_quantized else None
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key != "loss"]
    if isinstance(value, list | tuple):
        for item in value:
            if (tensor := main_tensor(item)) is not None:
                return tensor
    return None


def replace_tensor(value: Any, old: Tensor, new: Tensor) -> Any:
    if value is old:
        return new
    return torch.utils._pytree.tree_map(lambda item: new if item is old else item, value)


def readable(tensor: Tensor) -> Tensor | None:
    """The same values as a plain strided tensor of a dtype that the kernels take; None if it holds none to read."""
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1, part.shape[-1]) for part in tensor.unbind()])
    if type(tensor) not in (Tensor, nn.Parameter):
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_meta or tensor.is_complex() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is not torch.strided:
        return tensor.detach().to_dense() if tensor.is_mkldnn else None
    return tensor if tensor.dtype in DTYPES else tensor.detach().float()
