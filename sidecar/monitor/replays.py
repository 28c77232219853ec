"""Second passes: queued by a call, and run later while no call is in flight."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]
Autocast = tuple[tuple[str, torch.dtype], ...]

_DRAIN_SECONDS = 10.0


def autocast_state() -> Autocast:
    if not torch._C._is_any_autocast_enabled():
        return ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))


@contextmanager
def as_the_caller(autocast: Autocast, stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Autocast and the current stream belong to a thread, so a pass on another thread must take them over."""
    with ExitStack() as stack:
        for kind, dtype in autocast:
            stack.enter_context(torch.autocast(kind, dtype))
        if stream is not None:
            stack.enter_context(torch.cuda.stream(stream))
        yield


class Replays:
    """Keeps second passes apart from calls, so that the two never need their memory at once.

    A caller adds itself to `callers`, and then calls `queue_up` if `closed` is set. That takes no lock otherwise.
    """

    def __init__(self) -> None:
        self.callers: set[int] = set()
        self.closed = False
        self.jobs: deque[Callable[[], None]] = deque()
        self._running = threading.Lock()

    def queue_up(self, thread: int) -> None:
        while self.closed:
            self.callers.discard(thread)
            with self._running:
                self.callers.add(thread)

    def run(self) -> None:
        """Run the jobs that are queued now. They are dropped if some call does not end."""
        with self._running:
            if not self.jobs:
                return
            self.closed = True
            try:
                deadline = time.monotonic() + _DRAIN_SECONDS
                while self.callers:
                    if time.monotonic() > deadline:
                        self.jobs.clear()
                        return
                    time.sleep(0.0002)
                for _ in range(len(self.jobs)):
                    self.jobs.popleft()()
            finally:
                self.closed = False
