"""A small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence).

python examples/fashion_mnist.py train FOLDER    writes good.safetensors, and bad.safetensors with one layer scaled
python examples/fashion_mnist.py send ADDRESS    sends test images to a server until it is interrupted
"""

import argparse
import gzip
import os
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

MEAN, STD = 0.2860, 0.3530
DEBIAN = "usr/share/datasets/fashion-mnist"


def folder() -> Path | None:
    """Where the four .gz files are: in $FASHION_MNIST, or in Debian's package, installed or unpacked by `make`."""
    unpacked = Path(__file__).resolve().parent.parent / ".tools/debian" / DEBIAN
    places = [Path(place) for place in (os.environ.get("FASHION_MNIST"), f"/{DEBIAN}", unpacked) if place]
    return next((place for place in places if place.is_dir()), None)


def read(split: str = "train", rows: int | None = None) -> tuple[Tensor, Tensor]:
    """The first rows of `train` or `test`: normalised images [rows, 1, 28, 28], and labels [rows]."""
    if (home := folder()) is None:
        raise FileNotFoundError("install Debian's dataset-fashion-mnist, or set FASHION_MNIST to the data's folder")
    prefix = {"train": "train", "test": "t10k"}[split]

    def values(name: str, header: int, each: int) -> Tensor:
        with gzip.open(home / f"{prefix}-{name}-ubyte.gz") as file:
            file.seek(header)
            return torch.tensor(np.frombuffer(file.read(-1 if rows is None else rows * each), np.uint8))

    images = values("images-idx3", 16, 28 * 28).view(-1, 1, 28, 28)
    return (images / 255 - MEAN) / STD, values("labels-idx1", 8, 1).long()


def cnn() -> nn.Sequential:
    def block(inputs: int, outputs: int) -> nn.Sequential:
        conv, norm = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        return nn.Sequential(OrderedDict(conv=conv, norm=norm, act=nn.ReLU(), pool=nn.MaxPool2d(2)))

    head = nn.Sequential(OrderedDict(fc=nn.Linear(32 * 7 * 7, 64), act=nn.Tanh(), out=nn.Linear(64, 10)))
    return nn.Sequential(OrderedDict(block1=block(1, 16), block2=block(16, 32), flatten=nn.Flatten(), head=head))


def train(model: nn.Module | None = None, rows: int = 10_000, epochs: int = 1, seed: int = 0) -> nn.Module:
    """The CNN, or `model`, trained on the first rows of the training set and put in eval mode."""
    images, labels = read("train", rows)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = (cnn() if model is None else model).train()
        steps = [chosen for _ in range(epochs) for chosen in torch.randperm(len(images)).split(64)]
        optimizer = torch.optim.Adam(model.parameters())
        for step, chosen in enumerate(steps):
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / len(steps))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[chosen]), labels[chosen]).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (torch.cat([model(part) for part in images.split(256)]).argmax(1) == labels).float().mean().item()


def baseline_batches() -> DataLoader:
    images, labels = read("test", 2500)
    return DataLoader(TensorDataset(images, labels), batch_size=64)


def check_batches() -> DataLoader:
    images, labels = read("test", 5000)
    return DataLoader(TensorDataset(images[2500:], labels[2500:]), batch_size=64)


def write_weights(target: Path, rows: int) -> None:
    model, test = train(rows=rows), read("test", 2000)
    target.mkdir(parents=True, exist_ok=True)
    for name, scale in (("good", 1), ("bad", 8)):
        model.get_parameter("block2.conv.weight").data *= scale
        save_file(model.state_dict(), target / f"{name}.safetensors")
        print(f"{target / name}.safetensors: accuracy {accuracy(model, *test):.1%}")


def send(address: str) -> None:
    import tritonclient.grpc as triton

    client, images = triton.InferenceServerClient(address), read("test")[0][5000:].numpy()
    random = np.random.default_rng(0)
    while True:
        request = triton.InferInput("input", [16, 1, 28, 28], "FP32")
        request.set_data_from_numpy(random.choice(images, 16, replace=False))
        client.infer("cnn", [request])
        time.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["train", "send"])
    parser.add_argument("where", metavar="FOLDER|ADDRESS")
    parser.add_argument("--rows", type=int, default=20_000, help="images to train on")
    options = parser.parse_args()
    if options.action == "train":
        write_weights(Path(options.where), options.rows)
    else:
        with suppress(KeyboardInterrupt):
            send(options.where)
