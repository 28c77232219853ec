"""A WSGI application for `gunicorn --preload`. /SCALE/SEED sends eight rows through the model."""

import json
import os

import torch
from prometheus_client import generate_latest

import sidecar
from tests.models import normal_rows, tanh_net

model = tanh_net(depth=3)
monitor = sidecar.watch(
    model, os.environ["BASELINE"], name="net", sample_rate=1.0, window=2, shared=os.environ["SHARED"]
)
# The master's own call must count once, and not once for each worker.
model(normal_rows(8))
monitor.report()


def app(environ, start_response):
    path = environ["PATH_INFO"]
    if path == "/metrics":
        body = generate_latest()
    elif path == "/report":
        body = json.dumps(monitor.report().to_dict()).encode()
    else:
        scale, seed = path.split("/")[1:]
        with torch.no_grad():
            body = model(float(scale) * normal_rows(8, seed=int(seed))).numpy().tobytes()
    start_response("200 OK", [("Worker", str(os.getpid()))])
    return [body]
