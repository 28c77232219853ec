"""Three replicas under one real Prometheus and a round-robin client, and the weekly retrain."""

import copy
import json
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sidecar.cli import main
from tests.deploy.cluster import free_ports
from tests.programs import fashion_mnist, prometheus, wait_for
from tests.servers import serve
from tests.serving.upstream.fakes import SERVICE, request

MODEL = "examples/fashion_mnist.py:cnn"
# As docs/deployment.md gives it. There is no retry policy, so a lost request would show.
CLIENT_CONFIG = {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}


def command(*args):
    with pytest.raises(SystemExit) as stopped:
        main(list(map(str, args)))
    return stopped.value.code


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """A folder for each version. w02 is w01 trained much further. From w02 come a light fine-tune, and a fault."""
    data, root = fashion_mnist(), tmp_path_factory.mktemp("models")
    images = data.read("test", 3000)[0]
    np.save(root / "sample.npy", images[:1000].numpy())
    first = data.train(rows=2000)
    second = data.train(copy.deepcopy(first), rows=3000, seed=1)
    tuned, broken = copy.deepcopy(second), copy.deepcopy(second)
    optimizer = torch.optim.SGD(tuned.parameters(), lr=1e-3)
    for rows, labels in zip(*(part[3000:].split(100) for part in data.read("train", 4000)), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(tuned(rows), labels).backward()
        optimizer.step()
    broken.block2.conv.weight.data *= 8
    for week, model in (("w01", first), ("w02", second), ("tuned", tuned), ("broken", broken)):
        (root / week).mkdir()
        save_file(model.state_dict(), root / week / "weights.safetensors")
    for week in ("w01", "w02"):
        files = ("--weights", root / week / "weights.safetensors", "--output", root / week / "baseline.safetensors")
        assert command("baseline", MODEL, "--data", root / "sample.npy", *files) == 0
    return root, images[1000:]


class Fleet:
    def __init__(self, root, stack):
        self._root, ports = root, free_ports(6)
        self.grpc, self.http = ([f"127.0.0.1:{port}" for port in three] for three in (ports[:3], ports[3:]))
        self._exits = [stack.enter_context(ExitStack()) for _ in range(3)]
        self.replicas = [None] * 3

    def start(self, index, week, baseline=None):
        options = {
            "weights": self._root / week / "weights.safetensors",
            "baseline": self._root / (baseline or week) / "baseline.safetensors",
            "name": "net",
            "model-version": week,
            "grpc-port": self.grpc[index].partition(":")[2],
            "http-port": self.http[index].partition(":")[2],
            "drain-delay": 1,
            "max-connection-age": 3,
            "window": 4,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        self.replicas[index] = self._exits[index].enter_context(serve(MODEL, *flags, wait=False))

    def roll(self, week, indices=range(3)):
        for index in indices:
            self._exits[index].close()
            assert self.replicas[index].process.returncode == 0
            self.start(index, week)
            self.wait_until_judged(index, "ok")

    def wait_until_judged(self, index, status):
        self.replicas[index].wait_until_ready()
        wait_for(lambda: self.replicas[index].report()["status"] == status, f"replica {index} to be {status}")


@contextmanager
def traffic(fleet, images):
    """Two callers, for as long as the block lasts. Yields their calls' status codes."""
    options = [("grpc.service_config", json.dumps(CLIENT_CONFIG)), ("grpc.max_reconnect_backoff_ms", 1000)]
    codes, stop = Counter(), threading.Event()
    for replica in fleet.replicas:
        replica.wait_until_ready()

    def call(seed):
        random = np.random.default_rng(seed)
        while not stop.wait(0.05):
            rows = images[random.choice(len(images), 8, replace=False)]
            codes[infer.future(request(rows), timeout=120).code().name] += 1

    with grpc.insecure_channel("ipv4:" + ",".join(fleet.grpc), options) as channel:
        infer = channel.unary_unary(f"{SERVICE}/ModelInfer")
        callers = [threading.Thread(target=call, args=(seed,)) for seed in range(2)]
        for caller in callers:
            caller.start()
        try:
            yield codes
        finally:
            stop.set()
            for caller in callers:
                caller.join()


def test_the_alert_names_the_bad_replica_and_replacing_it_loses_no_request(weeks):
    root, images = weeks
    with ExitStack() as stack:
        fleet = Fleet(root, stack)
        for index, week in enumerate(("w02", "broken", "w02")):
            fleet.start(index, week, baseline="w02")
        with traffic(fleet, images) as codes:
            for index, status in enumerate(("ok", "critical", "ok")):
                fleet.wait_until_judged(index, status)
            with prometheus(fleet.http, hold="1s") as server:
                wait_for(lambda: len(server.query('sidecar_status{status="ok"}')) == 3, "a scrape of each")
                expected = f"1 of 3 replicas: {fleet.http[1]}"
                wait_for(
                    lambda: expected in [it["annotations"]["replicas"] for it in server.alerts("firing")], "the page"
                )
                (alert,) = server.alerts()
            assert (alert["labels"]["instance"], alert["labels"]["severity"]) == (fleet.http[1], "critical")
            assert "starting at block2.conv" in alert["annotations"]["description"]
            assert "Version: broken" in alert["annotations"]["description"]
            fleet.roll("w02", [1])
    assert list(codes) == ["OK"]


def test_checking_new_weights_against_the_old_baseline_stops_a_broken_retrain(weeks, capsys):
    root, _ = weeks

    def check(week, baseline):
        files = (
            "--weights",
            root / week / "weights.safetensors",
            "--baseline",
            root / baseline / "baseline.safetensors",
        )
        status = command("check", MODEL, *files, "--data", root / "sample.npy", "--fail-on", "critical", "--json")
        return status, json.loads(capsys.readouterr().out)

    status, report = check("broken", "w02")
    assert (status, report["culprit"], report["weights_match"]) == (1, "block2.conv", False)
    status, report = check("tuned", "w02")
    assert (status, report["weights_match"]) == (0, False)
    # Why weights and baseline are rolled out together.
    assert [check("w02", baseline)[0] for baseline in ("w01", "w02")] == [1, 0]


@pytest.mark.slow
def test_a_healthy_rollout_and_its_rollback_lose_no_request_and_page_nobody(weeks):
    root, images = weeks
    with ExitStack() as stack:
        fleet = Fleet(root, stack)
        for index in range(3):
            fleet.start(index, "w01")
        with traffic(fleet, images) as codes, prometheus(fleet.http) as server:
            for week in ("w02", "w01"):
                fleet.roll(week)
                deployed = f'sidecar_model_info{{version="{week}", weights_match="true"}}'
                wait_for(lambda deployed=deployed: len(server.query(deployed)) == 3, f"{week} on every replica")
            assert not server.query('count_over_time(ALERTS{alertstate="firing"}[1h])')
            assert not server.query("count_over_time(sidecar_incident[1h])")
    assert list(codes) == ["OK"]
