"""The `kvrouterd` command. Each subcommand imports its own parts, so that the others start fast."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kvrouterd.cli.values import duration_s, size_bytes
from kvrouterd.errors import StartupError
from kvrouterd.serving.address import Address
from kvrouterd_client._client import DEFAULT_STATE_DIR, SOCKET_NAME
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


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="kvrouterd")
def cli() -> None:
    """Finds the KV cache of a prompt's prefix anywhere in the fleet, and delivers it to the engine."""


@cli.command()
@_daemon_options("127.0.0.1:7400", "127.0.0.1:7401", "Serves nodes over gRPC.")
@click.option(
    "--node-expiry",
    default="10s",
    type=duration_s,
    metavar="TIME",
    help="Forget a node that is silent this long.",
)
def router(listen: Address, http: Address, insecure: bool, log_level: str, node_expiry: float) -> None:
    """Run a router, which knows the nodes that hold each page."""
    from kvrouterd.router.service import RouterSettings, running_router
    from kvrouterd.serving.daemon import run_daemon

    _check_exposure(listen, insecure)
    run_daemon(running_router(RouterSettings(listen, http, node_expiry)), log_level)


@cli.command()
@_daemon_options("127.0.0.1:7410", "127.0.0.1:7411", "Serves other nodes over gRPC.")
@_address_option("--advertise", None, "Where other nodes reach this one.  [default: --listen]")
@_address_option("--router", None, "The fleet's router. Without one, the node is a local cache.")
@click.option(
    "--state-dir",
    default=DEFAULT_STATE_DIR,
    type=Path,
    metavar="DIR",
    help="Holds the pool. Put it on tmpfs.",
)
@click.option("--socket", type=Path, metavar="PATH", help=f"Serves engines.  [default: DIR/{SOCKET_NAME}]")
@click.option("--host-pool", default="1GiB", type=size_bytes, metavar="SIZE", help="Memory for pages.")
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
    router: Address | None,
    state_dir: Path,
    socket: Path | None,
    host_pool: int,
    checksums: bool,
    span_gaps: bool,
) -> None:
    """Run a node, which holds pages for the engines on this machine and exchanges them with peers."""
    from kvrouterd.node.daemon import NodeSettings, running_node
    from kvrouterd.serving.daemon import run_daemon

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
        router=router,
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
