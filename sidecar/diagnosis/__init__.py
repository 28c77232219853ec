"""Why a model is unstable, and how to repair it."""

from sidecar.diagnosis.analysis import diagnose
from sidecar.diagnosis.calibration import Calibration, calibrate
from sidecar.diagnosis.initial import Choice, init_weights
from sidecar.diagnosis.records import Diagnosis

__all__ = ["Calibration", "Choice", "Diagnosis", "calibrate", "diagnose", "init_weights"]
