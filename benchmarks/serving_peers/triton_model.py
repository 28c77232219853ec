"""The model for Triton's Python backend. Its dynamic batcher hands over requests of equal shape together."""

import os

import numpy as np
import triton_python_backend_utils as backend

from serving_peers import models


class TritonPythonModel:
    def initialize(self, _):
        self._predict = models.load(os.environ["BENCH_MODEL"], os.environ["BENCH_FOLDER"])

    def execute(self, requests):
        inputs = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        answer = self._predict({name: np.concatenate([arrays[name] for arrays in inputs]) for name in inputs[0]})
        responses, end = [], 0
        for arrays in inputs:
            start, end = end, end + len(next(iter(arrays.values())))
            responses.append(backend.InferenceResponse([backend.Tensor("output", answer[start:end])]))
        return responses
