"""Steady gRPC traffic for a served `tanh_net`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np


@contextmanager
def traffic(*clients, rows=32, pause=0.1):
    """Send each client fresh normal rows after every pause. A request that fails, fails the test."""
    stop, random = threading.Event(), np.random.default_rng(7)

    def send():
        while not stop.wait(pause):
            for client in clients:
                client.infer(x=random.standard_normal((rows, 64), dtype=np.float32))

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield
        finally:
            stop.set()
            sending.result()
