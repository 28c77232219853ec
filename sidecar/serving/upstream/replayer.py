"""The server's end of the local copy: feeds it a bounded queue, asks it for reports, and restarts it."""

import logging
import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sidecar.errors import ModelError, SidecarError
from sidecar.records import Coverage, ModelInfo
from sidecar.serving.logs import log
from sidecar.serving.upstream import child

_QUEUE_REQUESTS = 64
_QUEUE_BYTES = 64 * 2**20
_ANSWER_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 60.0


class Absent(SidecarError):
    """The local copy has died, is loading again, or does not answer."""


class Replayer:
    """`done` is called with each replay's result, on a thread of this object's."""

    def __init__(self, load: child.Load, limit: int, timeout: float, done: Callable[[child.Replayed], None]) -> None:
        self._load, self._limit, self._timeout, self._done = load, limit, timeout, done
        self._queue: deque[tuple[bytes, bytes | None]] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._asking = threading.Lock()
        self._closed = threading.Event()
        self._process: Any = None
        self._running = self._unanswered = False

    def start(self) -> tuple[ModelInfo, Coverage]:
        loaded = self._spawn()
        threading.Thread(target=self._supervise, name="sidecar-replay", daemon=True).start()
        return loaded

    def offer(self, request: bytes, response: bytes | None) -> bool:
        """False if replay has fallen behind. It never waits for the local copy."""
        size = len(request) + len(response or b"")
        with self._changed:
            full = len(self._queue) >= _QUEUE_REQUESTS or (self._queue and self._queued_bytes + size > _QUEUE_BYTES)
            if full or not self._running:
                return False
            self._queue.append((request, response))
            self._queued_bytes += size
            self._changed.notify()
        return True

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of the LocalCopy."""
        with self._asking, suppress(EOFError, OSError):
            # An answer that came too late for its caller is discarded.
            if self._unanswered and self._questions.poll(_ANSWER_SECONDS):
                self._questions.recv()
                self._unanswered = False
            if self._running and not self._unanswered:
                self._questions.send((method, args))
                self._unanswered = not self._questions.poll(_ANSWER_SECONDS)
                if not self._unanswered:
                    if isinstance(answer := self._questions.recv(), SidecarError):
                        raise answer
                    return answer
        raise Absent("the local copy has stopped or does not answer; requests are still forwarded")

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()
        self._kill()

    def _spawn(self) -> tuple[ModelInfo, Coverage]:
        # Not a fork, which neither gRPC nor CUDA survives.
        context = multiprocessing.get_context("spawn")
        (work, their_work), (questions, their_questions) = context.Pipe(), context.Pipe()
        process = context.Process(target=child.main, args=(self._load, self._limit, their_work, their_questions))
        process.daemon = True
        with self._changed, their_work, their_questions:
            if self._closed.is_set():
                raise Absent("the server is stopping")
            process.start()
            self._process = process
        try:
            loaded = work.recv()
        except (EOFError, OSError):
            process.join()
            raise ModelError(f"the local copy's process ended with status {process.exitcode} while loading") from None
        if isinstance(loaded, SidecarError):
            raise loaded
        with self._asking:
            self._work, self._questions = work, questions
            self._running, self._unanswered = True, False
        return loaded

    def _supervise(self) -> None:
        pause = 0.5
        while not self._closed.is_set():
            started = time.monotonic()
            try:
                if not self._running:
                    self._spawn()
                self._feed()
            except (EOFError, OSError, SidecarError) as error:
                if not self._closed.is_set():
                    cause = str(error) or "its process ended"
                    log("the local copy will be started again", logging.ERROR, cause=cause)
            self._kill()
            lasted = time.monotonic() - started > _LONGEST_PAUSE_SECONDS
            pause = 1.0 if lasted else min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._closed.wait(pause)

    def _feed(self) -> None:
        while not self._closed.is_set():
            with self._changed:
                if not self._queue:
                    self._changed.wait(1.0)
                    if not self._process.is_alive():
                        raise Absent(f"its process ended with status {self._process.exitcode}")
                    continue
                request, response = self._queue.popleft()
                self._queued_bytes -= len(request) + len(response or b"")
            replayed = child.Replayed(failure="the local copy crashes or hangs")
            try:
                self._work.send((request, response))
                if not self._work.poll(self._timeout):
                    raise Absent(f"a replay took longer than --forward-timeout, {self._timeout:g} s")
                replayed = self._work.recv()
            finally:
                self._done(replayed)

    def _kill(self) -> None:
        self._running = False
        if self._process is not None:
            self._process.kill()
            self._process.join()
