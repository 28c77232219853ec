"""From a fault in a running server to a webhook, through a real Prometheus and a real Alertmanager."""

import json
import re
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import yaml

import sidecar
from sidecar.loading import LoadedModel
from sidecar.serving.server import Server
from sidecar.serving.settings import Settings
from tests.models import normal_rows, tanh_net
from tests.programs import ROOT, RULES, alertmanager, prometheus, wait_for
from tests.servers import Client
from tests.steady_load import traffic

ROUTING = ROOT / "deploy/alertmanager/alertmanager.yml"
SCRAPING = yaml.safe_load(RULES.with_name("prometheus.yml").read_text())


@contextmanager
def webhook():
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def faster(text, speed):
    """The YAML with every timing divided by `speed`."""

    def divide(match):
        return f"{match[1]}: {int(match[2]) * {'s': 1000, 'm': 60_000}[match[3]] // speed}ms"

    return re.sub(r"(for|interval|wait): (\d+)([sm])\b", divide, text)


@contextmanager
def on_call(folder, speed, **watching):
    """A served model under the shipped files, with their clocks running at `speed`."""
    model = tanh_net()
    baseline = sidecar.Baseline.record(model, normal_rows(2048).split(256))
    (folder / "rules.yml").write_text(faster(RULES.read_text(), speed))
    intervals = yaml.safe_load(faster(yaml.safe_dump(SCRAPING["global"]), speed))
    with ExitStack() as stack:
        address, received = stack.enter_context(webhook())
        routing = faster(ROUTING.read_text(), speed).replace("localhost:5001", address)
        assert set(re.findall("http://([^/]+)", routing)) == {address}
        router = stack.enter_context(alertmanager(routing))
        server = stack.enter_context(Server(Settings(grpc_port=0, http_port=0)))
        server.load(LoadedModel(model, "ranker"), name="ranker", baseline=baseline, **watching)
        client = Client("ranker", server.grpc_address, server.http_url)
        stack.callback(client.close)
        target = server.http_url.removeprefix("http://")
        scraper = stack.enter_context(
            prometheus([target], [folder / "rules.yml"], alertmanagers=[router.address], config={"global": intervals})
        )
        yield SimpleNamespace(weight=model.blocks[3].fc.weight.data, client=client, scraper=scraper, received=received)


def notifications(received):
    return [(path, [(it["labels"]["alertname"], it["status"]) for it in body["alerts"]]) for path, body in received]


def scraped_as(scene, status):
    return scene.scraper.query(f'sidecar_status{{status="{status}"}} == 1')


def test_one_fault_gives_one_page_and_one_resolution(tmp_path):
    with on_call(tmp_path, speed=15, window=2, sample_rate=1) as scene, traffic(scene.client):
        wait_for(lambda: scraped_as(scene, "ok"), "a healthy scrape")
        scene.weight *= 8
        wait_for(lambda: scene.received, "the page")
        scene.weight /= 8
        wait_for(lambda: len(scene.received) > 1, "the resolution")

        # With no alert left and the model healthy again, nothing more can be on its way.
        assert scene.scraper.alerts() == [] and scraped_as(scene, "ok")
        assert notifications(scene.received) == [
            ("/page", [("SidecarLayerSaturated", "firing")]),
            ("/page", [("SidecarLayerSaturated", "resolved")]),
        ]
        assert scene.received[0][1]["commonAnnotations"]["summary"] == "ranker: blocks.3.act is saturated"


@pytest.mark.slow
def test_with_the_shipped_timings_a_gross_fault_at_five_samples_a_second_pages_within_two_minutes(tmp_path):
    with on_call(tmp_path, speed=1) as scene, traffic(scene.client, rows=1, pause=0.2):
        wait_for(lambda: scraped_as(scene, "ok"), "a window full of healthy samples")
        scene.weight *= 8
        broken_at = time.monotonic()
        wait_for(lambda: scene.received, "the page", seconds=120)
        print(f"paged after {time.monotonic() - broken_at:.0f} s")
        scene.weight /= 8
        wait_for(lambda: len(scene.received) > 1, "the resolution", seconds=300)
        assert [alerts for _, alerts in notifications(scene.received)] == [
            [("SidecarLayerSaturated", "firing")],
            [("SidecarLayerSaturated", "resolved")],
        ]
