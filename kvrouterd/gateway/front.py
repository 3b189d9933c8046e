"""The listener for callers: its routes, its limits, and its errors in OpenAI's shape."""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from kvrouterd.errors import StartupError
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.metrics import GatewayMetrics
from kvrouterd.gateway.proxy import Proxy
from kvrouterd.gateway.request import CHAT, COMPLETIONS, OTHER_ROUTES, UPLOAD_ROUTES, RefusalError, Request
from kvrouterd.gateway.upstream import EngineError, Upstream
from kvrouterd.serving.settings.schema import GatewaySettings

log = logging.getLogger(__name__)

_BODY_TIMEOUT_S = 60.0
_MODELS_TIMEOUT_S = 5.0
# The bodies in flight may together be this many of the largest.
_LARGEST_BODIES = 32
_POSTED_ROUTES = frozenset((CHAT, COMPLETIONS, *OTHER_ROUTES, *UPLOAD_ROUTES))
_OUTCOMES = {429: "overloaded", 502: "unavailable", 503: "unavailable", 504: "unavailable"}


class Front:
    """Admits requests, and counts how each ends."""

    def __init__(
        self,
        settings: GatewaySettings,
        fleet: Fleet,
        proxy: Proxy,
        upstream: Upstream,
        metrics: GatewayMetrics,
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._proxy = proxy
        self._upstream = upstream
        self._metrics = metrics
        self._requests = 0
        self._body_bytes = 0
        metrics.in_flight.set_function(lambda: self._requests)

    async def handle(self, incoming: web.Request) -> web.StreamResponse:
        outcome = "cancelled"
        self._requests += 1
        try:
            if self._requests > self._settings.max_requests:
                raise RefusalError(429, "overloaded", f"{self._settings.max_requests} requests are in flight")
            response, outcome = await self._route(incoming)
            return response
        except RefusalError as refusal:
            outcome = _OUTCOMES.get(refusal.status, "refused")
            headers = {"retry-after": "1"} if refusal.status in (429, 503) else {}
            return web.Response(
                body=refusal.to_json(),
                status=refusal.status,
                content_type="application/json",
                headers=headers,
            )
        except Exception as error:
            # Its words could quote the prompt, so only its place is logged.
            outcome = "broken"
            log.error(
                "a request raised %s at %s", type(error).__name__, traceback.format_tb(error.__traceback__)
            )
            raise
        finally:
            self._requests -= 1
            self._metrics.requests[outcome] += 1

    async def _route(self, incoming: web.Request) -> tuple[web.StreamResponse, str]:
        path = incoming.path
        if incoming.method == "GET" and (path + "/").startswith("/v1/models/"):
            return await self._models(incoming, path.removeprefix("/v1/models").removeprefix("/")), "ok"
        if path not in _POSTED_ROUTES:
            raise RefusalError(404, "unknown_route", f"the gateway does not serve {path[:200]!r}")
        if incoming.method != "POST":
            raise RefusalError(405, "unknown_route", f"{path} takes POST")
        limit_bytes = self._settings.max_body_bytes
        if (incoming.content_length or 0) > limit_bytes:
            raise _too_large(limit_bytes)
        is_sized = incoming.content_length is not None and "content-encoding" not in incoming.headers
        size_bytes = (incoming.content_length or 0) if is_sized else limit_bytes
        self._body_bytes += size_bytes
        try:
            if self._body_bytes > _LARGEST_BODIES * limit_bytes:
                raise RefusalError(429, "overloaded", "too many large requests are in flight")
            request = await self._read(incoming)
            self._body_bytes += incoming.content.total_bytes - size_bytes
            size_bytes = incoming.content.total_bytes
            return await self._proxy.serve(incoming, request)
        finally:
            self._body_bytes -= size_bytes

    async def _read(self, incoming: web.Request) -> Request:
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                if incoming.path not in UPLOAD_ROUTES:
                    return Request.parse(incoming.path, await incoming.read(), incoming.headers)
                form = await incoming.post()
        except web.HTTPRequestEntityTooLarge:
            raise _too_large(self._settings.max_body_bytes) from None
        except TimeoutError:
            raise RefusalError(
                408, "timeout", f"the body took over {_BODY_TIMEOUT_S:g} s to arrive"
            ) from None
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


def _too_large(limit_bytes: int) -> RefusalError:
    return RefusalError(413, "body_too_large", f"a body is limited to {limit_bytes} bytes")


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
        await runner.cleanup()
