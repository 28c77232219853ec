"""Starting the real `sidecar serve` process, and talking to it as a user would."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parent.parent


def wait_until(condition, timeout=120):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def triton_inputs(module, arrays):
    """`module` is tritonclient.grpc or tritonclient.http."""
    from tritonclient.utils import np_to_triton_dtype

    return [
        module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


class Client:
    """For anything that has a `name`, a `grpc_address` and an `http_url`."""

    def __init__(self, name, grpc_address, http_url):
        self.name, self.grpc_address, self.http_url = name, grpc_address, http_url
        self.grpc_port, self.http_port = (int(place.rpartition(":")[2]) for place in (grpc_address, http_url))
        self._triton = None

    @property
    def triton(self):
        import tritonclient.grpc

        self._triton = self._triton or tritonclient.grpc.InferenceServerClient(self.grpc_address)
        return self._triton

    def infer(self, parameters=None, **arrays):
        import tritonclient.grpc

        result = self.triton.infer(self.name, triton_inputs(tritonclient.grpc, arrays), parameters=parameters)
        return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}

    def get(self, path):
        with urllib.request.urlopen(self.http_url + path, timeout=60) as response:
            return response.read().decode()

    def report(self):
        return json.loads(self.get("/report"))

    def metric(self, name, **labels):
        """The sum of the series that match."""
        samples = [s for family in text_string_to_metric_families(self.get("/metrics")) for s in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def close(self):
        if self._triton is not None:
            self._triton.close()


class Served(Client):
    def __init__(self, process, output):
        self.process, self._output = process, output
        listening = self.wait_for(r"Listening for gRPC on (\S+), HTTP on ([^\s,]+)(?:, health alone on port (\d+))?")
        super().__init__(None, listening[1], listening[2])
        self.health_port = int(listening[3]) if listening[3] else None

    def log(self):
        """Standard output and standard error, so far."""
        return self._output.read_text()

    def wait_for(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log())
            assert match or not ended, f"the server ended with status {self.process.returncode}:\n{self.log()}"
            return match

        return wait_until(found, timeout=600)

    def wait_until_ready(self):
        self.wait_for(r"Ready\.")
        if serving := re.search(r"Serving (.+), version", self.log()):
            self.name = serving[1]


@contextmanager
def serve(model, *options, env=None, wait=True, cwd=ROOT):
    """`sidecar serve MODEL OPTIONS...` on free ports, unless the options name others. With `wait`, it is ready."""
    command = [sys.executable, "-m", "sidecar", "serve", str(model), *map(str, options)]
    environment = os.environ | {"SIDECAR_GRPC_PORT": "0", "SIDECAR_HTTP_PORT": "0"} | (env or {})
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        with output.open("ab") as file:
            process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=file, stderr=file)
        served = None
        try:
            served = Served(process, output)
            if wait:
                served.wait_until_ready()
            yield served
        finally:
            if served is not None:
                served.close()
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
