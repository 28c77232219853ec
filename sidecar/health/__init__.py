"""Windows, the baseline and the verdict. NumPy only, and with no clock of its own."""

from sidecar.health.baseline import Baseline
from sidecar.health.judge import Judge
from sidecar.health.policy import PolicyFile
from sidecar.health.snapshot import Snapshot

__all__ = ["Baseline", "Judge", "PolicyFile", "Snapshot"]
