"""Watching a model while it is called: sampler + probe + windows -> report."""

from sidecar.monitor.monitor import Monitor, watch

__all__ = ["Monitor", "watch"]
