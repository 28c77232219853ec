"""The real `sidecar serve --upstream` process, in front of a server whose model the tests change."""

import itertools
import math
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
import torch

import sidecar
from sidecar.health import Baseline
from tests.models import normal_rows, tanh_net
from tests.programs import ROOT, find, prometheus, wait_for
from tests.servers import serve
from tests.serving.upstream import fakes

SEEDS = itertools.count(10)


class Front:
    def __init__(self, upstream, served, channel, folder):
        self.upstream, self.served, self.channel, self.folder = upstream, served, channel, folder

    def send(self, first=None, rows=16, **options):
        """One request, whose answer must be the upstream's, bit for bit."""
        x = normal_rows(rows, seed=next(SEEDS))
        if first is not None:
            x[0, 0] = first
        reply = self.channel.unary_unary(f"{fakes.SERVICE}/ModelInfer")(fakes.request(x, **options), timeout=60)
        with torch.no_grad():
            assert reply == fakes.response(self.upstream.model(x))

    def until(self, condition, **options):
        def reached():
            for _ in range(4):
                self.send(**options)
            report = self.served.report()
            return condition(report) and report

        return wait_for(reached, "the verdict")

    def replays(self, outcome):
        return self.served.metric("sidecar_upstream_replays_total", outcome=outcome)


def kinds(report):
    return {(finding["kind"], finding["severity"]) for finding in report["findings"]}


def healthy(report):
    return report["status"] == "ok" and not any("upstream's answers" in line for line in report["unjudged"])


@contextmanager
def fronted(folder, *options):
    upstream = fakes.Upstream()
    sidecar.Baseline.record(tanh_net(depth=3), [normal_rows(1000)]).save(folder / "baseline")
    options = ("--baseline", folder / "baseline", "--name", "net", "--window", 1, *options)
    env = {"RELEASE_FILE": str(folder / "release")}
    with (
        fakes.listening(upstream) as address,
        serve("tests.serving.upstream.fakes:moody_net", "--upstream", address, *options, env=env) as served,
        grpc.insecure_channel(served.grpc_address) as channel,
    ):
        yield Front(upstream, served, channel, folder)
        served.process.terminate()
        assert served.process.wait(60) == 0
        assert "Traceback" not in served.log()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with fronted(tmp_path_factory.mktemp("front"), "--sample-rate", 1) as front:
        yield front


@pytest.fixture
def front(running):
    running.upstream.reset()
    running.until(healthy)
    return running


def test_the_local_copy_gives_the_layers_and_says_so(front):
    report = front.served.report()
    assert [layer["name"] for layer in report["layers"]] == [f"blocks.{n}.{p}" for n in range(3) for p in ("fc", "act")]
    assert "local copy" in front.served.get("/")
    assert front.served.metric("sidecar_upstream_relative_error") == 0
    assert front.served.metric("sidecar_requests_total", code="OK") == report["calls"] > 0
    subprocess.run([find("promtool"), "check", "metrics"], input=front.served.get("/metrics"), text=True, check=True)
    with urllib.request.urlopen(front.served.http_url + "/baseline") as reply:
        assert Baseline.from_bytes(reply.read()).live


def test_readiness_follows_the_upstream(front):
    for ready in (False, True):
        front.upstream.ready = ready
        wait_for(lambda: front.served.metric("sidecar_ready") == front.upstream.ready, "readiness")
        assert front.served.get("/v2/health/live") is not None


def test_a_slight_mismatch_warns_and_a_gross_one_pages(front):
    right = front.upstream.model
    front.upstream.model = lambda x: right(x) * 1.2
    report = front.until(lambda report: report["findings"] and report["findings"][0]["value"] > 0.19)
    assert kinds(report) == {("upstream_mismatch", "warning")}
    assert report["incident"]["value"] == pytest.approx(0.2, abs=0.01)

    front.upstream.model = lambda x: right(x).flip(1)
    assert kinds(front.until(lambda report: report["status"] == "critical")) == {("upstream_mismatch", "critical")}
    with prometheus([front.served.http_url.removeprefix("http://")], hold="1s") as server:
        (alert,) = wait_for(lambda: server.alerts("firing"), "the alert")
    assert (alert["labels"]["alertname"], alert["labels"]["severity"]) == ("SidecarUpstreamMismatch", "critical")


def test_a_fault_in_the_traffic_is_found_by_the_layers(front):
    def send_scaled():
        request = fakes.request(255 * normal_rows(64, seed=next(SEEDS)))
        front.channel.unary_unary(f"{fakes.SERVICE}/ModelInfer")(request, timeout=60)
        return front.served.report()["status"] == "critical"

    wait_for(send_scaled, "the finding")
    report = front.served.report()
    assert report["culprit"] == "input"
    assert "upstream_mismatch" not in dict(kinds(report))


def test_a_local_copy_that_raises_fails_no_request(front):
    report = front.until(lambda report: ("blind", "warning") in kinds(report), first=fakes.RAISE)
    assert "ZeroDivisionError" in report["incident"]["message"]
    assert "secret" not in front.served.log() + str(report)


def test_a_local_copy_that_is_stuck_delays_no_request_and_drops_are_counted(front):
    front.send(fakes.SEIZE)
    for _ in range(100):
        front.send()
    wait_for(lambda: front.replays("dropped") >= 100 - 64, "the drops")
    (front.folder / "release").touch()
    served = front.served
    wait_for(lambda: served.metric("sidecar_upstream_replays_total") == served.report()["calls"], "an outcome for each")


def test_a_local_copy_that_crashes_is_reported_and_started_again(front):
    front.send(fakes.CRASH)
    report = front.until(lambda report: not report["layers"])
    assert (report["status"], report["incident"]["kind"]) == ("warning", "blind")
    assert front.until(healthy)["layers"]


def test_a_streams_requests_are_replayed(front):
    path = f"{fakes.SERVICE}/ModelStreamInfer"
    front.upstream.methods[path] = lambda requests, context: (b"" for _ in requests)
    requests = [fakes.request(normal_rows(2, seed=next(SEEDS))) for _ in range(3)]
    assert len(list(front.channel.stream_stream(path)(iter(requests), timeout=60))) == 3
    wait_for(lambda: front.replays("uncompared") == 3, "the replays")


@pytest.mark.slow
def test_one_nan_answer_is_caught_unsampled_and_the_local_copy_ends_with_the_server(tmp_path):
    with fronted(tmp_path, "--sample-rate", 0) as front:
        right = front.upstream.model
        front.upstream.model = lambda x: right(x).index_fill(1, torch.tensor([3]), math.nan)
        front.send()
        report = wait_for(lambda: (report := front.served.report())["findings"] and report, "the finding")
        assert (report["status"], report["incident"]["kind"], report["culprit"]) == (
            "critical",
            "nonfinite",
            "upstream",
        )
        tasks = Path(f"/proc/{front.served.process.pid}/task").glob("*/children")
        children = [Path("/proc", pid, "cmdline") for task in tasks for pid in task.read_text().split()]
        assert children or sys.platform != "linux"
    wait_for(lambda: not any(child.exists() and child.read_bytes() for child in children), "the children's end")


@pytest.mark.slow
def test_a_local_copy_that_hangs_is_started_again(tmp_path):
    with fronted(tmp_path, "--sample-rate", 1, "--forward-timeout", 5) as front:
        front.send(fakes.SEIZE)
        front.served.wait_for("longer than --forward-timeout")
        assert front.until(healthy)["layers"]


@pytest.mark.slow
def test_a_model_that_cannot_be_loaded_is_one_line():
    with fakes.listening(fakes.Upstream()) as address:
        options = ["absent.py:net", "--upstream", address, "--grpc-port=0", "--http-port=0"]
        command = [sys.executable, "-m", "sidecar", "serve", *options]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "absent.py" in result.stderr
