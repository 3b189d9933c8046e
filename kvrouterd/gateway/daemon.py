"""The gateway daemon: puts the parts together, and takes them apart in reverse."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager

from kvrouterd.gateway import explain
from kvrouterd.gateway.admission import Admission
from kvrouterd.gateway.checks import Checks
from kvrouterd.gateway.dispatch import Dispatcher
from kvrouterd.gateway.envoy import add_processor
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.front import Front, front_server
from kvrouterd.gateway.index import Index
from kvrouterd.gateway.local_tokenizer import LocalTokenizer
from kvrouterd.gateway.metrics import GatewayMetrics
from kvrouterd.gateway.picker import Picker
from kvrouterd.gateway.planner import Planner
from kvrouterd.gateway.prefill import Prefills
from kvrouterd.gateway.probe import Probes
from kvrouterd.gateway.problems import FIXES, Problems
from kvrouterd.gateway.proxy import Proxy
from kvrouterd.gateway.tokens import Tokens
from kvrouterd.gateway.upstream import open_upstream, read_key
from kvrouterd.serving.daemon import background_tasks, spawn
from kvrouterd.serving.servers import grpc_server, http_server
from kvrouterd.serving.settings.schema import GatewaySettings

log = logging.getLogger(__name__)

_MAX_THREADS = 8


@asynccontextmanager
async def running_gateway(settings: GatewaySettings) -> AsyncIterator[None]:
    local = {model: LocalTokenizer(name) for model, name in settings.tokenizer_by_model.items()}
    async with AsyncExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))))
        upstream = await stack.enter_async_context(open_upstream(read_key(settings.engine_key_file)))
        await stack.enter_async_context(background_tasks())
        metrics = GatewayMetrics()
        index = Index(settings.routers)
        fleet = Fleet(index, upstream, settings.role_by_url, settings.tenant)
        tokens = Tokens(upstream, local, threads)
        checks = Checks(metrics.checks)
        probes = Probes(fleet, index, upstream, metrics.checks)
        planner = Planner(fleet, index, tokens, checks, threads, settings.weight_cache)
        problems = Problems(
            f"{socket.gethostname()}:{settings.listen.port}", fleet, index, tokens, checks, probes
        )
        fleet.own_status = problems.status
        metrics.watch(
            "problems",
            "What keeps it from routing by cache.",
            "kind",
            FIXES,
            lambda: (kind for kind, _ in problems.current()),
        )
        metrics.watch(
            "engines",
            "Engines and data-parallel ranks.",
            "state",
            ("up", "down"),
            lambda: ("down" if engine.server.failure else "up" for engine in fleet.engines()),
        )
        prefills = Prefills(planner, index, upstream, settings.engine_timeout_s, metrics.prefills)
        dispatcher = Dispatcher(planner, prefills, checks, metrics)
        admission = Admission(settings.max_requests, settings.max_body_bytes, metrics)
        proxy = Proxy(fleet, planner, dispatcher, upstream, metrics, settings.engine_timeout_s)
        front = Front(admission, fleet, proxy, upstream)

        ready = asyncio.Event()
        routes = explain.routes(planner, problems)
        await stack.enter_async_context(http_server(settings.http, metrics.registry, ready, routes))
        if settings.https:
            await stack.enter_async_context(
                http_server(settings.https, metrics.registry, ready, routes, tls=True)
            )
        await fleet.start()
        # The two listeners drain at the same time.
        front_stack, picker_stack = AsyncExitStack(), AsyncExitStack()
        stack.push_async_callback(lambda: asyncio.gather(front_stack.aclose(), picker_stack.aclose()))
        await front_stack.enter_async_context(front_server(settings, front.handle))
        if settings.picker_listen:
            picker = Picker(admission, planner, dispatcher, settings.engine_timeout_s)
            await picker_stack.enter_async_context(
                grpc_server(
                    settings.picker_listen, {add_processor: picker}, is_public=True, drain_s=settings.drain_s
                )
            )
            log.info("Endpoint Picker on %s", settings.picker_listen)
        spawn(probes.run())
        spawn(problems.keep_logging())
        ready.set()
        stack.callback(ready.clear)
        log.info("gateway ready: requests on %s, HTTP on %s", settings.listen, settings.http)
        yield
