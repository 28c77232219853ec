"""The plain data that flows between the parts. NumPy only."""

from sidecar.records.observation import Layer, Layout, Observation
from sidecar.records.report import Coverage, Finding, LayerReport, ModelInfo, Report

__all__ = ["Coverage", "Finding", "Layer", "LayerReport", "Layout", "ModelInfo", "Observation", "Report"]
