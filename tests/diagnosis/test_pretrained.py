"""Pretrained models on natural data: quiet when healthy, and a planted fault comes first.

The photographs are those in the folder $PHOTOS, or else the samples that scikit-image ships.
"""

import os
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from PIL import Image

import sidecar
from benchmarks.diagnosis import FORTUNES, sentences
from sidecar.loading import load_data, load_model
from tests.commands import sidecar as command
from tests.pretrained import NAMES, save_tiny, write_data
from tests.programs import missing

PHOTOS = "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png grass.png brick.png"
STAGES, LAYERS = "resnet.encoder.stages", "distilbert.transformer.layer"
FAULTS = {
    "resnet": [
        ("resnet.embedder.embedder.convolution", "weight", 8),
        (f"{STAGES}.1.layers.2.layer.1.convolution", "weight", 8),
        (f"{STAGES}.3.layers.1.layer.2.convolution", "weight", 1 / 8),
        (f"{STAGES}.2.layers.3.layer.0.normalization", "running_var", 1 / 64),
        (f"{STAGES}.2.layers.1.layer.1.normalization", "weight", 8),
    ],
    "distilbert": [
        (f"{LAYERS}.3.ffn.lin1", "weight", 8),
        (f"{LAYERS}.0.ffn.lin2", "weight", 8),
        (f"{LAYERS}.2.attention.q_lin", "weight", 8),
        (f"{LAYERS}.5.attention.v_lin", "weight", 1 / 8),
        (f"{LAYERS}.1.output_layer_norm", "weight", 8),
        ("pre_classifier", "weight", 8),
    ],
    "gpt2": [
        ("transformer.h.3.mlp.c_fc", "weight", 8),
        ("transformer.h.1.attn.c_proj", "weight", 8),
        ("transformer.h.4.attn.c_attn", "weight", 8),
        ("transformer.h.2.ln_2", "weight", 8),
        ("transformer.h.5.mlp.c_proj", "weight", torch.nan),
    ],
}


def write_photos(folder):
    if given := os.environ.get("PHOTOS"):
        files = sorted(Path(given).iterdir())
    elif spec := find_spec("skimage"):
        files = [Path(spec.origin).parent / "data" / name for name in PHOTOS.split()]
    else:
        pytest.skip("set PHOTOS to a folder of photographs, or install scikit-image")
    chance = random.Random(0)
    for number in range(18):
        image = Image.open(files[number % len(files)]).convert("RGB")
        side = int(min(image.size) * chance.uniform(0.6, 1))
        left, top = (chance.randint(0, length - side) for length in image.size)
        image.crop((left, top, left + side, top + side)).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def subject(request, tmp_path_factory):
    folder, loaded = tmp_path_factory.mktemp("data"), load_model(f"hf:{NAMES[request.param]}")
    if request.param == "resnet":
        return loaded.module, list(load_data(write_photos(folder), loaded))
    if not FORTUNES.exists():
        missing("Debian's fortunes")
    (folder / "text.txt").write_text("\n".join(sentences(24)))
    return loaded.module, list(load_data(folder / "text.txt", loaded))


def cases():
    for kind, faults in FAULTS.items():
        yield pytest.param(kind, None, id=f"{kind}-healthy")
        yield from (pytest.param(kind, fault, id=".".join(fault[:2])) for fault in faults)


@pytest.mark.slow
@pytest.mark.parametrize(("subject", "fault"), list(cases()), indirect=["subject"])
def test_pretrained(subject, fault):
    model, batches = subject
    if fault is None:
        found = sidecar.diagnose(model, batches)
        print([(finding.kind, finding.layer) for finding in found.findings])
        assert found.status in ("ok", "warning")
        assert len(found.findings) <= 3
        assert found.noise and found.jacobian
        return
    layer, name, factor = fault
    values = getattr(model.get_submodule(layer), name).data
    saved = values.clone()
    try:
        values *= factor
        findings = sidecar.diagnose(model, batches).findings
    finally:
        values.copy_(saved)
    print([(finding.severity, finding.kind, finding.layer) for finding in findings])
    assert findings[0].layer == layer


@pytest.mark.parametrize(("kind", "blocks", "style"), [("distilbert", 4, "post-norm"), ("gpt2", 4, "pre-norm")])
def test_padding_changes_no_measure(tmp_path, kind, blocks, style):
    model, data = save_tiny(kind, tmp_path / "model"), write_data(kind, tmp_path, 3)

    alone, padded = (command("diagnose", model, "--data", data, "--json", "--batch-size", size).json for size in (1, 3))

    assert [block["style"] for block in padded["residuals"]] == [style] * blocks
    for group, measure in (("residuals", "branch_ratio"), ("attention", "entropy"), ("attention", "score_std")):
        values = [[each[measure] for each in found[group]] for found in (alone, padded)]
        assert values[0] and values[0] == pytest.approx(values[1], rel=1e-3)
