"""Real programs and data for tests. `make test` unpacks what is missing into .tools/."""

import json
import os
import re
import shutil
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from sidecar.demo.prometheus import configuration, run_daemon, run_prometheus

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
RULES = ROOT / "deploy/prometheus/rules.yml"
_ALIASES = {"alertmanager": ["prometheus-alertmanager"], "chromium": ["chromium-browser", "google-chrome"]}


def missing(what):
    """Skip the test, or fail it in CI, where a skip would go unnoticed."""
    message = f"{what} is missing; `make test` provides it or says how to get it"
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def find(name):
    """A program's full path, from the PATH or from .tools/."""
    folders = [os.environ.get("PATH", ""), TOOLS / "bin", *sorted(TOOLS.glob("*/bin"))]
    path = os.pathsep.join(map(str, folders))
    found = (shutil.which(alias, path=path) for alias in (name, *_ALIASES.get(name, ())))
    return next(filter(None, found), None) or missing(name)


def fashion_mnist():
    """The module examples/fashion_mnist.py, provided that its data is there."""
    from examples import fashion_mnist

    return fashion_mnist if fashion_mnist.folder() else missing("Fashion-MNIST")


def wait_for(condition, what="the condition", seconds=120, interval=0.1):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(interval)
    return value


@contextmanager
def prometheus(targets, rules=(RULES,), hold=None, alertmanagers=(), interval="1s", config=None):
    """A Prometheus that scrapes `targets` ("127.0.0.1:PORT") as the job `sidecar`.

    `hold`, such as "1s", replaces the rules' `for`, `keep_firing_for` and `interval`. `config` replaces top-level keys.
    """
    program = find("prometheus")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"rules-{number}.yml") for number in range(len(rules))]
        for file, source in zip(files, rules, strict=True):
            text = Path(source).read_text()
            timings = r"(?m)^(\s*(?:for|keep_firing_for|interval):) \w+"
            file.write_text(re.sub(timings, rf"\1 {hold}", text) if hold else text)
        settings = configuration(targets, files, interval)
        if alertmanagers:
            settings["alerting"] = {"alertmanagers": [{"static_configs": [{"targets": list(alertmanagers)}]}]}
        with run_prometheus(program, settings | (config or {})) as running:
            yield running


@contextmanager
def alertmanager(config):
    """An Alertmanager with this configuration: a dict, or the text of its file."""
    program = find("alertmanager")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yml").write_text(config if isinstance(config, str) else json.dumps(config))
        # Without an empty cluster address it would also listen on every interface.
        command = [program, "--config.file=config.yml", "--storage.path=data", "--cluster.listen-address="]
        with run_daemon(command, Path(folder)) as running:
            yield running
