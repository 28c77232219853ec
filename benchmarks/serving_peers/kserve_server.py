"""KServe, with its logs off: `python -m serving_peers.kserve_server --grpc_port N --http_port N`."""

import os

import grpc.aio._server
import kserve
import uvicorn

from serving_peers import models


class Model(kserve.Model):
    def __init__(self):
        super().__init__("net")
        self._predict, self.ready = models.load(os.environ["BENCH_MODEL"], os.environ["BENCH_FOLDER"]), True

    async def predict(self, payload, headers=None, response_headers=None):
        answer = self._predict({tensor.name: tensor.as_numpy() for tensor in payload.inputs})
        output = kserve.InferOutput("output", list(answer.shape), "FP32")
        output.set_data_from_numpy(answer, binary_data=True)
        return kserve.InferResponse(payload.id or "", self.name, [output], use_binary_outputs=True)


def keep_to_loopback():
    """KServe has no option for its address, and binds every interface."""
    server, add_port, config = grpc.aio._server.Server, grpc.aio._server.Server.add_insecure_port, uvicorn.Config
    server.add_insecure_port = lambda self, address: add_port(self, "127.0.0.1:" + address.rpartition(":")[2])
    uvicorn.Config = lambda *args, **options: config(*args, **options | {"host": "127.0.0.1"})


if __name__ == "__main__":
    keep_to_loopback()
    server = kserve.ModelServer(enable_latency_logging=False)
    for logger in (kserve.logging.logger, kserve.logging.trace_logger):
        logger.setLevel("WARNING")
    server.start([Model()])
