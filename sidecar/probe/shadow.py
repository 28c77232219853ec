"""An eager twin of a model, for a second pass that cannot disturb the first.

It shares the model's parameters, and has its own buffers, flags and attributes.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch.utils import _pytree as pytree

from sidecar.probe.links import SLOT, compiled_call

# With nothing watching, these run as one fused operation that no hook sees, and whose answers differ slightly.
FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


class Unrepeatable(Exception):
    """Running this call a second time could change something outside it. The message says what."""


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper."""
    while "_orig_mod" in module._modules:
        module = module.get_submodule("_orig_mod")
    return module


def _eager_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The plain method, where `forward` itself was compiled."""
    forward: Any = inspect.getattr_static(module, "forward", None)
    if not hasattr(forward, "_torchdynamo_orig_callable") or getattr(forward, "_torchdynamo_disable", False):
        return None
    original = forward._torchdynamo_orig_callable
    return original if "forward" in module.__dict__ else MethodType(original, module)


def is_compiled(module: nn.Module) -> bool:
    return unwrap(module) is not module or compiled_call(module) is not None or _eager_forward(module) is not None


def shadow(model: nn.Module) -> nn.Module:
    twins: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return twin(value)
        if type(value) is MethodType and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, twin(value.__self__))
        if isinstance(value, dict | list | set):
            value = value.copy()
            if isinstance(value, list):
                value[:] = [twin(item) if isinstance(item, nn.Module) else item for item in value]
        return value.detach().clone() if type(value) is Tensor else value

    def twin(module: nn.Module) -> nn.Module:
        module = unwrap(module)
        if isinstance(module, jit.ScriptModule):
            return module
        if id(module) not in twins:
            state = vars(twins.setdefault(id(module), object.__new__(type(module))))
            state.update({key: copy(value) for key, value in list(vars(module).items()) if key != SLOT})
            for group in ("_modules", "_buffers"):
                state[group] = {key: copy(value) for key, value in state[group].items()}
            if forward := _eager_forward(module):
                state["forward"] = copy(forward)
            if isinstance(module, nn.DataParallel):
                state["device_ids"] = module.device_ids[:1]
        return twins[id(module)]

    with torch.inference_mode(False):
        return twin(model)


def draws_in_training(module: nn.Module) -> bool:
    """Whether one of torch's own layers will draw random numbers out of any hook's sight."""
    dropout = getattr(module, "dropout", 0) if isinstance(module, nn.MultiheadAttention | nn.RNNBase) else 0
    return module.training and (bool(dropout) or isinstance(module, nn.RReLU | jit.ScriptModule))


def copy_arguments(arguments: Any) -> Any:
    """Copies that the model may change, and that the caller cannot."""

    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        if value is None or isinstance(value, int | float | str | bytes | torch.dtype | torch.device):
            return value
        raise Unrepeatable(f"it is called with a {type(value).__name__}, which a second pass could change")

    return pytree.tree_map(copy, arguments)
