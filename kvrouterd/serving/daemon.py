"""A daemon's life: logging, the event loop, background tasks and a clean stop."""

import asyncio
import gc
import logging
import platform
import resource
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import uvloop
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, disable_created_metrics

from kvrouterd.serving import systemd
from kvrouterd.serving.security import refused_calls
from kvrouterd_client._protocol.version import __version__

log = logging.getLogger(__name__)

# The event loop holds tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


def run_daemon(daemon: AbstractAsyncContextManager[None]) -> None:
    """Keeps `daemon` open until SIGTERM or SIGINT."""

    async def serve() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with daemon:
            # What start-up loaded is never garbage, and scanning it would stall transfers.
            gc.freeze()
            systemd.notify("READY=1")
            spawn(systemd.feed_watchdog())
            await stop.wait()
            systemd.notify("STOPPING=1")
            log.info("stopping")

    # Each client, link and request takes descriptors, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    uvloop.run(serve())


def spawn(job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(job)
    _tasks.add(task)
    task.add_done_callback(_reap)
    return task


@asynccontextmanager
async def background_tasks() -> AsyncIterator[None]:
    """On the way out, ends every task that `spawn` started."""
    try:
        yield
    finally:
        while _tasks:
            for task in _tasks:
                task.cancel()
            await asyncio.wait(_tasks)


def new_registry(role: str) -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(refused_calls)
    build = Gauge("kvrouterd_build_info", "Always 1.", ["role", "version", "python"], registry=registry)
    build.labels(role, __version__, platform.python_version()).set(1)
    return registry


def _reap(task: asyncio.Task[None]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed", exc_info=error)
