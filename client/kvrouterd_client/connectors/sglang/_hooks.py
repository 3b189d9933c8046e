"""Listens to SGLang's scheduler, where its plug-in interfaces say too little."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def scheduler_class() -> Any:
    """None in a process that runs no scheduler."""
    return getattr(sys.modules.get("sglang.srt.managers.scheduler"), "Scheduler", None)


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Has `wrapper` run in place of a method, with the bound method as its first argument.

    Returns how to undo that.
    """
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(self: Any, *arguments: Any, **options: Any) -> Any:
        return wrapper(method.__get__(self), *arguments, **options)

    setattr(owner, name, wrapped)
    return lambda: setattr(owner, name, method)


def watch_arrivals(tell: Callable[[Any], None]) -> Callable[[], None]:
    """Calls `tell` with each request as it is queued, before a cache sees it. Returns how to stop."""
    if not (scheduler := scheduler_class()):
        return lambda: None

    def tell_and_prefetch(prefetch: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        tell(request)
        return prefetch(request, *arguments, **options)

    return wrap(scheduler, "_prefetch_kvcache", tell_and_prefetch)


def watch_load(tell: Callable[[int], None]) -> Callable[[], None]:
    """Calls `tell` with the number of requests in each of SGLang's own snapshots. Returns how to stop."""

    def publish_and_tell(publish: Any, *arguments: Any, **options: Any) -> Any:
        if snapshot := publish(*arguments, **options):
            tell(snapshot.num_running_reqs + snapshot.num_waiting_reqs)
        return snapshot

    return wrap(scheduler_class(), "publish_load_snapshot", publish_and_tell)
