"""`kvrouterd router`, `node`, `gateway` and `config`."""

import importlib
import json
import os
import sys
from typing import Any, TypeVar

import click

from kvrouterd.cli.options import examples, json_option, read_settings, setting_options
from kvrouterd.errors import SettingsError
from kvrouterd.serving.logs import start_logging
from kvrouterd.serving.security import policy
from kvrouterd.serving.settings.fields import settings_of
from kvrouterd.serving.settings.schema import (
    SCHEMAS,
    DaemonSettings,
    GatewaySettings,
    NodeSettings,
    RouterSettings,
)
from kvrouterd.serving.settings.sources import check_variables
from kvrouterd_client._protocol import tracing

Settings = TypeVar("Settings", bound=DaemonSettings)


@click.command(epilog=examples("router", "router --config /etc/kvrouterd/kvrouterd.toml"))
@setting_options(RouterSettings)
def router(**flags: Any) -> None:
    """Run a router, which knows the nodes that hold each page."""
    settings, _ = prepare(RouterSettings, "router", flags)
    _import_http()
    from kvrouterd.router.daemon import running_router
    from kvrouterd.serving.daemon import run_daemon

    run_daemon(running_router(settings))


@click.command(
    epilog=examples(
        "node --host-pool 8GiB", "node --router 127.0.0.1:7400", "node --config /etc/kvrouterd/kvrouterd.toml"
    )
)
@setting_options(NodeSettings)
def node(**flags: Any) -> None:
    """Run a node, which holds pages for the engines on this machine and exchanges them with peers."""
    settings, _ = prepare(NodeSettings, "node", flags)
    _import_http()
    from kvrouterd.node.daemon import running_node
    from kvrouterd.serving.daemon import run_daemon

    # Whoever can open the socket is trusted with the whole pool.
    os.umask({"600": 0o077, "660": 0o007, "666": 0o000}[settings.file_mode])
    policy.advertised = str(settings.advertise)
    tracing.start("kvrouterd-node", "kvrouterd")
    run_daemon(running_node(settings))


@click.command(
    epilog=examples("gateway --router 127.0.0.1:7400", "gateway --router 10.0.0.5:7400 --listen 0.0.0.0:8080")
)
@setting_options(GatewaySettings)
def gateway(**flags: Any) -> None:
    """Run an OpenAI-compatible front, which sends each request to the engine that can start it soonest."""
    settings, _ = prepare(GatewaySettings, "gateway", flags)
    if not (settings.routers or settings.role_by_url):
        raise SettingsError("a gateway needs --router to find the engines, or --engine-url to list them")
    from kvrouterd.gateway.daemon import running_gateway
    from kvrouterd.serving.daemon import run_daemon

    tracing.start("kvrouterd-gateway", "kvrouterd")
    run_daemon(running_gateway(settings))


@click.group()
def config() -> None:
    """Work with settings."""


@config.group(epilog=examples("config check node --config kvrouterd.toml", "config check router --json"))
def check() -> None:
    """Check a daemon's flags, variables and file without starting it, and show each value's origin."""


def _add_check(role: str, schema: type[DaemonSettings]) -> None:
    @check.command(role, help=f"Check what `kvrouterd {role}` would run with.")
    @json_option
    @setting_options(schema)
    def check_role(as_json: bool, **flags: Any) -> None:
        settings, origins = prepare(schema, role, flags)
        rows = {
            each.name: {"value": each.show(getattr(settings, each.field)), "origin": origins[each.field]}
            for each in settings_of(schema)
        }
        lines = (f"{name:20} {row['value']:32} {row['origin']}" for name, row in rows.items())
        click.echo(json.dumps(rows) if as_json else "\n".join(lines))


for _role, _schema in SCHEMAS.items():
    _add_check(_role, _schema)


def _import_http() -> None:
    """aiohttp would read every public CA, twice, for a client that neither a node nor a router uses."""
    if "aiohttp" not in sys.modules:
        given, os.environ["SSL_CERT_FILE"] = os.environ.get("SSL_CERT_FILE"), os.devnull
        importlib.import_module("aiohttp")
        if given is None:
            del os.environ["SSL_CERT_FILE"]
        else:
            os.environ["SSL_CERT_FILE"] = given


def prepare(schema: type[Settings], role: str, flags: dict[str, Any]) -> tuple[Settings, dict[str, str]]:
    settings, origins = read_settings(schema, role, flags)
    start_logging(settings.log_level, settings.log_format)
    check_variables()
    policy.credentials, policy.mutual_tls = settings.credentials(), settings.mutual_tls
    return settings, origins
