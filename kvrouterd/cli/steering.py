"""`kvrouterd drain`, `resume`, `quota`, `pins` and `clear`."""

import json
import math
from datetime import timedelta
from typing import Any

import click
from rich.console import Group

from kvrouterd.cli.calls import UnknownCallError, call_node
from kvrouterd.cli.control import call_options, run_calls, say_matches
from kvrouterd.cli.models import find_models
from kvrouterd.cli.options import examples
from kvrouterd.cli.tables import new_console, table
from kvrouterd.serving.logs import printable
from kvrouterd.serving.settings import values
from kvrouterd_client._protocol.generated import control_pb2
from kvrouterd_client._protocol.wire import split_hashes

_DRAINED = "the node is drained until `kvrouterd resume`, or its restart"


@click.command(epilog=examples("drain --max-size 20GiB --timeout 2m"))
@click.option("--max-size", type=values.size_bytes, metavar="SIZE", help="[default: all that is in memory]")
@click.option("--keep-serving", is_flag=True, help="Only hand pages over.")
@click.option("--no-copy", is_flag=True, help="Hand no pages over, as when only the engine stops.")
@call_options("5m")
def drain(max_size: int | None, keep_serving: bool, no_copy: bool, **call: Any) -> None:
    """Take a node out of routing, refuse its stores, and hand its hottest pages to its peers.

    It stays drained until `kvrouterd resume`, or its restart.
    """
    if no_copy:
        if keep_serving or max_size is not None:
            raise click.UsageError("--no-copy goes with neither --keep-serving nor --max-size")
        was_drained = _set_drained(call["node"], True, call["timeout"])
        click.echo(json.dumps({"was_drained": was_drained}) if call["as_json"] else _DRAINED)
        return
    if not keep_serving:
        try:
            _set_drained(call["node"], True, call["timeout"])
            click.echo(_DRAINED, err=True)
        except UnknownCallError:
            click.echo("the node is of an earlier release, so it stays in routing", err=True)
    run_calls("Drain", [control_pb2.DrainRequest(max_bytes=max_size or 0)], "held by peers", **call)


@click.command(epilog=examples("resume"))
@call_options("10s")
def resume(node: str, timeout: float, as_json: bool) -> None:
    """Put a drained node back into service."""
    was_drained = _set_drained(node, False, timeout)
    text = "the node is back in service" if was_drained else "the node was not drained"
    click.echo(json.dumps({"was_drained": was_drained}) if as_json else text)


def _set_drained(node: str, drained: bool, timeout_s: float) -> bool:
    """Returns whether the node was drained before."""
    request = control_pb2.SetDrainedRequest(drained=drained)
    return bool(call_node(node, "SetDrained", request, timeout_s).was_drained)


def _limit_bytes(text: str) -> int:
    return 0 if text.strip().lower() == "none" else values.size_bytes(text)


@click.command(epilog=examples("quota team-a 20GiB", "quota team-a none"))
@click.argument("tenant", type=values.label)
@click.argument("size", type=_limit_bytes)
@call_options("60s")
def quota(tenant: str, size: int, node: str, timeout: float, as_json: bool) -> None:
    """Limit the memory of a tenant's pages on one node, or lift its limit with `none`.

    It lasts until the node restarts, so change --tenant-quota too.
    """
    request = control_pb2.SetQuotaRequest(tenant=tenant, limit_bytes=size)
    answer = call_node(node, "SetQuota", request, timeout)
    if as_json:
        counts = {"used_bytes": answer.used_bytes, "evicted_pages": answer.evicted_pages}
        click.echo(json.dumps({"tenant": tenant, "limit_bytes": size or None, **counts}))
        return
    name = printable(repr(tenant))
    if not size:
        click.echo(f"tenant {name} has no quota")
        return
    used, limit = map(values.rounded_size, (answer.used_bytes, size))
    click.echo(f"tenant {name} uses {used} of {limit}, and {answer.evicted_pages} pages were evicted")
    if not (answer.used_bytes or answer.evicted_pages):
        click.echo("it has no pages on this node: `kvrouterd status` lists the tenants that do", err=True)
    if answer.used_bytes > size:
        click.echo("the rest is pinned or in use: see `kvrouterd pins`")


@click.command(epilog=examples("pins", "pins --json"))
@call_options("10s")
def pins(node: str, timeout: float, as_json: bool) -> None:
    """List a node's pins. With --json each has its hashes, which `unpin` takes."""
    listed = call_node(node, "ListPins", control_pb2.ListPinsRequest(), timeout).pins
    rows = [
        {
            "model": each.model,
            "tenant": each.tenant,
            "pages": each.pages,
            "size_bytes": each.size_bytes,
            "expires_in_seconds": each.expires_in_ms / 1000,
            "hashes": [page_hash.hex() for hashes in each.hashes for page_hash in split_hashes(hashes)],
        }
        for each in listed
    ]
    if as_json:
        click.echo(json.dumps(rows))
        return
    cells = (
        (
            *(each.model, each.tenant or "-", each.pages, values.rounded_size(each.size_bytes)),
            timedelta(seconds=math.ceil(each.expires_in_ms / 1000)),
        )
        for each in listed
    )
    new_console().print(Group(*table(("model", "tenant", "pages", "size", "expires in"), cells)), end="")
    click.echo(f"{sum(each.pages for each in listed)} pages are pinned")


@click.command(
    epilog=examples("clear --model org/name", "clear --model org/name@old-revision --tenant team-a")
)
@click.option(
    "--model", required=True, type=values.label, metavar="NAME", help="Without a revision, all of them."
)
@click.option("--tenant", type=values.label, metavar="NAME", help="[default: every tenant]")
@click.option(
    "--namespace", default="", type=bytes.fromhex, metavar="HEX", help="Only this layout, as status shows it."
)
@call_options("10s")
def clear(model: str, tenant: str | None, namespace: bytes, **call: Any) -> None:
    """Drop a model's pages on every node."""
    models = find_models(call["node"], model, tenant, call["timeout"])
    say_matches(models, model, tenant)
    requests = [
        control_pb2.ClearRequest(model=each.model, tenant=each.tenant, namespace=namespace) for each in models
    ]
    if not run_calls("Clear", requests, "dropped", **call) and namespace:
        click.echo(f"the model has no pages in namespace {namespace.hex()}: see `kvrouterd status`", err=True)
