"""Tiny random models of many families: right values, right channels, the same answers and no false finding."""

from collections import Counter

import pytest
import torch
import transformers as hf
from torch import nn

import sidecar
from sidecar.probe.tensors import main_tensor
from tests.watching import assert_statistics, layers_of, watch

TEXT = {"vocab_size": 99, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 40}
BOTH_SIDES = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 40}.items()
}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def pictures(rows):
    return {"pixel_values": torch.randn(rows, 3, 32, 32)}


def tokens(rows):
    return {"input_ids": torch.randint(3, 99, (rows, 9)), "attention_mask": torch.ones(rows, 9, dtype=torch.long)}


def speech(rows):
    return {"input_features": torch.randn(rows, 10, 30), "decoder_input_ids": torch.randint(3, 99, (rows, 5))}


# Each is a model, a batch, and the widths that its layers may have.
FAMILIES = {
    "swin": lambda: (
        hf.SwinForImageClassification(
            hf.SwinConfig(image_size=32, embed_dim=12, depths=[2, 1], num_heads=[2, 2], window_size=4, num_labels=5)
        ),
        pictures,
        {2, 5, 12, 24, 48, 96},
    ),
    "convnext": lambda: (
        hf.ConvNextForImageClassification(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 12], depths=[1, 1])),
        pictures,
        {8, 32, 12, 48, 2},
    ),
    "mobilenet": lambda: (
        hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(depth_multiplier=0.25, initializer_range=0.3)),
        pictures,
        {2, 8, 16, 24, 40, 48, 80, 96, 144, 240, 1280},
    ),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(
                vocab_size=99, num_mel_bins=10, d_model=24, max_source_positions=15, **BOTH_SIDES, **SPECIAL
            )
        ),
        speech,
        {24, 40, 99},
    ),
    "wav2vec2": lambda: (
        hf.Wav2Vec2ForCTC(
            hf.Wav2Vec2Config(
                **TEXT, conv_dim=(6, 10), conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embedding_groups=2
            )
        ),
        lambda rows: {"input_values": torch.randn(rows, 120)},
        {6, 10, 24, 40, 99},
    ),
    "mixtral": lambda: (
        hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=8)),
        tokens,
        {8, 12, 24, 40, 99},
    ),
    "mamba": lambda: (
        hf.MambaForCausalLM(hf.MambaConfig(vocab_size=99, hidden_size=24, num_hidden_layers=2, state_size=4)),
        tokens,
        {10, 24, 48, 96, 99},
    ),
    "albert": lambda: (hf.AlbertForMaskedLM(hf.AlbertConfig(**TEXT, embedding_size=6)), tokens, {6, 24, 40, 99}),
    "xlnet": lambda: (
        hf.XLNetForSequenceClassification(hf.XLNetConfig(vocab_size=99, d_model=24, n_layer=2, n_head=2, d_inner=40)),
        tokens,
        {2, 24, 40},
    ),
    "clip": lambda: (
        hf.CLIPModel(
            hf.CLIPConfig(
                text_config=TEXT | SPECIAL, vision_config=TEXT | {"image_size": 32, "patch_size": 8}, projection_dim=6
            )
        ),
        lambda rows: tokens(rows) | pictures(rows),
        {6, 24, 40},
    ),
}


def keep_weighted_outputs(model):
    """What each Linear and Conv gives in the next calls, under its layer's name."""
    outputs, calls = {}, Counter()
    model.register_forward_pre_hook(lambda *_: calls.clear())

    def keep(name, y):
        calls[name] += 1
        outputs.setdefault(name + f"#{calls[name]}" * (calls[name] > 1), []).append(y.flatten().clone())

    for name, module in model.named_modules():
        if type(module) in (nn.Linear, nn.Conv1d, nn.Conv2d):
            module.register_forward_hook(lambda _, __, y, name=name: keep(name, y))
    return outputs


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family(family):
    model, make_batch, widths = FAMILIES[family]()
    baseline = sidecar.Baseline.record(model.eval(), [make_batch(100) for _ in range(4)])
    batches = [make_batch(rows) for rows in (1, 9, 1, 2, 16, 131)]
    expected = [main_tensor(model(**batch)) for batch in batches]
    outputs = keep_weighted_outputs(model)
    with watch(model, baseline=baseline) as monitor:
        for batch, answer in zip(batches, expected, strict=True):
            assert torch.equal(main_tensor(model(**batch)), answer)
        report = monitor.report()
    assert (report.status, report.findings, report.samples, report.monitor_errors) == ("ok", [], 160, 0)
    for name, parts in outputs.items():
        assert_statistics(layers_of(report)[name], torch.cat(parts))
    assert [(layer.name, layer.channels) for layer in report.layers if layer.channels not in widths] == []
