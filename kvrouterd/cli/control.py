"""`kvrouterd lookup`, `prefetch`, `pin`, `unpin` and `replicate`."""

import asyncio
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click
from rich.console import Group

from kvrouterd.cli.calls import call_node
from kvrouterd.cli.models import describe, find_models
from kvrouterd.cli.options import configured_value, credential_options, examples, json_option
from kvrouterd.cli.prompts import FORMS, PromptFlags, prompt_options
from kvrouterd.cli.tables import new_console, table
from kvrouterd.serving.logs import printable
from kvrouterd.serving.settings import values
from kvrouterd_client._protocol.endpoint import SOCKET_NAME
from kvrouterd_client._protocol.generated import control_pb2
from kvrouterd_client._protocol.results import from_outcome
from kvrouterd_client._protocol.wire import check_hashes, join_hashes, split_hashes


def _own_socket() -> str:
    try:
        path = configured_value("node", "socket")
    except KeyError:  # It is not set, and its default needs the state folder.
        path = configured_value("node", "state-dir") / SOCKET_NAME
    return f"unix:{path}"


def call_options(timeout: str) -> Callable[[Any], Any]:
    def decorate(own_command: Callable[..., None]) -> Any:
        @functools.wraps(own_command)
        def at_node(node: str | None, **flags: Any) -> None:
            own_command(node=_own_socket() if node is None else node, **flags)

        command: Any = at_node
        for option in (
            credential_options,
            json_option,
            click.option("--timeout", default=timeout, type=values.duration_s, metavar="TIME"),
            click.option(
                "--node",
                metavar="ADDRESS",
                help="The node's socket, or its HOST:PORT.  [default: the socket in its settings]",
            ),
        ):
            command = option(command)
        return command

    return decorate


def _page_options(command: Any) -> Any:
    return prompt_options(click.argument("hashes", nargs=-1)(command))


def _pages(given: dict[str, Any]) -> list[control_pb2.Pages]:
    """Takes the flags of `_page_options` out of `given`. Text may stand for several sets of pages."""
    hashes, flags = given.pop("hashes"), PromptFlags.take(given)
    if bool(hashes) + flags.forms != 1:
        raise click.UsageError(f"give either HASHES or one of {FORMS}")
    if not hashes:
        request = flags.request()
        from kvrouterd.cli.prompt_pages import pages_of

        found = asyncio.run(pages_of(flags, request, given["node"]))
        say_matches(found, request.model, flags.tenant)
        return found
    if flags.model is None:
        raise click.UsageError("give --model")
    words = sys.stdin.read().removeprefix("\ufeff").split() if hashes == ("-",) else hashes
    try:
        for word in words:
            if not re.fullmatch(r"([0-9a-fA-F]{2})+", word):
                raise ValueError(f"{word[:80]!r} is not a page hash in hexadecimal")
        checked = check_hashes([bytes.fromhex(word) for word in words])
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    models = find_models(given["node"], flags.model, flags.tenant, given["timeout"])
    say_matches(models, flags.model, flags.tenant)
    return [
        control_pb2.Pages(model=each.model, tenant=each.tenant, hashes=join_hashes(checked))
        for each in models
    ]


def _page_command(name: str, flags: str = "") -> Callable[[Any], Any]:
    forms = ("org/name --chat system.json", "org/name@revision - < hashes.txt")
    return click.command(
        epilog="Give text, or HASHES in hexadecimal. "
        "- reads them from standard input.\n\n"
        + examples(*(f"{name} {flags}--model {each}" for each in forms))
    )


@_page_command("lookup")
@_page_options
@call_options("10s")
def lookup(as_json: bool, **given: Any) -> None:
    """Show which nodes hold a prompt's pages."""
    report = max(
        (_find(pages, given["node"], given["timeout"]) for pages in _pages(given)),
        key=lambda each: each["pages"],
    )
    if as_json:
        click.echo(json.dumps(report))
        return
    header = ("node", "pages in memory", "with disk", "in an engine's cache")
    new_console().print(Group(*table(header, (list(each.values()) for each in report["nodes"]))), end="")
    click.echo(
        f"{report['pages']} of {report['asked_pages']} pages of {printable(report['model'])} can be loaded"
    )


def _find(pages: control_pb2.Pages, node: str, timeout: float) -> dict[str, Any]:
    answer = call_node(node, "FindPages", control_pb2.FindPagesRequest(pages=pages), timeout)
    if (result := from_outcome(answer.outcome)).status != "ok":
        raise click.ClickException(f"{result.status}: {result.detail}")
    return {
        "model": pages.model,
        "pages": result.pages,
        "asked_pages": len(split_hashes(pages.hashes)),
        "nodes": [
            {
                "node": address,
                "memory_pages": each.host_pages,
                "disk_pages": each.disk_pages,
                "engine_pages": each.engine_pages,
            }
            for each in sorted(answer.holders, key=lambda each: -each.disk_pages)
            for address in sorted(each.nodes)
        ],
    }


@_page_command("prefetch")
@_page_options
@call_options("60s")
def prefetch(**given: Any) -> None:
    """Bring a prompt's pages into a node's memory."""
    requests = [control_pb2.PrefetchRequest(pages=each) for each in _pages(given)]
    run_calls("Prefetch", requests, "in memory", **given)


@_page_command("pin", "--ttl 8h ")
@_page_options
@click.option("--ttl", default="1h", type=values.duration_s, metavar="TIME", help="When the pin expires.")
@call_options("60s")
def pin(ttl: float, **given: Any) -> None:
    """Prefetch pages, and keep them in memory for a while."""
    requests = [control_pb2.PinRequest(pages=each, ttl_ms=round(1000 * ttl)) for each in _pages(given)]
    run_calls("Pin", requests, "pinned", **given)


@_page_command("unpin")
@_page_options
@call_options("10s")
def unpin(**given: Any) -> None:
    """Let pinned pages be evicted again."""
    requests = [control_pb2.UnpinRequest(pages=each) for each in _pages(given)]
    run_calls("Unpin", requests, "unpinned", **given)


@_page_command("replicate", "--nodes 3 ")
@_page_options
@click.option("--nodes", default=2, type=click.IntRange(1, 1 << 20), help="How many should hold the pages.")
@call_options("60s")
def replicate(nodes: int, **given: Any) -> None:
    """Copy pages to more nodes."""
    requests = [control_pb2.ReplicateRequest(pages=each, nodes=nodes) for each in _pages(given)]
    run_calls("Replicate", requests, f"on {nodes} nodes", **given)


def say_matches(models: Iterable[Any], name: str, given_tenant: str | None) -> None:
    """Unless that is just what was typed. On standard error, so that the result stays alone."""
    matches = list(dict.fromkeys((each.model, each.tenant) for each in models))
    for model, tenant in matches if matches != [(name, given_tenant or "")] else ():
        click.echo(printable(f"matched {describe(model, tenant)}"), err=True)


def run_calls(method: str, requests: list[Any], done: str, node: str, timeout: float, as_json: bool) -> int:
    """Returns the pages that the calls counted."""
    results = [from_outcome(call_node(node, method, each, timeout).outcome) for each in requests]
    # A revision that has never computed the prompt is no failure if another has.
    results = [each for each in results if each.pages or each.status != "miss"] or results
    result = dataclasses.replace(
        max(results, key=lambda each: each.status != "ok"), pages=sum(each.pages for each in results)
    )
    click.echo(json.dumps(dataclasses.asdict(result)) if as_json else f"{result.pages} pages {done}")
    if result.status != "ok":
        raise click.ClickException(f"{result.status}: {result.detail}")
    return result.pages
