"""Match and Route as HTTP and JSON, for gateways."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web

from kvrouterd.router.directory import DirectoryUnavailableError
from kvrouterd.router.queries import Queries
from kvrouterd_client._protocol.generated import router_pb2
from kvrouterd_client._protocol.routing import Match, Route, prompt_message

_FIELDS = ("model", "hashes", "tenant", "candidates", "page_tokens")


def routes(queries: Queries) -> list[web.RouteDef]:
    return [
        web.post("/v1/match", _handler(queries.match, router_pb2.Prefixes, Match.from_message)),
        web.post("/v1/route", _handler(queries.route, router_pb2.Decision, Route.from_message)),
    ]


def _handler(
    ask: Callable[[list[router_pb2.Prompt]], Awaitable[list[bytes]]],
    message_type: Any,
    convert: Callable[[Any], Any],
) -> Any:
    async def handle(request: web.Request) -> web.Response:
        try:
            (answer,) = await ask([_prompt(await request.json())])
            return web.json_response(asdict(convert(message_type.FromString(answer))))
        except (ValueError, RecursionError, LookupError) as error:
            return web.json_response({"error": str(error)}, status=400)
        except DirectoryUnavailableError as error:
            return web.json_response({"error": str(error)}, status=503)

    return handle


def _prompt(body: Any) -> router_pb2.Prompt:
    if not isinstance(body, dict) or not {"model", "hashes"} <= body.keys() <= set(_FIELDS):
        raise ValueError(
            "the body must be an object with model and hashes, and at most tenant, candidates and page_tokens"
        )
    try:
        if not isinstance(body["hashes"], list):
            raise TypeError
        hashes = [bytes.fromhex(page_hash) for page_hash in body["hashes"]]
    except (TypeError, ValueError):
        raise ValueError("hashes must be a list of hexadecimal strings") from None
    return prompt_message(
        body["model"], hashes, body.get("tenant", ""), body.get("candidates", ()), body.get("page_tokens", 0)
    )
