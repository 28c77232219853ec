"""The part of a monitor that runs inside the model's call. It queues what it sees, and judges nothing."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from threading import get_ident
from time import monotonic, time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sidecar.kernels.finite import plainly_finite
from sidecar.kernels.transfer import Stopwatch
from sidecar.monitor.guard import BadReply, Guard
from sidecar.monitor.replays import Arguments, Autocast, Replays, as_the_caller, autocast_state
from sidecar.monitor.sampler import Sampler
from sidecar.probe import Probe
from sidecar.probe.links import Link
from sidecar.probe.pending import Pending, join
from sidecar.probe.shadow import Unrepeatable, copy_arguments
from sidecar.records import Observation
from sidecar.records.observation import NONFINITE

paused: ContextVar[frozenset[int]] = ContextVar("sidecar_paused", default=frozenset())
"""The ids of the observers that this thread or task has paused."""

# At this many bytes of results the monitor's thread is woken; at four times as many, the caller helps it.
_BACKLOG_BYTES = 4 << 20
_MOST_REPLAYS = 4
_RETRY_SECONDS = 60.0
_TRACE_SECONDS = 5.0
_CALLS_AFTER_NAN = 16


class Nonfinite(NamedTuple):
    """An unobserved call's bad reply, in the terms of `Judge.add_nonfinite`."""

    now: float
    layer: str | None
    values: int
    from_input: bool
    observation: Observation | None = None


class Observer(Link):
    def __init__(self, probe: Probe, start: Callable[[], None], fold: Callable[[], None]) -> None:
        """`start` is called at a process's first call. `fold` takes results off the queues, if it can at once."""
        super().__init__(probe.model)
        self.probe, self._start, self._fold = probe, start, fold

    def reset(self, sampler: Sampler) -> None:
        self.sampler, self.replays = sampler, Replays()
        self.guard = Guard(self.probe.selection.output_kind, self._on_bad_reply)
        self.results: deque[Pending] = deque()
        self.bad_replies: deque[Nonfinite] = deque(maxlen=1 << 14)
        self.wake = threading.Event()
        self.started = False
        self.observed_calls = self.backlog_bytes = 0
        self._unrepeatable_until = 0.0
        self._next_trace = {True: 0.0, False: 0.0}
        self._suspects: deque[BadReply] = deque(maxlen=64)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.inner or self.own_call
        if is_dynamo_compiling():
            return call(*args, **kwargs)
        thread, replays = get_ident(), self.replays
        if thread in replays.callers:  # the model calls itself
            return call(*args, **kwargs)
        replays.callers.add(thread)
        try:
            if replays.closed:
                replays.queue_up(thread)
            if (pauses := paused.get()) and id(self) in pauses:
                return call(*args, **kwargs)
            if not self.started:
                self._start()
            if not self.sampler.due():
                output = call(*args, **kwargs)
                return (
                    output if type(output) is Tensor and plainly_finite(output) else self._guarded(output, args, kwargs)
                )
            output = self._observed(call, args, kwargs)
        finally:
            replays.callers.discard(thread)
        if len(replays.jobs) >= _MOST_REPLAYS:
            replays.run()
        if self.backlog_bytes > 4 * _BACKLOG_BYTES:
            self._fold()
        return output

    def _guarded(self, output: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        try:
            self.guard.check(output, args, kwargs)
        except Exception as error:
            if not _recorded():
                self.probe.fail(error)
        return output

    def _observed(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if _recorded():
            return call(*args, **kwargs)
        if self.probe.needs_shadow and monotonic() >= self._unrepeatable_until:
            if len(self.replays.jobs) > _MOST_REPLAYS:
                return self._guarded(call(*args, **kwargs), args, kwargs)
            if copies := self._copy((args, kwargs)):
                stopwatch = Stopwatch(self.probe.device)
                output = call(*args, **kwargs)
                self._later(partial(self._replay, copies, stopwatch.stop()), autocast_state())
                return self._guarded(output, args, kwargs)
        output, pending = self.probe.record(call, args, kwargs)
        if pending is not None:
            self._queue(pending)
        return output

    def _queue(self, pending: Pending) -> None:
        pending.time = time()
        self.sampler.count(pending.samples)
        self.observed_calls += 1
        self.backlog_bytes += pending.size
        self.results.append(pending)
        if self.backlog_bytes > _BACKLOG_BYTES:
            self.wake.set()

    def _copy(self, arguments: Arguments) -> Arguments | None:
        try:
            return copy_arguments(arguments)
        except Unrepeatable as reason:
            if self.probe.needs_shadow:
                self.probe.cannot_repeat(reason)
        except Exception as error:
            self.probe.fail(error)
        return None

    def _later(self, job: Callable[[], None], autocast: Autocast) -> None:
        stream = torch.cuda.current_stream(self.probe.device) if self.probe.device.type == "cuda" else None

        def run() -> None:
            try:
                with as_the_caller(autocast, stream):
                    job()
            except Exception as error:
                self.probe.fail(error)

        self.replays.jobs.append(run)
        self.wake.set()

    def _replay(self, copies: Arguments, first_pass: Stopwatch) -> None:
        try:
            pending = self.probe.replay(*copies)
        except Unrepeatable as reason:
            self._unrepeatable_until = monotonic() + _RETRY_SECONDS
            self.probe.cannot_repeat(reason)
        else:
            if pending is not None:
                pending.first_pass = first_pass
                self._queue(pending)

    def _on_bad_reply(self, reply: BadReply) -> None:
        if reply.on_device:
            # Looking at its inputs means waiting for the device, which a call must not do.
            self._suspects.append(reply)
            self.wake.set()
        else:
            self._investigate(reply)

    def investigate(self) -> None:
        """Follow up the bad replies that a CUDA device has flagged."""
        self.guard.poll()
        while self._suspects:
            self._investigate(self._suspects.popleft())

    def _investigate(self, reply: BadReply) -> None:
        from_input = reply.arguments is not None and self.probe.given_nonfinite(*reply.arguments)
        found = Nonfinite(time(), None, reply.values, from_input)
        # Apart, so that one caller's bad inputs cannot use up the passes that name the model's own fault.
        if monotonic() >= self._next_trace[from_input] and len(self.replays.jobs) <= _MOST_REPLAYS:
            self._next_trace[from_input] = monotonic() + _TRACE_SECONDS
            if reply.arguments and (copies := self._copy(reply.arguments)):
                self._later(partial(self._trace, copies, found), reply.autocast)
            else:
                self.sampler.force(_CALLS_AFTER_NAN)
        self.bad_replies.append(found)

    def _trace(self, copies: Arguments, found: Nonfinite) -> None:
        try:
            pending = self.probe.replay(*copies)
        except Unrepeatable:
            pending = None
        if pending is not None:
            observation = join([pending])
            counts = observation.sums[..., NONFINITE].sum(1)
            for layer, count in zip(observation.layout.layers, counts, strict=True):
                if count and layer.role != "input":
                    self.bad_replies.append(
                        found._replace(layer=layer.name, values=int(count), observation=observation)
                    )
                    return
        self.sampler.force(_CALLS_AFTER_NAN)


def _recorded() -> bool:
    """Whether the call is being traced, exported or captured into a graph, and so holds no real values."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or torch._C._functorch.peek_interpreter_stack():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
