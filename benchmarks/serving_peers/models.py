"""The benchmark's models. Each server imports this file in its own environment, so it needs only torch."""

import torch
from torch import nn

PRETRAINED = {
    "resnet": "microsoft/resnet-50",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}


def small():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(64, 64), nn.Tanh())))


class Wide(nn.Module):
    """The small model on the corner of an image, so that moving the input is what costs."""

    def __init__(self):
        super().__init__()
        self.net = small()

    def forward(self, input):
        return self.net(input[:, 0, 0, :64])


def load(model, folder):
    """A function from named arrays to the output's array. `folder` holds a pretrained model's files."""
    if model in PRETRAINED:
        import transformers

        task = "Image" if model == "resnet" else "Sequence"
        module = getattr(transformers, f"AutoModelFor{task}Classification").from_pretrained(folder).eval()
    else:
        module = (small() if model == "small" else Wide()).eval()

    @torch.inference_mode()
    def predict(arrays):
        output = module(**{name: torch.from_numpy(array) for name, array in arrays.items()})
        return (output.logits if model in PRETRAINED else output).numpy()

    return predict
