"""The gateway's own calls to engines."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from kvrouterd.errors import StartupError
from kvrouterd.gateway.engine import Server
from kvrouterd.serving.recipes import Adapter

CONNECT_TIMEOUT_S = 2.0
_HEALTH_TIMEOUT_S = 5.0
# Engines close an idle connection after 5 s, and a request that crossed that close would fail.
_IDLE_S = 3.0
# All that a connection or a reply can raise.
HTTP_ERRORS = (aiohttp.ClientError, TimeoutError, OSError)


class EngineError(Exception):
    """A call did not succeed. The message never quotes a prompt or a reply."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Upstream:
    """One pool of connections to all engines."""

    def __init__(self, session: aiohttp.ClientSession, key: str) -> None:
        self.session = session
        self._key = key

    async def call(
        self,
        url: str,
        body: Any,
        timeout_s: float,
        headers: Mapping[str, str] | None = None,
        as_caller: bool = False,
    ) -> dict[str, Any]:
        """A GET if there is no body. It has the gateway's own key, unless `as_caller`. Raises EngineError."""
        headers = dict(headers or {})
        if self._key and not as_caller:
            headers["authorization"] = f"Bearer {self._key}"
        method = "GET" if body is None else "POST"
        timeout = aiohttp.ClientTimeout(timeout_s, sock_connect=CONNECT_TIMEOUT_S)
        try:
            async with self.session.request(
                method, url, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    raise EngineError(f"{url} answered {reply.status}", reply.status)
                answer = await reply.json() if reply.content_type == "application/json" else {}
        except HTTP_ERRORS as error:
            raise EngineError(describe_http(error)) from None
        except ValueError:
            raise EngineError(f"{url} did not answer in JSON") from None
        return answer if isinstance(answer, dict) else {}

    async def examine(self, server: Server) -> None:
        """Reads its models, and raises EngineError unless it is healthy."""
        try:
            _note_models(server, await self.call(f"{server.url}/v1/models", None, _HEALTH_TIMEOUT_S))
        except EngineError as error:
            if error.status not in (401, 403):
                raise
        # SGLang's /health generates a token, which takes a second or more.
        path = "/ready" if server.kind == "sglang" else "/health"
        try:
            await self.call(server.url + path, None, _HEALTH_TIMEOUT_S)
        except EngineError as error:
            if error.status not in (401, 403, 404):
                raise


@asynccontextmanager
async def open_upstream(key: str) -> AsyncIterator[Upstream]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S),
        # One caller's cookies must not reach another's request.
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["accept-encoding"],
    ) as session:
        yield Upstream(session, key)


def read_key(path: Path | None) -> str:
    try:
        key = path.read_text("utf-8-sig").strip() if path else ""
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"cannot read --engine-key-file {path}: {getattr(error, 'strerror', error)}"
        ) from None
    if path and not (key and key.isascii() and key.isprintable()):
        raise StartupError(f"--engine-key-file {path} must hold the engines' API key, on one line")
    return key


def describe_http(error: BaseException) -> str:
    """aiohttp's own words may quote a reply."""
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect: {error.os_error.strerror or type(error.os_error).__name__}"
    return f"the connection failed ({type(error).__name__})"


def _note_models(server: Server, listing: dict[str, Any]) -> None:
    cards = listing.get("data")
    if not isinstance(cards, list) or not all(isinstance(card, dict) and "id" in card for card in cards):
        raise EngineError(f"{server.url}/v1/models is not an OpenAI list of models")
    server.models = [str(card["id"]) for card in cards]
    server.roots = [str(card.get("root")) for card in cards]
    server.kind = str(cards[0].get("owned_by", "")) if cards else ""
    server.adapters = {
        str(card["id"]): Adapter(str(card["id"]), str(card.get("root")))
        for card in cards
        if card.get("parent")
    }
