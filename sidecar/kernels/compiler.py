"""Compiles kernels off the request's path."""

import logging
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Kernel = TypeVar("Kernel")

log = logging.getLogger("sidecar")


class Compiler(Generic[Key, Kernel]):
    def __init__(self, build: Callable[[Key], Kernel]) -> None:
        self._build = build
        self.ready: dict[Key, Kernel] = {}
        self._start()
        os.register_at_fork(before=self.finish, after_in_child=self._start)

    def _start(self) -> None:
        self._thread = ThreadPoolExecutor(1, "sidecar-compile")
        self._jobs: dict[Key, Future[None]] = {}

    def get(self, key: Key, wait: bool = False) -> Kernel | None:
        """The kernel, or None while it compiles, and if it cannot be compiled."""
        if (kernel := self.ready.get(key)) is not None:
            return kernel
        if key not in self._jobs:
            self._jobs[key] = self._thread.submit(self._compile, key)
        if wait:
            self._jobs[key].result()
        return self.ready.get(key)

    def finish(self) -> None:
        """Wait for every kernel that has been asked for."""
        for job in list(self._jobs.values()):
            job.result()

    def _compile(self, key: Key) -> None:
        try:
            self.ready[key] = self._build(key)
        except Exception as error:
            log.warning("cannot compile the kernel for %s, so slower torch operations stand in: %s", key, error)
