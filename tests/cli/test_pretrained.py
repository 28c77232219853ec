"""Hugging Face models go through baseline, serve and check with no adapter code."""

import copy
import json
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from sidecar.loading import load_data, load_model
from sidecar.serving.server import Server
from sidecar.serving.settings import Settings
from tests.commands import sidecar
from tests.pretrained import NAMES, save_tiny, write_data
from tests.servers import Client

PRETRAINED_IN_CI = "sentence"


def float64_layers(model, batch):
    """Each Linear and Conv of a float64 copy: its mean, std, min and max without the padding, and its channels."""
    twin, found, calls = copy.deepcopy(model).double(), {}, defaultdict(int)
    mask = batch.kwargs.get("attention_mask")

    def record(module, _, output):
        calls[module] += 1
        assert calls[module] == 1
        values = output[mask.bool()] if mask is not None and output.ndim == 3 else output
        stats = {"mean": values.mean(), "std": values.std(correction=0), "min": values.min(), "max": values.max()}
        channels = output.shape[1 if isinstance(module, nn.Conv2d) else -1]
        found[names[module]] = {name: value.item() for name, value in stats.items()} | {"channels": channels}

    names = {
        module: name for name, module in twin.named_modules() if isinstance(module, nn.Linear | nn.Conv2d | Conv1D)
    }
    for module in names:
        module.register_forward_hook(record)
    twin(*batch.args, **{name: x.double() if x.is_floating_point() else x for name, x in batch.kwargs.items()})
    assert len(found) == len(names)
    return found


def assert_matches(report, expected):
    layers = {layer["name"]: layer for layer in report["layers"]}
    for name, wanted in expected.items():
        layer = layers[name]
        assert layer["channels"] == wanted["channels"], name
        assert layer["std"] == pytest.approx(wanted["std"], rel=1e-3), name
        for stat in ("mean", "min", "max"):
            assert layer[stat] == pytest.approx(wanted[stat], rel=1e-3, abs=1e-4 * wanted["std"]), (name, stat)


def raw_request(data):
    """The rows of DATA, as the BYTES inputs that a client would send."""
    if data.is_dir():
        columns = {"image": [file.read_bytes() for file in sorted(data.iterdir())]}
    else:
        lines = data.read_text().splitlines()
        rows = [json.loads(line) if data.suffix == ".jsonl" else {"text": line} for line in lines]
        columns = {name: [row[name].encode() for row in rows] for name in rows[0]}
    return {name: np.array(items, object) for name, items in columns.items()}


@torch.no_grad()
def go_through(kind, spec, folder, rows):
    baseline, few = folder / "baseline.safetensors", write_data(kind, folder, 4, seed=2)
    common = (spec, "--device", "cpu", "--batch-size", 16, "--data")
    recorded = sidecar("baseline", *common, write_data(kind, folder, rows), "--output", baseline)
    assert recorded.status == 0 and "warning" not in recorded.out, recorded
    checked = sidecar("check", *common, write_data(kind, folder, 160, seed=1), "--baseline", baseline, "--json")
    assert (checked.status, checked.json["status"], checked.json["findings"]) == (0, "ok", [])
    assert (checked.json["entropy"] is None) == (kind == "sentence")

    loaded = load_model(spec, device="cpu")
    (batch,) = load_data(few, loaded)
    expected, unwatched = float64_layers(loaded.module, batch), loaded.module(*batch.args, **batch.kwargs)
    answer = {"output": unwatched.numpy()} if kind == "sentence" else {"logits": unwatched.logits.numpy()}
    assert_matches(sidecar("check", *common, few, "--baseline", baseline, "--json").json, expected)

    with Server(Settings(grpc_port=0, http_port=0)) as server:
        server.load(loaded, baseline=baseline, sample_rate=1.0)
        with closing(Client(loaded.name, server.grpc_address, server.http_url)) as client:
            np.testing.assert_equal(client.infer(**raw_request(few)), answer)
            assert_matches(server.monitor.report().to_dict(), expected)
            tensors = {name: x.numpy() for name, x in loaded.encode(raw_request(few)).items()}
            np.testing.assert_equal(client.infer(**tensors), answer)
            report = server.monitor.report()
            assert (report.samples, report.weights_match, report.monitor_errors) == (8, True, 0)


@pytest.mark.parametrize("kind", NAMES)
def test_a_tiny_random_model(tmp_path, kind):
    go_through(kind, save_tiny(kind, tmp_path / kind), tmp_path, rows=256)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == PRETRAINED_IN_CI else pytest.mark.slow) for kind in NAMES]
)
def test_a_pretrained_model(tmp_path, kind):
    go_through(kind, f"hf:{NAMES[kind]}", tmp_path, rows=128)
