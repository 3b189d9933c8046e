"""The `kvrouterd` command. Each subcommand imports its own parts, so that the others start fast."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import click

from kvrouterd.cli.options import examples
from kvrouterd.errors import SettingsError, StartupError
from kvrouterd.serving.settings import values
from kvrouterd.serving.settings.fields import settings_of, suggestion
from kvrouterd.serving.settings.schema import RouterSettings
from kvrouterd.serving.weights import Weights
from kvrouterd_client._protocol.version import __version__

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each module of this package with its subcommands, which are attributes of the same names.
_COMMANDS_BY_MODULE = {
    "daemons": ("router", "node", "gateway", "config"),
    "status": ("status",),
    "doctor": ("doctor",),
    "health": ("health",),
    "explain": ("explain",),
    "control": ("lookup", "prefetch", "pin", "unpin", "replicate"),
    "steering": ("pins", "quota", "drain", "resume", "clear"),
    "bench": ("bench",),
    "main": ("demo", "replay"),
}
_MODULE_BY_COMMAND = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names}


class _LazyGroup(click.Group):
    def list_commands(self, _: click.Context) -> list[str]:
        return list(_MODULE_BY_COMMAND)

    def get_command(self, _: click.Context, name: str) -> click.Command:
        if name not in _MODULE_BY_COMMAND:
            raise click.UsageError(f"there is no command {name!r}{suggestion(name, _MODULE_BY_COMMAND)}")
        command: click.Command = getattr(
            importlib.import_module(f"kvrouterd.cli.{_MODULE_BY_COMMAND[name]}"), name
        )
        return command


def _weight_options(command: Any) -> Any:
    for each in reversed(settings_of(RouterSettings)):
        if each.kind is values.WEIGHT:
            command = click.option(
                f"--{each.name}",
                each.name.removeprefix("weight-"),
                default=each.default,
                type=values.weight,
                metavar="N",
                help=each.meaning,
            )(command)
    return command


@click.group(
    cls=_LazyGroup,
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=examples("demo", "router", "node --router 127.0.0.1:7400 --host-pool 8GiB", "status"),
)
@click.version_option(__version__, prog_name="kvrouterd")
def cli() -> None:
    """Finds the KV cache of a prompt's prefix anywhere in the fleet, and delivers it to the engine."""


@click.command()
@click.option("--model", default=DEMO_MODEL, help="A transformers model, by name or folder.")
def demo(model: str) -> None:
    """Show one engine answering a prompt from another's KV cache."""
    from kvrouterd.cli.demo import run_demo

    sys.exit(run_demo(model))


@click.command()
@click.argument("trace", type=values.path)
@click.option("--nodes", default=4, type=click.IntRange(1, 4096))
@click.option(
    "--pages-per-node",
    default="7500",
    type=values.page_counts,
    metavar="N[,N...]",
    help="Several make a sweep.",
)
@click.option("--disk-pages-per-node", default=0, type=click.IntRange(0, 1 << 22), metavar="N")
@click.option(
    "--object-store-pages", default=0, type=click.IntRange(0), metavar="N", help="For the whole fleet."
)
@click.option("--routing", default="round-robin", type=click.Choice(["round-robin", "cache-aware"]))
@click.option("--eviction", default="lru", type=click.Choice(["lru", "frequency"]))
@click.option("--json", "as_json", is_flag=True, help="Print an object, or a list of them for a sweep.")
@click.option(
    "--plot", type=values.path, metavar="FILE", help="Draw hit rate against capacity: .png, .svg or .pdf."
)
@_weight_options
def replay(
    trace: Path,
    nodes: int,
    pages_per_node: list[int],
    disk_pages_per_node: int,
    object_store_pages: int,
    routing: str,
    eviction: str,
    as_json: bool,
    plot: Path | None,
    **weights: float,
) -> None:
    """Estimate a fleet's hit rate from a request trace in Mooncake's format."""
    from kvrouterd.cli.replay import LowerTiers, run_replay

    run_replay(
        trace,
        nodes,
        pages_per_node,
        Weights(**weights) if routing == "cache-aware" else None,
        eviction,
        LowerTiers(disk_pages_per_node, object_store_pages),
        as_json,
        plot,
    )


def main() -> None:
    """Runs the command line, and reports each error in one line."""
    # Or gRPC would log several lines for each handshake that fails.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        cli.main(prog_name="kvrouterd", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"kvrouterd: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except StartupError as error:
        click.echo(f"kvrouterd: {error}", err=True)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
    except click.Abort:
        sys.exit(130)
