import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.programs import find


@contextmanager
def demo(folder, *options):
    path = f"{Path(find('prometheus')).parent}{os.pathsep}{os.environ['PATH']}"
    # torch keeps a cache folder of its own among the temporary files.
    cache = folder.with_name(f"{folder.name}-torch")
    environment = os.environ | {"PATH": path, "TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "sidecar", "demo", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def assert_nothing_is_left(folder, output):
    assert list(folder.iterdir()) == []
    for url in set(re.findall(r"http://127\.0\.0\.1:\d+", output)):
        with pytest.raises(OSError):
            urllib.request.urlopen(url, timeout=10)


def test_the_demo_names_the_broken_layer_and_ends_by_itself(tmp_path):
    with demo(tmp_path, "--no-prometheus") as process:
        output, _ = process.communicate(timeout=600)
    healthy, broken = output.split("Deploy a bad version")
    assert process.returncode == 0, output
    assert "Status: ok" in healthy and float(re.search(r"accuracy ([\d.]+)%", healthy)[1]) > 85
    assert "critical saturated: blocks.2.act" in broken and "culprit blocks.2.fc" in broken
    assert_nothing_is_left(tmp_path, output)


def test_a_demo_that_is_stopped_takes_its_prometheus_along(tmp_path):
    with demo(tmp_path, "--keep-running") as process:
        started = next(line for line in process.stdout if "Prometheus, with the shipped rules" in line)
        assert b"SidecarLayerSaturated" in urllib.request.urlopen(f"{started.split()[-1]}/api/v1/rules").read()
        process.send_signal(signal.SIGTERM)
        rest, _ = process.communicate(timeout=600)
    assert process.returncode == 0, rest
    assert_nothing_is_left(tmp_path, started)


@pytest.mark.slow
def test_the_demo_fires_a_real_alert_with_the_shipped_timings(tmp_path):
    with demo(tmp_path) as process:
        output, _ = process.communicate(timeout=600)
    assert re.findall(r"FIRING .*", output) == ["FIRING SidecarLayerSaturated: digits: blocks.2.act is saturated"]
    assert_nothing_is_left(tmp_path, output)
