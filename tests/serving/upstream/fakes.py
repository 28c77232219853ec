"""A scriptable upstream server, and a local copy that misbehaves on request."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import torch
from tritonclient.grpc import service_pb2 as pb

from tests.models import tanh_net

SERVICE = "/inference.GRPCInferenceService"
RAISE, CRASH, SEIZE = 101.0, 102.0, 103.0


def moody_net():
    """tanh_net, unless the first input value tells it to raise, to crash, or to hold the GIL until a file exists."""

    def obey(_, inputs):
        order = float(inputs[0].flatten()[0])
        if order == RAISE:
            raise ZeroDivisionError("a caller's secret")
        if order == CRASH:
            os._exit(9)
        while order == SEIZE and not Path(os.environ["RELEASE_FILE"]).exists():
            sum(range(100_000))

    model = tanh_net(depth=3)
    model.blocks.register_forward_pre_hook(obey)
    return model


def request(rows, model="net", **parameters):
    tensor = {"name": "input__0", "datatype": "FP32", "shape": rows.shape}
    flags = {name: {"bool_param": value} for name, value in parameters.items()}
    raws = [rows.numpy().tobytes()]
    return pb.ModelInferRequest(
        model_name=model, inputs=[tensor], raw_input_contents=raws, parameters=flags
    ).SerializeToString()


def response(rows):
    tensor = {"name": "output__0", "datatype": "FP32", "shape": rows.shape}
    return pb.ModelInferResponse(outputs=[tensor], raw_output_contents=[rows.numpy().tobytes()]).SerializeToString()


class Upstream(grpc.GenericRpcHandler):
    """`methods` maps a path to a generator function of (requests, context), in bytes. `model` answers ModelInfer."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.model, self.ready = tanh_net(depth=3), True
        self.methods = {f"{SERVICE}/ModelInfer": self._infer, f"{SERVICE}/ServerReady": self._ready}

    def service(self, details):
        method = self.methods.get(details.method)
        return method and grpc.stream_stream_rpc_method_handler(method)

    def _ready(self, requests, context):
        yield pb.ServerReadyResponse(ready=self.ready).SerializeToString()

    def _infer(self, requests, context):
        asked = pb.ModelInferRequest.FromString(next(requests))
        rows = np.frombuffer(asked.raw_input_contents[0], np.float32).reshape(asked.inputs[0].shape)
        with torch.no_grad():
            answer = self.model(torch.tensor(rows))
        yield response(answer)


@contextmanager
def listening(upstream, address="127.0.0.1:0", credentials=None):
    options = [("grpc.max_receive_message_length", -1), ("grpc.max_metadata_size", 1 << 20)]
    server = grpc.server(ThreadPoolExecutor(8), [upstream], options=options)
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
