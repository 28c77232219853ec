"""What watching adds to a model's time: plain torch hooks, the monitor on every batch, and the monitor by default.

python benchmarks/overhead.py [--device cuda] [--models mlp,resnet] [--seconds 3]

The weights are random, so nothing is downloaded. The four variants take turns on one model, and each figure is the
median of the rounds' ratios to the bare model. The monitor's times include folding its results into the windows.
"""

import argparse
import statistics
from contextlib import contextmanager, nullcontext
from time import perf_counter

import torch
import transformers
from timing import hardware, header, plain_statistics, row
from torch import nn

import sidecar
from sidecar.monitor import sampler
from sidecar.probe import links, trace

DECODING_STEPS = 16


def mlp():
    blocks = [layer for _ in range(10) for layer in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*blocks), lambda rows: {"input": torch.randn(rows, 64)}


def images(rows):
    return {"pixel_values": torch.randn(rows, 3, 224, 224)}


def tokens(rows, length=128):
    return {"input_ids": torch.randint(1000, 30000, (rows, length)), "attention_mask": torch.ones(rows, length).long()}


MODELS = {
    "mlp": mlp,
    "resnet": lambda: (transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)), images),
    "vit": lambda: (transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)), images),
    "distilbert": lambda: (transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()), tokens),
    "decoding": lambda: (transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)), lambda n: tokens(n, 8)),
}
LARGE = {
    "cpu": {"mlp": 256, "resnet": 8, "vit": 4, "distilbert": 8, "decoding": 16},
    "cuda": {"mlp": 4096, "resnet": 256, "vit": 256, "distilbert": 256, "decoding": 256},
}


def caller(name, model, batch):
    if name != "decoding":
        return lambda: model(**batch)

    def decode():
        ids, cache = batch["input_ids"], None
        for _ in range(DECODING_STEPS):
            output = model(input_ids=ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values

    return decode


@contextmanager
def plain_hooks(sites, results):
    """Ordinary forward hooks on the same modules. They keep their results on the device, and never wait for it."""

    def hook(site):
        def record(_module, _inputs, y):
            y = y.movedim(-1, 1) if y.dim() == 3 else y
            results[site.name] = plain_statistics(y, site.flat)

        return site.module.register_forward_hook(record)

    handles = [hook(site) for site in sites]
    yield
    for handle in handles:
        handle.remove()


def detached_monitor(model, baseline, **options):
    """A monitor, and a context in which it is attached. It lives across rounds, so that its sampler settles."""
    monitor = sidecar.watch(model, baseline, registry=None, **options)
    monitor._reattach = lambda: None
    links.detach([monitor._observer])

    @contextmanager
    def attached():
        links.attach([monitor._observer])
        yield
        links.detach([monitor._observer])

    return monitor, attached


def measure(name, model, make_batch, rows, dtype, device, seconds):
    def new_batch(rows):
        return {key: x.to(device, dtype if x.is_floating_point() else None) for key, x in make_batch(rows).items()}

    batch, sites = new_batch(rows), {}
    call = caller(name, model, batch)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    trace(model, (), batch, lambda site, *_: sites.update({site.module: site} if site.module else {}))
    baseline = sidecar.Baseline.record(model, [new_batch(4) for _ in range(2)] if name != "mlp" else [new_batch(500)])
    every, on_every = detached_monitor(model, baseline, sample_rate=1.0)
    # It is attached for a quarter of the time, so its window is stretched to hold the same number of calls.
    default, on_default = detached_monitor(model, baseline, window=30.0 * 4)
    variants = [
        (nullcontext, None),
        (lambda: plain_hooks(sites.values(), {}), None),
        (on_every, every),
        (on_default, default),
    ]

    def run(variant, calls):
        context, monitor = variant
        with context():
            wait()
            started = perf_counter()
            for _ in range(calls):
                call()
                wait()  # as a server does, for its reply
            if monitor:
                monitor._catch_up(wait=True)
            return (perf_counter() - started) / calls

    for variant in variants * 2:
        run(variant, 1)
        finish_compiling(device)
    # Steady load: the samples that a new deployment gets for free are used up.
    default._observer.sampler.count(sampler.START_SAMPLES)
    run(variants[3], 2)
    bare = run(variants[0], 1)
    calls = max(1, int(0.05 / bare))
    rounds, deadline, before = [], perf_counter() + seconds, default.report()
    while len(rounds) < 5 or perf_counter() < deadline:
        order = [(len(rounds) + step) % 4 for step in range(4)]
        times = {index: run(variants[index], calls) for index in order}
        rounds.append([times[index] for index in range(4)])
    after = default.report()
    assert every.report().monitor_errors == after.monitor_errors == 0
    every.close()
    default.close()
    bare = statistics.median(times[0] for times in rounds)
    added = [statistics.median(times[index] / times[0] - 1 for times in rounds) for index in (1, 2, 3)]
    share = (after.observed_samples - before.observed_samples) / rows / (after.calls - before.calls)
    own = (after.monitor_seconds - before.monitor_seconds) / (bare * calls * len(rounds))
    return bare / (DECODING_STEPS if name == "decoding" else 1), *added, share, own


def finish_compiling(device):
    if device == "cuda":
        from sidecar.kernels import cuda

        cuda.compiler.finish()


def main(device, names, seconds, dtypes=("float32", "bfloat16")):
    print(hardware(device), "\n")
    header(
        "model", "batch", "dtype", "bare, ms", "plain hooks", "every batch", "default", "calls observed", "own count"
    )
    for name in names:
        with torch.device(device):
            model, make_batch = MODELS[name]()
        for dtype in dtypes:
            model = model.to(getattr(torch, dtype)).eval()
            for rows in (1, LARGE[device][name]):
                with torch.inference_mode():
                    bare, *shares = measure(name, model, make_batch, rows, getattr(torch, dtype), device, seconds)
                row(name, rows, dtype, f"{bare * 1e3:.3g}", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("--seconds", type=float, default=10, help="for each row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    main(options.device, options.models.split(","), options.seconds, options.dtypes.split(","))
