"""The walk-through in examples/README.md, from training to a real alert."""

import subprocess
import sys
from contextlib import ExitStack

from tests.commands import sidecar
from tests.programs import fashion_mnist, prometheus, wait_for
from tests.servers import serve


def test_only_the_replica_with_the_scaled_layer_fires(tmp_path):
    example = fashion_mnist()
    example.write_weights(tmp_path, rows=6000)
    good, bad, baseline = (tmp_path / f"{name}.safetensors" for name in ("good", "bad", "baseline"))
    model, batches = f"{example.__file__}:cnn", f"{example.__file__}:%s_batches"

    recorded = sidecar("baseline", model, "--weights", good, "--data", batches % "baseline", "--output", baseline)
    assert recorded.status == 0 and "warning" not in recorded.out and "taken as labels" in recorded.err
    check = ("check", model, "--baseline", baseline, "--data", batches % "check", "--json", "--weights")
    passed, failed = sidecar(*check, good), sidecar(*check, bad)
    assert (passed.status, passed.json["findings"], passed.json["unjudged"]) == (0, [], [])
    assert (failed.status, failed.json["culprit"]) == (1, "block2.conv")

    with ExitStack() as exits:
        options = ("--baseline", baseline, "--sample-rate", 1, "--weights")
        servers = [exits.enter_context(serve(model, *options, weights, wait=False)) for weights in (good, bad)]
        healthy, broken = (f"127.0.0.1:{server.http_port}" for server in servers)
        alerting = exits.enter_context(prometheus([healthy, broken], hold="1s"))
        for server in servers:
            server.wait_until_ready()
        for rows in example.read("test", 5512)[0][5000:].split(64):
            servers[0].infer(input=rows.numpy())
        judged = f'sidecar_status{{instance="{healthy}", status="ok"}} == 1'
        wait_for(lambda: alerting.query(judged), "the healthy replica's verdict")

        command = [sys.executable, example.__file__, "send", servers[1].grpc_address]
        sender = exits.enter_context(subprocess.Popen(command))
        exits.callback(sender.kill)
        wait_for(lambda: [a for a in alerting.alerts("firing") if a["labels"]["severity"] == "critical"], "a page")
        labels = [alert["labels"] for alert in alerting.alerts()]

    assert [(each["alertname"], each["layer"], each["instance"]) for each in labels] == [
        ("SidecarLayerSaturated", "head.act", broken)
    ]
