"""`kvrouterd health`: one daemon's readiness as an exit status."""

import http.client
import json
import sys
import time

import click

from kvrouterd.cli.options import config_option, configured_value, examples, json_option
from kvrouterd.serving.address import Address
from kvrouterd.serving.logs import printable
from kvrouterd.serving.settings.schema import SCHEMAS
from kvrouterd.serving.settings.values import duration_s

_TIMEOUT_S = 3.0
_RETRY_S = 0.1


@click.command(epilog=examples("health", "health router --wait 30s", "health --http 10.0.0.6:7411 --json"))
@click.argument("role", default="node", type=click.Choice(list(SCHEMAS)))
@click.option(
    "--http",
    "address",
    type=Address.parse,
    metavar="HOST:PORT",
    help="[default: as the daemon's settings say]",
)
@click.option("--live", is_flag=True, help="Ask only whether it responds, ready or not.")
@click.option("--wait", type=duration_s, metavar="TIME", help="Keep asking for this long.")
@json_option
@config_option
def health(
    role: str, address: Address | None, live: bool, wait: float | None, as_json: bool, **_: object
) -> None:
    """Exit with 0 if a daemon is ready, and otherwise with 1."""
    address = (address or configured_value(role, "http")).local
    deadline_s = time.monotonic() + (wait or 0)
    while (cause := _probe(address, "/healthz" if live else "/readyz")) and time.monotonic() < deadline_s:
        time.sleep(_RETRY_S)
    if as_json:
        click.echo(json.dumps({"address": str(address), "healthy": not cause, "error": cause}))
    else:
        click.echo(f"{address} is not healthy: {cause}" if cause else "ok")
    sys.exit(bool(cause))


def _probe(address: Address, path: str) -> str:
    """The cause of a failure, or nothing."""
    connection = http.client.HTTPConnection(address.host, address.port, timeout=_TIMEOUT_S)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status == 503:
            cause = printable(response.read(1000).decode(errors="replace").strip())
            return "it is warming up" if cause == "warming up" else cause or "HTTP status 503"
        return "" if response.status == 200 else f"HTTP status {response.status}"
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    except http.client.HTTPException:
        return "it does not speak HTTP: give the --http address, not --listen"
    finally:
        connection.close()
