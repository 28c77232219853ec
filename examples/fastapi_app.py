"""`sidecar.watch` inside a server of your own.

uvicorn examples.fastapi_app:app --port 8000
curl localhost:8000/predict --json '{"rows": [[0.1, 0.2, 0.3, 0.4]]}'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import torch
from fastapi import Body, FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from torch import nn

import sidecar

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3)).eval()


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with sidecar.watch(model, baseline=os.environ.get("BASELINE"), name="ranker") as app.state.monitor:
        with app.state.monitor.paused():  # A warm-up is not traffic.
            model(torch.zeros(1, 4))
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/predict")
def predict(
    rows: Annotated[list[tuple[float, float, float, float]], Body(embed=True, min_length=1)],
) -> list[list[float]]:
    with torch.inference_mode():
        return model(torch.tensor(rows)).tolist()


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


@app.get("/report")
def report() -> dict:
    return app.state.monitor.report().to_dict()
