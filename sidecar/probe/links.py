"""Hooks that wrap a module's call, and that no copy or pickle of the module keeps.

They sit where `Module.compile()` puts its function, which `Module.__call__` tries first. Unlike an entry in
`_forward_hooks`, that keeps torch's fast paths on, costs a fifth as much to attach and call, and can wrap the call.
"""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

SLOT = "_compiled_call_impl"
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Link:
    __slots__ = ("inner", "module", "own_call", "state")

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.state = module.__dict__
        self.own_call: Callable[..., Any] = module._call_impl
        self.inner: Callable[..., Any] | None = None
        """What was in the slot before: another Link, or a compiled function."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def attached(self) -> bool:
        link = self.state.get(SLOT)
        while link is not self and isinstance(link, Link):
            link = link.inner
        return link is self


def attach(links: Iterable[Link]) -> None:
    """Call with the lock held, like `detach`."""
    for link in links:
        link.inner = link.state.get(SLOT)
        link.state[SLOT] = link


def detach(links: Iterable[Link]) -> None:
    for link in links:
        outer = link.state.get(SLOT)
        if outer is not link:
            while isinstance(outer, Link) and outer.inner is not link:
                outer = outer.inner
            if isinstance(outer, Link):
                outer.inner = link.inner
        elif link.inner is None:
            del link.state[SLOT]
        else:
            link.state[SLOT] = link.inner


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """What `Module.compile()` left under any Links."""
    call = module.__dict__.get(SLOT)
    while isinstance(call, Link):
        call = call.inner
    return call


def unwatched_call(module: nn.Module) -> Callable[..., Any]:
    """Calls the module without a monitor of it noticing."""
    return (compiled_call(module) or module._call_impl) if SLOT in module.__dict__ else module
