"""The `kvrouterd` command. Each subcommand imports its own parts, so that the others start fast."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvrouterd.cli import values
from kvrouterd.errors import StartupError
from kvrouterd.router.scoring import Weights
from kvrouterd.serving.address import Address
from kvrouterd_client._client import DEFAULT_STATE_DIR, SOCKET_NAME
from kvrouterd_client._identity import EVENT_HASH_PARTS
from kvrouterd_client._version import __version__

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _address_option(name: str, default: str | None, meaning: str) -> Callable[[Any], Any]:
    return click.option(name, default=default, type=Address.parse, metavar="HOST:PORT", help=meaning)


def _daemon_options(listen: str, http: str, listen_meaning: str) -> Callable[[Any], Any]:
    options = [
        _address_option("--listen", listen, listen_meaning),
        _address_option("--http", http, "Serves /metrics, /healthz and /readyz."),
        click.option(
            "--insecure", is_flag=True, help="Allow --listen beyond loopback, with no authentication."
        ),
        click.option("--log-level", default="info", type=click.Choice(["debug", "info", "warning", "error"])),
    ]

    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _weight_options(command: Any) -> Any:
    for name, meaning in (
        ("distance", "In choosing a source: the requests of load that a step further away is worth."),
        ("load", "The cost of each request that a node is busy with."),
        ("host", "The worth of a page in a node's pool."),
        ("engine", "The worth of a page in the engine's own cache."),
    ):
        default = str(getattr(Weights, name))
        command = click.option(
            f"--weight-{name}", name, default=default, type=values.weight, metavar="N", help=meaning
        )(command)
    return command


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kvrouterd")
def cli() -> None:
    """Finds the KV cache of a prompt's prefix anywhere in the fleet, and delivers it to the engine."""


@cli.command()
@_daemon_options("127.0.0.1:7400", "127.0.0.1:7401", "Serves nodes over gRPC.")
@click.option(
    "--node-expiry",
    default="10s",
    type=values.duration_s,
    metavar="TIME",
    help="Forget a node that is silent this long.",
)
@click.option(
    "--index",
    default="memory",
    type=values.index_url,
    metavar="URL",
    help="Or redis://HOST:PORT, for Valkey or Redis.",
)
@_weight_options
def router(
    listen: Address,
    http: Address,
    insecure: bool,
    log_level: str,
    node_expiry: float,
    index: str | None,
    **weights: float,
) -> None:
    """Run a router, which knows the nodes that hold each page."""
    from kvrouterd.router.daemon import RouterSettings, running_router
    from kvrouterd.serving.daemon import run_daemon

    _check_exposure(listen, insecure)
    run_daemon(
        running_router(RouterSettings(listen, http, node_expiry, index, Weights(**weights))), log_level
    )


@cli.command()
@_daemon_options("127.0.0.1:7410", "127.0.0.1:7411", "Serves other nodes over gRPC.")
@_address_option("--advertise", None, "Where other nodes reach this one.  [default: --listen]")
@click.option(
    "--router",
    multiple=True,
    type=values.addresses,
    metavar="HOST:PORT",
    help="Repeat it, or name several in DNS. Without one, the node is a local cache.",
)
@click.option(
    "--host-label",
    default="",
    type=values.label,
    metavar="TEXT",
    help="Sources on the same host are preferred.",
)
@click.option(
    "--zone-label", default="", type=values.label, metavar="TEXT", help="Then those in the same zone."
)
@click.option(
    "--engine-url", type=values.http_url, metavar="URL", help="Where gateways reach this node's engine."
)
@click.option(
    "--engine-model",
    default="",
    type=values.label,
    metavar="NAME",
    help="The model that it serves, as gateways name it.",
)
@click.option(
    "--engine-events",
    metavar="ENDPOINT",
    help="The ZMQ endpoint of its KV events, such as tcp://127.0.0.1:5557.",
)
@click.option("--engine-events-bind", is_flag=True, help="Listen there, for an engine that connects.")
@click.option(
    "--engine", default="vllm", type=click.Choice(list(EVENT_HASH_PARTS)), help="Whose events they are."
)
@click.option(
    "--state-dir",
    default=DEFAULT_STATE_DIR,
    type=Path,
    metavar="DIR",
    help="Holds the pool. Put it on tmpfs.",
)
@click.option("--socket", type=Path, metavar="PATH", help=f"Serves engines.  [default: DIR/{SOCKET_NAME}]")
@click.option("--host-pool", default="1GiB", type=values.size_bytes, metavar="SIZE", help="Memory for pages.")
@click.option("--checksums/--no-checksums", default=True, help="Have clients check each page that they load.")
@click.option(
    "--span-gaps", is_flag=True, help="Let owners send across small gaps in place of packing pages."
)
def node(
    listen: Address,
    http: Address,
    insecure: bool,
    log_level: str,
    advertise: Address | None,
    router: tuple[list[Address], ...],
    host_label: str,
    zone_label: str,
    engine_url: str | None,
    engine_model: str,
    engine_events: str | None,
    engine_events_bind: bool,
    engine: str,
    state_dir: Path,
    socket: Path | None,
    host_pool: int,
    checksums: bool,
    span_gaps: bool,
) -> None:
    """Run a node, which holds pages for the engines on this machine and exchanges them with peers."""
    from kvrouterd.node.daemon import NodeSettings, running_node
    from kvrouterd.node.engine_events import EngineEventSettings
    from kvrouterd.serving.daemon import run_daemon

    if engine_events and not engine_model:
        raise click.UsageError("--engine-events needs --engine-model, since events do not name their model")
    advertise = advertise or listen
    if advertise.is_wildcard:
        raise click.UsageError(
            f"cannot advertise the wildcard {advertise}: give --advertise an address to reach"
        )
    _check_exposure(listen, insecure)
    settings = NodeSettings(
        listen=listen,
        advertise=advertise,
        http=http,
        routers=[address for listed in router for address in listed],
        host=host_label,
        zone=zone_label,
        engine_url=engine_url or "",
        engine_model=engine_model,
        engine_events=EngineEventSettings(engine_events, engine_events_bind, engine, engine_model)
        if engine_events
        else None,
        socket=(socket or state_dir / SOCKET_NAME).absolute(),
        state_dir=state_dir,
        host_pool_bytes=host_pool,
        verify_checksums=checksums,
        span_gaps=span_gaps,
    )
    # Whoever can open the socket is trusted with the whole pool.
    os.umask(0o077)
    run_daemon(running_node(settings), log_level)


@cli.command()
@click.option("--model", default=DEMO_MODEL, help="A transformers model, by name or folder.")
def demo(model: str) -> None:
    """Show one engine answering a prompt from another's KV cache."""
    from kvrouterd.cli.demo import run_demo

    sys.exit(run_demo(model))


@cli.command()
@click.argument("trace", type=Path)
@click.option("--nodes", default=4, type=click.IntRange(1, 4096))
@click.option(
    "--pages-per-node",
    default="7500",
    type=values.page_counts,
    metavar="N[,N...]",
    help="Several make a sweep.",
)
@click.option("--routing", default="round-robin", type=click.Choice(["round-robin", "cache-aware"]))
@click.option("--json", "as_json", is_flag=True, help="Print an object, or a list of them for a sweep.")
@click.option("--plot", type=Path, metavar="FILE", help="Draw hit rate against capacity: .png, .svg or .pdf.")
@_weight_options
def replay(
    trace: Path,
    nodes: int,
    pages_per_node: list[int],
    routing: str,
    as_json: bool,
    plot: Path | None,
    **weights: float,
) -> None:
    """Estimate a fleet's hit rate from a request trace in Mooncake's format."""
    from kvrouterd.cli.replay import run_replay

    run_replay(
        trace, nodes, pages_per_node, Weights(**weights) if routing == "cache-aware" else None, as_json, plot
    )


def _check_exposure(listen: Address, insecure: bool) -> None:
    if not (listen.is_loopback or insecure):
        raise click.UsageError(
            f"--listen {listen} is beyond loopback, and there is no authentication: "
            "add --insecure if the network is trusted"
        )


def main() -> None:
    """Runs the command line, and reports each error in one line."""
    try:
        cli.main(prog_name="kvrouterd", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"kvrouterd: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except StartupError as error:
        sys.exit(f"kvrouterd: {error}")
    except click.Abort:
        sys.exit(130)
