"""The Endpoint Picker of the Gateway API Inference Extension: it chooses, and Envoy carries the bytes."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from kvrouterd.gateway.admission import BODY_TIMEOUT_S, Admission, Ticket, too_slow
from kvrouterd.gateway.checks import TAIL_BYTES
from kvrouterd.gateway.choice import Option
from kvrouterd.gateway.dispatch import MAX_ATTEMPTS, ROUTE_HEADER, Dispatch, Dispatcher
from kvrouterd.gateway.endpoints import Endpoints
from kvrouterd.gateway.envoy import SERVICE, Exchange, ExchangeEndedError
from kvrouterd.gateway.planner import Planner
from kvrouterd.gateway.request import UPLOAD_ROUTES, RefusalError, Request, check_route
from kvrouterd.gateway.tracing import describe_engine, engine_span, request_span
from kvrouterd_client._protocol.spans import Span

_MODELS = "/v1/models"
# The proxy's own, which it needs after the picker has answered.
_PROXY_HEADERS = (":", "x-envoy-", "x-forwarded-")


class Picker:
    """Serves one stream for each request, from its headers to the end of its reply."""

    service_name = SERVICE

    def __init__(
        self, admission: Admission, planner: Planner, dispatcher: Dispatcher, timeout_s: float
    ) -> None:
        self._admission = admission
        self._planner = planner
        self._dispatcher = dispatcher
        self._timeout_s = timeout_s
        self._endpoints = Endpoints()

    async def process(self, _: Any, context: Any) -> None:
        exchange = Exchange(context)
        with suppress(ExchangeEndedError):
            try:
                with self._admission.admit() as ticket, suppress(ExchangeEndedError):
                    await self._serve(exchange, ticket)
            except RefusalError as refusal:
                await exchange.refuse(refusal)
            except Exception:  # Admission has logged it. gRPC's own log could quote the prompt.
                await exchange.refuse(RefusalError(500, "internal_error", "the gateway's log has the cause"))

    async def _serve(self, exchange: Exchange, ticket: Ticket) -> None:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                headers = await exchange.read_headers("request")
                ticket.span = request_span(headers.get(":path", "").partition("?")[0], headers)
                request = await self._read_request(exchange, headers, ticket)
        except TimeoutError:
            raise too_slow() from None
        request.span = ticket.span
        dispatch, by_endpoint = await self._choose(request, exchange.subset)
        option = next(iter(by_endpoint.values()))
        job = self._planner.commit(dispatch.plan, option)
        span = engine_span("gateway.engine", request, option)
        try:
            await _pass_request(exchange, headers, dispatch, by_endpoint, span)
            async with asyncio.timeout(self._timeout_s):
                status = (await exchange.read_headers("response")).get(":status", "")
            if (served := by_endpoint.get(exchange.served_by, option)) is not option:
                option.engine.backlog.end(job, time.monotonic())
                option, job = served, self._planner.commit(dispatch.plan, served)
                describe_engine(span, option)
            await exchange.write_headers("response", {ROUTE_HEADER: dispatch.route(option)})
            code = int(status) if status.isdecimal() else 200
            outcome = "ok" if code < 400 else "engine_error"
            span.set(http_status=code)
            tail = b""
            while not exchange.has_ended["response"]:
                async with asyncio.timeout(self._timeout_s):
                    chunk = await exchange.read_chunk("response")
                if chunk and not tail:
                    span.mark("first_byte")
                    self._dispatcher.count_start(dispatch, option, job, code)
                tail = (tail + chunk)[-TAIL_BYTES:]
                # Envoy may end the stream as soon as it has the last chunk.
                if exchange.has_ended["response"]:
                    ticket.outcome = outcome
                    self._dispatcher.check(dispatch.plan, option, tail)
                await exchange.write_body("response", chunk)
            ticket.outcome = outcome
        except TimeoutError:
            span.end("failed")
            raise RefusalError(
                504, "engine_timeout", f"the engine was silent for {self._timeout_s:g} s"
            ) from None
        finally:
            span.end(ticket.outcome)
            option.engine.backlog.end(job, time.monotonic())

    async def _read_request(self, exchange: Exchange, headers: dict[str, str], ticket: Ticket) -> Request:
        method, path = headers.get(":method", ""), headers.get(":path", "").partition("?")[0]
        if (method, path) == ("GET", _MODELS) and exchange.has_ended["request"]:
            return Request.of(path, {}, headers)
        check_route(method, path)
        if path in UPLOAD_ROUTES:
            raise RefusalError(404, "unknown_route", f"the picker takes only JSON: send {path} to --listen")
        body = bytearray()
        while not exchange.has_ended["request"]:
            body += await exchange.read_chunk("request")
            self._admission.hold(ticket, len(body))
        return Request.parse(path, bytes(body), headers)

    async def _choose(self, request: Request, subset: list[str] | None) -> tuple[Dispatch, dict[str, Option]]:
        """Also returns the endpoints for Envoy to try, in order."""
        engines = self._planner.engines_for(request.model)
        allowed = await self._endpoints.of(each.server for each in engines)
        if subset is not None:
            listed = set(subset)
            allowed = {server: endpoint for server, endpoint in allowed.items() if endpoint in listed}
        by_endpoint: dict[str, Option] = {}
        if allowed:
            # The gateway itself calls a prefill engine, so the subset does not bind it.
            engines = [each for each in engines if each.server in allowed or each.role == "prefill"]
            dispatch = await self._dispatcher.choose(request, engines)
            options = [
                each
                for each in dispatch.plan.options
                if each.engine.server in allowed and not each.engine.server.failure
            ]
            # Envoy sends each endpoint the same headers, and so the same data-parallel rank.
            for option in options:
                if option.engine.headers == options[0].engine.headers and len(by_endpoint) < MAX_ATTEMPTS:
                    by_endpoint.setdefault(allowed[option.engine.server], option)
        if not by_endpoint:
            raise RefusalError(503, "no_engine", "no engine is up among the endpoints that the proxy allows")
        return dispatch, by_endpoint


async def _pass_request(
    exchange: Exchange,
    headers: dict[str, str],
    dispatch: Dispatch,
    by_endpoint: dict[str, Option],
    span: Span,
) -> None:
    request, option = dispatch.plan.request, next(iter(by_endpoint.values()))
    changed = dict(option.engine.headers) | span.headers
    if headers[":path"] != request.path:
        changed[":path"] = request.path
    body = b"" if request.path == _MODELS else request.body(dispatch.added_fields(option))
    if body:
        changed |= {"content-type": "application/json", "content-length": str(len(body))}
    removed = [
        name for name in headers if name not in request.headers and not name.startswith(_PROXY_HEADERS)
    ]
    await exchange.write_headers("request", changed, removed, by_endpoint)
    if body:
        await exchange.write_body("request", body)
