"""`kvrouterd prefetch`, `pin`, `unpin`, `replicate`, `drain` and `clear`."""

import asyncio
import dataclasses
import json
import re
import sys
from collections.abc import Callable
from typing import Any

import click
import grpc

from kvrouterd.cli.options import credential_options, examples, json_option
from kvrouterd.serving.address import Address
from kvrouterd.serving.settings import values
from kvrouterd.serving.streams import STREAM_ERRORS, describe, open_channel
from kvrouterd_client._protocol.endpoint import DEFAULT_ADDRESS, Endpoint
from kvrouterd_client._protocol.generated import control_pb2, control_pb2_grpc
from kvrouterd_client._protocol.results import from_outcome
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, check_hashes, join_hashes, unix_target


def _call_options(timeout: str) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for option in (
            credential_options,
            json_option,
            click.option("--timeout", default=timeout, type=values.duration_s, metavar="TIME"),
            click.option(
                "--node",
                default=DEFAULT_ADDRESS,
                metavar="ADDRESS",
                help="The node's socket, or its HOST:PORT.",
            ),
        ):
            command = option(command)
        return command

    return decorate


def _model_options(command: Any) -> Any:
    command = click.option("--tenant", default="", type=values.label, metavar="NAME")(command)
    return click.option(
        "--model", required=True, type=values.label, metavar="NAME", help="As engines register it."
    )(command)


def _page_options(command: Any) -> Any:
    return _model_options(click.argument("hashes", nargs=-1, required=True)(command))


def _pages(model: str, tenant: str, hashes: tuple[str, ...]) -> control_pb2.Pages:
    words = sys.stdin.read().removeprefix("\ufeff").split() if hashes == ("-",) else hashes
    try:
        for word in words:
            if not re.fullmatch(r"([0-9a-fA-F]{2})+", word):
                raise ValueError(f"{word[:80]!r} is not a page hash in hexadecimal")
        checked = check_hashes([bytes.fromhex(word) for word in words])
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return control_pb2.Pages(model=model, tenant=tenant, hashes=join_hashes(checked))


@click.command(epilog=examples("prefetch --model org/name - < hashes.txt"))
@_page_options
@_call_options("60s")
def prefetch(model: str, tenant: str, hashes: tuple[str, ...], **call: Any) -> None:
    """Bring pages into a node's memory. HASHES are hexadecimal, or - reads them from standard input."""
    _call("Prefetch", control_pb2.PrefetchRequest(pages=_pages(model, tenant, hashes)), "in memory", **call)


@click.command(epilog=examples("pin --model org/name --ttl 8h - < hashes.txt"))
@_page_options
@click.option("--ttl", default="1h", type=values.duration_s, metavar="TIME", help="When the pin expires.")
@_call_options("60s")
def pin(model: str, tenant: str, hashes: tuple[str, ...], ttl: float, **call: Any) -> None:
    """Prefetch pages, and keep them in memory for a while."""
    _call(
        "Pin",
        control_pb2.PinRequest(pages=_pages(model, tenant, hashes), ttl_ms=round(1000 * ttl)),
        "pinned",
        **call,
    )


@click.command(epilog=examples("unpin --model org/name - < hashes.txt"))
@_page_options
@_call_options("10s")
def unpin(model: str, tenant: str, hashes: tuple[str, ...], **call: Any) -> None:
    """Let pinned pages be evicted again."""
    _call("Unpin", control_pb2.UnpinRequest(pages=_pages(model, tenant, hashes)), "unpinned", **call)


@click.command(epilog=examples("replicate --model org/name --nodes 3 - < hashes.txt"))
@_page_options
@click.option("--nodes", default=2, type=click.IntRange(1, 1 << 20), help="How many should hold the pages.")
@_call_options("60s")
def replicate(model: str, tenant: str, hashes: tuple[str, ...], nodes: int, **call: Any) -> None:
    """Copy pages to more nodes."""
    request = control_pb2.ReplicateRequest(pages=_pages(model, tenant, hashes), nodes=nodes)
    _call("Replicate", request, f"on {nodes} nodes", **call)


@click.command(epilog=examples("drain --max-size 20GiB --timeout 2m"))
@click.option("--max-size", type=values.size_bytes, metavar="SIZE", help="[default: all that is in memory]")
@_call_options("5m")
def drain(max_size: int | None, **call: Any) -> None:
    """Hand a node's hottest pages to its peers, before maintenance."""
    _call("Drain", control_pb2.DrainRequest(max_bytes=max_size or 0), "held by peers", **call)


@click.command(epilog=examples("clear --model org/name@old-revision"))
@_model_options
@click.option(
    "--namespace", default="", type=bytes.fromhex, metavar="HEX", help="Only this layout, as status shows it."
)
@_call_options("10s")
def clear(model: str, tenant: str, namespace: bytes, **call: Any) -> None:
    """Drop a model's pages on every node."""
    _call(
        "Clear", control_pb2.ClearRequest(model=model, tenant=tenant, namespace=namespace), "dropped", **call
    )


_ADVICE = {
    grpc.StatusCode.UNAVAILABLE: "\nIs `kvrouterd node` running there?",
    grpc.StatusCode.UNIMPLEMENTED: "\nIs that the address of a router?",
}


def call_node(node: str, method: str, request: Any, timeout: float) -> Any:
    async def ask() -> Any:
        path = Endpoint(node, None).socket_path
        opened: Any = (
            grpc.aio.insecure_channel(unix_target(path), options=GRPC_OPTIONS)
            if path
            else open_channel(Address.parse(node), configured=True)
        )
        async with opened as channel:
            return await getattr(control_pb2_grpc.ControlServiceStub(channel), method)(
                request, timeout=timeout
            )

    try:
        return asyncio.run(ask())
    except STREAM_ERRORS as error:
        advice = _ADVICE.get(error.code(), "") if isinstance(error, grpc.aio.AioRpcError) else ""
        raise click.ClickException(f"node {node}: {describe(error)}{advice}") from None


def _call(method: str, request: Any, done: str, node: str, timeout: float, as_json: bool) -> None:
    result = from_outcome(call_node(node, method, request, timeout).outcome)
    click.echo(json.dumps(dataclasses.asdict(result)) if as_json else f"{result.pages} pages {done}")
    if result.status != "ok":
        raise click.ClickException(f"{result.status}: {result.detail}")
