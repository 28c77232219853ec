import pytest
import torch
from fastapi.testclient import TestClient

from examples.fastapi_app import app, model
from sidecar import Baseline
from tests.models import normal_rows


@pytest.mark.parametrize(("scale", "status", "culprit"), [(1, "ok", None), (255, "critical", "input")])
def test_the_app_answers_as_before_and_reports_on_its_layers(tmp_path, monkeypatch, scale, status, culprit):
    Baseline.record(model, normal_rows(1000, 4).split(100)).save(tmp_path / "baseline")
    monkeypatch.setenv("BASELINE", str(tmp_path / "baseline"))
    rows = scale * normal_rows(256, 4, seed=2)
    with torch.no_grad():
        unwatched = model(rows).tolist()

    with TestClient(app) as client:
        assert client.post("/predict", json={"rows": rows.tolist()}).json() == unwatched
        report, metrics = client.get("/report").json(), client.get("/metrics").text

    assert (report["status"], report["culprit"], report["samples"]) == (status, culprit, 256)
    assert 'sidecar_layer_std{layer="1",model="ranker"}' in metrics
    assert ("sidecar_incident{" in metrics) == (status == "critical")
