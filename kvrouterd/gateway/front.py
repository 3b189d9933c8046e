"""The listener for callers: its routes, its limits, and its errors in OpenAI's shape."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import web

from kvrouterd.errors import StartupError
from kvrouterd.gateway.admission import BODY_TIMEOUT_S, Admission, Ticket, too_slow
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.proxy import Proxy
from kvrouterd.gateway.request import (
    UPLOAD_ROUTES,
    RefusalError,
    Request,
    check_route,
)
from kvrouterd.gateway.tracing import request_span
from kvrouterd.gateway.upstream import EngineError, Upstream
from kvrouterd.serving.settings.schema import GatewaySettings

_MODELS_TIMEOUT_S = 5.0


class Front:
    """Reads requests, and passes them to the proxy."""

    def __init__(self, admission: Admission, fleet: Fleet, proxy: Proxy, upstream: Upstream) -> None:
        self._admission = admission
        self._fleet = fleet
        self._proxy = proxy
        self._upstream = upstream

    async def handle(self, incoming: web.Request) -> web.StreamResponse:
        try:
            with self._admission.admit() as ticket:
                response, ticket.outcome = await self._route(incoming, ticket)
                return response
        except RefusalError as refusal:
            return web.Response(body=refusal.to_json(), status=refusal.status, headers=refusal.headers)

    async def _route(self, incoming: web.Request, ticket: Ticket) -> tuple[web.StreamResponse, str]:
        path = incoming.path
        ticket.span = request_span(path, incoming.headers)
        if incoming.method == "GET" and (path + "/").startswith("/v1/models/"):
            return await self._models(incoming, path.removeprefix("/v1/models").removeprefix("/")), "ok"
        check_route(incoming.method, path)
        if (incoming.content_length or 0) > self._admission.max_body_bytes:
            raise self._admission.too_large()
        request = await self._read(incoming, ticket)
        request.span = ticket.span
        return await self._proxy.serve(incoming, request)

    async def _read(self, incoming: web.Request, ticket: Ticket) -> Request:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                if incoming.path not in UPLOAD_ROUTES:
                    body = bytearray()
                    async for chunk in incoming.content.iter_any():
                        self._admission.hold(ticket, len(body) + len(chunk))
                        body += chunk
                    return Request.parse(incoming.path, bytes(body), incoming.headers)
                # A form's files wait on disk until they have all arrived.
                form = await incoming.post()
                self._admission.hold(ticket, incoming.content.total_bytes)
        except web.HTTPRequestEntityTooLarge:
            raise self._admission.too_large() from None
        except TimeoutError:
            raise too_slow() from None
        except (ValueError, web.RequestPayloadError):
            raise RefusalError(
                400, "invalid_body", "the body is not in the form that its headers name"
            ) from None
        fields = {name: form.getall(name) if len(form.getall(name)) > 1 else form[name] for name in form}
        return Request.of(incoming.path, fields, incoming.headers)

    async def _models(self, incoming: web.Request, name: str) -> web.Response:
        """Asks one engine of each kind with the caller's key, so that the engines decide who may see them."""
        headers = Request.of(incoming.path, {}, incoming.headers).headers
        urls = {
            tuple(each.models): each.server.url for each in self._fleet.engines() if not each.server.failure
        }

        async def ask(url: str) -> list[Any] | EngineError:
            try:
                listing = await self._upstream.call(
                    f"{url}/v1/models", None, _MODELS_TIMEOUT_S, headers, as_caller=True
                )
            except EngineError as error:
                return error
            return [card for card in listing.get("data", []) if isinstance(card, dict)]

        answers = await asyncio.gather(*map(ask, urls.values()))
        cards = {str(card.get("id")): card for each in answers if isinstance(each, list) for card in each}
        if not cards and any(isinstance(each, EngineError) and each.status in (401, 403) for each in answers):
            raise RefusalError(401, "invalid_api_key", "the engines refused the API key")
        if not cards:
            raise RefusalError(503, "no_engine", "no engine is up: `kvrouterd status` says why")
        if name and name not in cards:
            raise RefusalError(404, "model_not_found", f"no engine serves the model {name[:200]!r}")
        return web.json_response(cards[name] if name else {"object": "list", "data": list(cards.values())})


@asynccontextmanager
async def front_server(
    settings: GatewaySettings, handle: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> AsyncIterator[None]:
    """At the exit it stops listening, and waits for the requests in flight."""
    app = web.Application(client_max_size=settings.max_body_bytes)
    app.router.add_route("*", "/{path:.*}", handle)
    # aiohttp's own log of a malformed request would quote it.
    silent = logging.Logger("aiohttp", logging.CRITICAL)
    runner = web.AppRunner(
        app, access_log=None, logger=silent, handler_cancellation=True, shutdown_timeout=settings.drain_s
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.listen.host, settings.listen.port, backlog=4096).start()
        except OSError as error:
            raise StartupError(f"cannot listen on {settings.listen}: {error.strerror}") from None
        yield
    finally:
        # aiohttp would wait that long twice.
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_s):
                await runner.cleanup()
