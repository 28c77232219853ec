"""The model as an MLServer runtime."""

import os

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from serving_peers import models


class Runtime(MLModel):
    async def load(self):
        self._predict = models.load(os.environ["BENCH_MODEL"], os.environ["BENCH_FOLDER"])
        return True

    async def predict(self, payload):
        answer = self._predict({tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs})
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("output", answer)])
