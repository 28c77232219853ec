"""A pool is a set of samples that went through the probe once. Windows of traffic are drawn from pools."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from sidecar.probe import Probe, Selection
from sidecar.records import Layer, Layout, Observation
from sidecar.records.observation import FIRED, HIGH, LOW

BATCH = 16


@dataclass
class Pool:
    layout: Layout
    arrays: dict[str, np.ndarray]
    """All are [samples, ...], except `channels`, which is [batches, 3, slots]."""

    def __len__(self) -> int:
        return len(self.arrays["keys"])

    def observation(self, chosen: np.ndarray, keys: np.ndarray | None = None) -> Observation:
        """The chosen samples as one batch. Channels are known by batch only, so they come from as few batches as
        could hold the distinct samples: fewer channels vary than really would, which favours false findings."""
        arrays = self.arrays
        distinct = chosen[np.sort(np.unique(chosen, return_index=True)[1])]
        batches = list(dict.fromkeys((distinct // BATCH).tolist()))[: min(8, -(-len(distinct) // BATCH))]
        parts = arrays["channels"][batches]
        channels = np.empty(parts.shape[1:])
        channels[LOW], channels[HIGH] = parts[:, LOW].min(0), parts[:, HIGH].max(0)
        channels[FIRED] = parts[:, FIRED].sum(0) * (len(chosen) / (BATCH * len(batches)))
        picked = {name: arrays[name][chosen] for name in ("lengths", "entropy", "predicted") if name in arrays}
        return Observation(
            self.layout,
            arrays["sums"][chosen].transpose(1, 0, 2).astype(np.float64, order="C"),
            channels,
            arrays["keys"][chosen] if keys is None else keys,
            classes=max(2, arrays["logits"].shape[1]),
            sketches={name[7:]: array[chosen] for name, array in arrays.items() if name.startswith("sketch/")},
            **picked,
        )

    def beside(self, other: "Pool") -> "Pool":
        """With the other's Layout object if they are equal, as one probe would give."""
        return replace(self, layout=other.layout) if self.layout.layers == other.layout.layers else self


def observe(model: torch.nn.Module, calls: Iterable[dict[str, torch.Tensor]], **extra: np.ndarray) -> Pool:
    probe, observations, logits = Probe(model, Selection()), [], []
    for call in calls:
        with torch.no_grad():
            output, observation = probe.observe((), call)
        observation.channels = observation.channels.astype(np.float32)
        observations.append(observation)
        logits.append(getattr(output, "logits", output).float().numpy())
    channels = np.stack([each.channels for each in observations])
    # Batches of one are regrouped.
    grouped = channels.reshape(-1, BATCH // observations[0].samples, *channels.shape[1:])
    channels = np.stack([grouped[:, :, LOW].min(1), grouped[:, :, HIGH].max(1), grouped[:, :, FIRED].sum(1)], 1)
    arrays = {
        "sums": np.concatenate([each.sums.transpose(1, 0, 2) for each in observations], dtype=np.float32),
        "channels": channels,
        "logits": np.concatenate(logits),
    }
    last = observations[-1]
    for name in ("keys", "lengths", "entropy", "predicted"):
        if getattr(last, name) is not None:
            arrays[name] = np.concatenate([getattr(each, name) for each in observations])
    for name in last.sketches:
        arrays[f"sketch/{name}"] = np.concatenate([each.sketches[name] for each in observations])
    return Pool(last.layout, arrays | extra)


def cached(path: Path, make: Callable[[], Pool]) -> Pool:
    if not path.exists():
        pool = make()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part.npz")
        np.savez(draft, layers=json.dumps([asdict(layer) for layer in pool.layout.layers]), **pool.arrays)
        draft.replace(path)
    with np.load(path) as file:
        arrays = dict(file)
    layers = [
        Layer(**row | {"flat": row["flat"] and tuple(row["flat"])}) for row in json.loads(str(arrays.pop("layers")))
    ]
    return Pool(Layout(layers), arrays)
