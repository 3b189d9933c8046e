"""Sends a request to its engine, and passes the reply's bytes on as they come."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

from kvrouterd.gateway.checks import TAIL_BYTES
from kvrouterd.gateway.choice import Option
from kvrouterd.gateway.dispatch import MAX_ATTEMPTS, ROUTE_HEADER, Dispatcher
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.metrics import GatewayMetrics
from kvrouterd.gateway.planner import Plan, Planner
from kvrouterd.gateway.request import UPLOAD_ROUTES, RefusalError, Request
from kvrouterd.gateway.tracing import engine_span
from kvrouterd.gateway.upstream import CONNECT_TIMEOUT_S, HTTP_ERRORS, Upstream, describe_http
from kvrouterd_client._protocol.spans import Span

log = logging.getLogger(__name__)

_BUSY_STATUSES = (429, 503)
_REPLY_HEADERS = ("content-type", "retry-after", "www-authenticate", "x-request-id", "cache-control")


class _NoReplyError(Exception):
    """The engine gave the caller nothing, so another may be tried."""


class Proxy:
    """Tries a request's engines in turn, until one has sent the first byte of a reply."""

    def __init__(
        self,
        fleet: Fleet,
        planner: Planner,
        dispatcher: Dispatcher,
        upstream: Upstream,
        metrics: GatewayMetrics,
        timeout_s: float,
    ) -> None:
        self._fleet = fleet
        self._planner = planner
        self._dispatcher = dispatcher
        self._upstream = upstream
        self._metrics = metrics
        self._timeout_s = timeout_s
        self._timeout = aiohttp.ClientTimeout(None, sock_connect=CONNECT_TIMEOUT_S, sock_read=timeout_s)

    async def serve(self, incoming: web.Request, request: Request) -> tuple[web.StreamResponse, str]:
        """Returns the response, and its outcome for the metrics. Raises RefusalError before any byte."""
        dispatch = await self._dispatcher.choose(request, self._planner.engines_for(request.model))
        plan = dispatch.plan
        options = [each for each in plan.options if not each.engine.server.failure][:MAX_ATTEMPTS]
        cause = "it went down"
        for option in options:
            job = self._planner.commit(plan, option)
            try:
                added = dispatch.added_fields(option)
                may_retry = option is not options[-1]
                with engine_span("gateway.engine", request, option) as span:
                    reply, first = await self._open(request, option, added, span, may_retry)
                    async with reply:
                        span.mark("first_byte")
                        self._dispatcher.count_start(dispatch, option, job, reply.status)
                        route = dispatch.route(option)
                        response, outcome = await self._relay(incoming, plan, option, reply, first, route)
                        span.end(outcome, http_status=reply.status)
                        return response, outcome
            except _NoReplyError as error:
                cause = str(error)
            finally:
                option.engine.backlog.end(job, time.monotonic())
        raise RefusalError(502, "engine_unreachable", f"no engine took the request: {cause}")

    async def _open(
        self, request: Request, option: Option, added: Mapping[str, Any], span: Span, may_retry: bool
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """A stream's headers come before its prefill, so this waits for the body's first bytes too."""
        engine = option.engine
        headers = request.headers | engine.headers | span.headers
        data: bytes | aiohttp.FormData
        if request.path in UPLOAD_ROUTES:
            data = _form(request.fields)
        else:
            data = request.body(added)
            headers["content-type"] = "application/json"
        reply = None
        try:
            reply = await self._upstream.session.post(
                engine.server.url + request.path,
                data=data,
                headers=headers,
                timeout=self._timeout,
                allow_redirects=False,
            )
            if may_retry and reply.status in _BUSY_STATUSES:
                self._metrics.retries["busy"] += 1
                raise _NoReplyError(f"it answered {reply.status}")
            return reply, await reply.content.readany()
        except BaseException as error:
            if reply:
                reply.close()
            if isinstance(error, aiohttp.SocketTimeoutError):
                # It may still be at work, and another engine would double that.
                raise RefusalError(
                    504, "engine_timeout", f"the engine was silent for {self._timeout_s:g} s"
                ) from None
            if not isinstance(error, HTTP_ERRORS):
                raise
            # One connection may break for reasons of its own, which the health check will tell.
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                self._fleet.mark_down(engine.server, describe_http(error))
            self._metrics.retries["connection"] += may_retry
            raise _NoReplyError(describe_http(error)) from None

    async def _relay(
        self,
        incoming: web.Request,
        plan: Plan,
        option: Option,
        reply: aiohttp.ClientResponse,
        chunk: bytes,
        route: str,
    ) -> tuple[web.StreamResponse, str]:
        headers = {name: reply.headers[name] for name in _REPLY_HEADERS if name in reply.headers}
        headers[ROUTE_HEADER] = route
        outcome = "ok" if reply.status < 400 else "engine_error"
        if reply.content.at_eof():
            self._dispatcher.check(plan, option, chunk[-TAIL_BYTES:])
            return web.Response(body=chunk, status=reply.status, headers=headers), outcome
        response = web.StreamResponse(status=reply.status, headers=headers)
        before = last = b""
        try:
            await response.prepare(incoming)
            while chunk:
                async with asyncio.timeout(self._timeout_s):
                    await response.write(chunk)
                before, last = (before + last)[-TAIL_BYTES:], chunk
                try:
                    chunk = await reply.content.readany()
                except HTTP_ERRORS as error:
                    await _break_off(incoming, response, option, describe_http(error))
                    return response, "broken"
        except (ConnectionError, TimeoutError):  # The caller has left, or has stopped reading.
            if incoming.transport:
                incoming.transport.abort()
            return response, "cancelled"
        self._dispatcher.check(plan, option, (before + last)[-TAIL_BYTES:])
        return response, outcome


async def _break_off(incoming: web.Request, response: web.StreamResponse, option: Option, cause: str) -> None:
    """Closes the connection in mid-body, so that the caller cannot take a part for the whole."""
    log.warning("engine %s broke off a reply: %s", option.engine.name, cause)
    if response.content_type == "text/event-stream":
        with suppress(ConnectionError):
            error = RefusalError(502, "engine_unreachable", f"the engine broke off its reply: {cause}")
            await response.write(b"\n\ndata: " + error.to_json() + b"\n\n")
    if incoming.transport:
        incoming.transport.close()


def _form(fields: Mapping[str, Any]) -> aiohttp.FormData:
    form = aiohttp.FormData(default_to_multipart=True)
    for name, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, web.FileField):
                value.file.seek(0)
                form.add_field(
                    name, value.file.read(), filename=value.filename, content_type=value.content_type
                )
            else:
                form.add_field(name, value)
    return form
