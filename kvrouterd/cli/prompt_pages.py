"""Turns a prompt into page hashes, with the recipes that the nodes' connectors have reported."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import click

from kvrouterd.cli.calls import ask_service
from kvrouterd.cli.fleet import TIMEOUT_S, ask_router
from kvrouterd.cli.models import describe
from kvrouterd.cli.prompts import PromptFlags
from kvrouterd.gateway.engine import Server, names_of
from kvrouterd.gateway.local_tokenizer import LocalTokenizer
from kvrouterd.gateway.request import CHAT, Request
from kvrouterd.gateway.tokens import engine_tokens, is_simple
from kvrouterd.gateway.upstream import EngineError, Upstream, open_upstream, read_key
from kvrouterd.serving.address import Address
from kvrouterd.serving.logs import printable
from kvrouterd.serving.recipes import RecipeError, check_recipe, prompt_hashes
from kvrouterd.serving.streams import STREAM_ERRORS, open_channel
from kvrouterd_client._protocol.generated import control_pb2, status_pb2
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
from kvrouterd_client._protocol.generated.status_pb2_grpc import StatusServiceStub
from kvrouterd_client._protocol.wire import join_hashes

_NODES_AT_ONCE = 64
_MAX_TRIED_ENGINES = 3
# The most tokens that a template puts before a turn's text.
_ROLE_TOKENS = 12


class _Connector(NamedTuple):
    report: EngineReport
    engine_urls: list[str]


async def pages_of(flags: PromptFlags, request: Request, node: str) -> list[control_pb2.Pages]:
    """One set of pages for each revision and recipe that the model's engines have."""
    if not request.is_plain_text:
        raise click.UsageError("only the engine can hash a request with images, other media or `extra_key`")
    connectors = await _find_connectors(node, request.model, flags)
    is_adapter = request.model in connectors[0].report.adapters
    async with open_upstream(read_key(flags.engine_key_file)) as upstream:
        server = None
        if is_adapter or not flags.tokenizer:
            server = await _find_server(upstream, connectors)
            served_names = server.models or connectors[0].report.served_names
            if served_names and not is_adapter and request.model not in served_names:
                request = replace(request, fields=request.fields | {"model": served_names[0]})
        tokens = await prefix_tokens(request, _tokenizer(flags, upstream, server))
    adapter = server.adapters.get(request.model) if server and is_adapter else None
    if is_adapter and not adapter:
        raise click.ClickException(
            f"the engine does not list the adapter {request.model}: load it, or give --engine-key-file"
        )
    found = {}
    for report, _ in connectors:
        try:
            check_recipe(report)
            hashes = prompt_hashes(report, tokens, request.salt, adapter).pages
        except RecipeError as error:
            raise click.ClickException(f"cannot hash for {printable(report.model)}: {error}") from None
        if hashes:
            found[report.model, hashes[-1]] = control_pb2.Pages(
                model=report.model, tenant=report.tenant, hashes=join_hashes(hashes)
            )
    if not found:
        page_tokens = connectors[0].report.recipe.page_tokens
        raise click.ClickException(f"the prompt's {len(tokens)} tokens do not fill a page of {page_tokens}")
    return list(found.values())


async def prefix_tokens(request: Request, tokenize: Callable[[Request], Awaitable[list[int]]]) -> list[int]:
    """Of a chat, the tokens that it still starts with after further turns."""
    if request.path != CHAT:
        return await tokenize(request)

    async def followed_by(roles: Sequence[str], text: str) -> list[int]:
        messages = [*request.messages, *({"role": role, "content": text} for role in roles)]
        changed = {"messages": messages, "add_generation_prompt": False, "continue_final_message": False}
        return await tokenize(replace(request, fields=request.fields | changed))

    # A template may write the last turn in a way of its own, or put the system prompt in the first user's.
    exchange = "assistant", "user"
    roles = exchange if request.messages[-1]["role"] in ("user", "tool") else ("user",)
    shared = _common_start(await followed_by(roles, "a"), await followed_by((*roles, *exchange), "1"))
    try:
        own = _common_start(shared, await followed_by((), ""))
    except click.ClickException:
        own = []  # Some templates refuse a chat without a user.
    # The next turn's role is left out, since no engine has computed it unless that turn was sent.
    return own if len(shared) - len(own) <= _ROLE_TOKENS else shared


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return [
        token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]


def _tokenizer(
    flags: PromptFlags, upstream: Upstream, server: Server | None
) -> Callable[[Request], Awaitable[list[int]]]:
    local = LocalTokenizer(flags.tokenizer) if flags.tokenizer else None

    async def tokenize(request: Request) -> list[int]:
        if local:
            if not is_simple(request):
                raise click.UsageError(
                    "drop --tokenizer: only an engine can tokenize tools, parts or template arguments"
                )
            try:
                return local.encode(request)
            except Exception as error:  # A template may raise anything.
                raise click.ClickException(f"--tokenizer {flags.tokenizer}: {error}") from None
        assert server
        try:
            return await engine_tokens(upstream, request, server.url)
        except EngineError as error:
            fix = "--engine-key-file" if error.status in (401, 403) else "--tokenizer, or check the request"
            raise click.ClickException(f"engine {server.url} did not tokenize: {error}. Give {fix}") from None

    return tokenize


async def _find_server(upstream: Upstream, connectors: list[_Connector]) -> Server:
    causes = []
    for url in dict.fromkeys(url for each in connectors for url in each.engine_urls):
        try:
            await upstream.examine(server := Server(url))
        except EngineError as error:
            causes.append(f"engine {url}: {error}")
            if len(causes) == _MAX_TRIED_ENGINES:
                break
            continue
        # A node may have engines of several models.
        if any(server.could_be(each.report) for each in connectors):
            return server
    cause = "; ".join(causes) or "the model's nodes have no --engine-url for it"
    raise click.ClickException(f"no engine can tokenize the prompt: {cause}. Give --tokenizer")


async def _find_connectors(node: str, model: str, flags: PromptFlags) -> list[_Connector]:
    """The node's own if it has the model, and otherwise those of every node that its routers list."""

    def matching(connectors: list[_Connector]) -> list[_Connector]:
        return [
            each
            for each in connectors
            if each.report.tenant == flags.tenant and model in (*names_of(each.report), *each.report.adapters)
        ]

    request = status_pb2.ListEnginesRequest()
    known = _connectors(await ask_service(node, StatusServiceStub, "ListEngines", request, TIMEOUT_S))
    if own := matching(known):
        return own
    status = await ask_service(node, StatusServiceStub, "GetStatus", status_pb2.GetStatusRequest(), TIMEOUT_S)
    routers = await asyncio.gather(*(ask_router(Address.parse(each.address)) for each in status.routers))
    turns = asyncio.Semaphore(_NODES_AT_ONCE)

    async def ask(address: str) -> list[_Connector]:
        try:
            async with turns, open_channel(Address.parse(address)) as channel:
                return _connectors(await StatusServiceStub(channel).ListEngines(request, timeout=TIMEOUT_S))
        except STREAM_ERRORS:
            return []

    for connectors in await asyncio.gather(*map(ask, {peer for each in routers for peer in each["nodes"]})):
        known += connectors
    if others := matching(known):
        return others
    names = (
        ", ".join(
            sorted(
                {describe(each.report.model, each.report.tenant, each.report.served_names) for each in known}
            )
        )
        or "none"
    )
    silent = "".join(f"; router {each['address']}: {each['error']}" for each in routers if each["error"])
    raise click.ClickException(
        printable(
            f"no connector has reported the model {describe(model, flags.tenant)}. Known: {names}{silent}"
        )
    )


def _connectors(listing: status_pb2.ListEnginesResponse) -> list[_Connector]:
    return [_Connector(each.report, list(listing.engine_urls)) for each in listing.connectors]
