"""Sentence-transformers models: a transformer, then the pooling and the layers that modules.json lists."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.utils import cached_file

from sidecar.errors import ModelError
from sidecar.loading.weights import load_weights

# In the order in which sentence-transformers joins them.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Repository:
    """A model's files, in a folder or on the hub."""

    def __init__(self, name: str) -> None:
        self.name = name

    def file(self, folder: str, name: str) -> Path | None:
        found = cached_file(self.name, name, subfolder=folder, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def json(self, folder: str, name: str) -> Any:
        file = self.file(folder, name)
        return json.loads(file.read_bytes()) if file else {}


@dataclass(frozen=True)
class SentenceSettings:
    folder: str
    max_length: int | None
    lower: bool
    prompt: str
    width: int | None
    """Where the embedding is cut short, if it is."""
    modes: tuple[str, ...]
    after: tuple[tuple[str, str], ...]
    """The kind and the folder of each step that follows the pooling."""

    @classmethod
    def read(cls, repository: Repository) -> Self | None:
        listing = repository.json("", "modules.json")
        steps = [(step["type"].rpartition(".")[2], step["path"]) for step in listing]
        if len(steps) < 2:
            return None
        if [kind for kind, _ in steps[:2]] != ["Transformer", "Pooling"]:
            raise _unsupported(repository, " then ".join(kind for kind, _ in steps))
        own, pooling = (
            repository.json(steps[0][1], "sentence_bert_config.json"),
            repository.json(steps[1][1], "config.json"),
        )
        modes = pooling.get("pooling_mode") or [mode for key, mode in _MODES.items() if pooling.get(key)]
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        if not modes or not set(modes) <= set(_MODES.values()):
            raise _unsupported(repository, f"the pooling {list(modes)}")
        general = repository.json("", "config_sentence_transformers.json")
        prompt = general.get("prompts", {}).get(general.get("default_prompt_name"), "")
        if prompt and not pooling.get("include_prompt", True):
            raise _unsupported(repository, "a default prompt that is left out of the pooling")
        return cls(
            folder=steps[0][1],
            max_length=own.get("max_seq_length"),
            lower=own.get("do_lower_case", False),
            prompt=prompt,
            width=general.get("truncate_dim"),
            modes=modes,
            after=tuple(steps[2:]),
        )

    def prepare(self, text: str) -> str:
        return (self.prompt + text).lower() if self.lower else self.prompt + text


class SentenceEncoder(nn.Module):
    """Tokens -> one embedding for each text. The transformer's layers and weights keep their own names."""

    main_input_name = "input_ids"

    def __init__(self, transformer: Any, settings: SentenceSettings, repository: Repository) -> None:
        super().__init__()
        self.config, self.modes, self.width = transformer.config, settings.modes, settings.width
        self.takes_types = "token_type_ids" in inspect.signature(transformer.forward).parameters
        # Sharing its children, instead of holding it as one, keeps a prefix off every name.
        self._modules, self._parameters = transformer._modules, transformer._parameters
        self._buffers = transformer._buffers
        self._non_persistent_buffers_set = transformer._non_persistent_buffers_set
        vars(self)["transformer"] = transformer
        self.after_pooling = nn.Sequential(*(_step(repository, kind, folder) for kind, folder in settings.after))

    def train(self, mode: bool = True) -> Self:
        vars(self)["transformer"].training = mode
        return super().train(mode)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {"token_type_ids": token_type_ids} if self.takes_types else {}
        tokens = vars(self)["transformer"](input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        pooled = torch.cat([pool(tokens, mask, mode) for mode in self.modes], dim=1)
        return self.after_pooling(pooled)[:, : self.width]


def pool(tokens: Tensor, mask: Tensor, mode: str) -> Tensor:
    """[rows, positions, width] and [rows, positions] -> [rows, width]."""
    kept = (mask != 0)[..., None]
    ranks = kept.cumsum(1) * kept  # 1, 2, 3... over the real tokens, whichever side is padded.
    if mode in ("cls", "lasttoken"):
        chosen = (ranks == 1 if mode == "cls" else ranks).long().argmax(1, keepdim=True)
        return tokens.take_along_dim(chosen, 1)[:, 0]
    if mode == "max":
        return tokens.masked_fill(~kept, torch.finfo(tokens.dtype).min).amax(1)
    # Sums over hundreds of tokens would overflow float16.
    weights = (ranks if mode == "weightedmean" else kept).to(torch.promote_types(tokens.dtype, torch.float32))
    total = weights.sum(1).clamp(min=1)
    return ((tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)).to(tokens.dtype)


class Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings, dim=1)


def _step(repository: Repository, kind: str, folder: str) -> nn.Module:
    if kind == "Normalize":
        return Normalize()
    if kind == "Dropout":
        return nn.Identity()
    if kind not in ("Dense", "LayerNorm"):
        raise _unsupported(repository, f"a step {kind}")
    config, step = repository.json(folder, "config.json"), nn.Sequential()
    if kind == "LayerNorm":
        step.norm = nn.LayerNorm(config["dimension"])
    else:
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn.") or config.get("use_residual"):
            raise _unsupported(repository, f"a Dense step with {activation} or a residual")
        step.linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        step.activation = getattr(nn, activation.rpartition(".")[2])()
    weights = repository.file(folder, "model.safetensors") or repository.file(folder, "pytorch_model.bin")
    if weights is None:
        raise ModelError(f"{repository.name} lacks the weights of {folder}")
    load_weights(step, weights)
    return step


def _unsupported(repository: Repository, what: str) -> ModelError:
    return ModelError(f"{repository.name} uses {what}, which is not supported; build the model in a file.py:NAME")
