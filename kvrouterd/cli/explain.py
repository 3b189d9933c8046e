"""`kvrouterd explain`: who holds how much of a request, where it would go and why."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

import click
from rich.console import Group
from rich.text import Text

from kvrouterd.cli.gateway_calls import GatewayError, call_gateway
from kvrouterd.cli.options import configured_value, credential_options, examples, json_option
from kvrouterd.cli.prompts import PromptFlags, prompt_options
from kvrouterd.cli.tables import new_console, table
from kvrouterd.serving.address import Address
from kvrouterd.serving.logs import printable
from kvrouterd.serving.security import uses_tls

_TIMEOUT_S = 10.0
_REASONS = {
    "engine": "the prefix is in its own cache",
    "node": "the prefix is in its node's memory",
    "disk": "the prefix is on its node's disk",
    "peer": "it can load the prefix from another node",
    "affinity": "it was sent the same leading text before",
    "session": "it had this session's last request",
    "load": "it has none of the prefix, and its cost is the least",
}
_FALLBACKS = {
    "not_text": "the request is not plain text",
    "no_recipe": "no connector has reported a hash recipe that works",
    "no_tokens": "the engine did not tokenize it",
    "no_router": "no router answered",
    "distrusted": "the gateway's predictions have been wrong",
}


@click.command(
    epilog=examples(
        "explain --chat request.json",
        "explain --model org/name --prompt-file prompt.txt --router 10.0.0.5:7400 --json",
    )
)
@prompt_options
@click.option(
    "--gateway",
    type=Address.parse,
    metavar="HOST:PORT",
    help="Its --http, or with TLS its --https.  [default: as this machine's gateway's settings say]",
)
@click.option(
    "--router",
    "routers",
    multiple=True,
    type=Address.parse,
    metavar="HOST:PORT",
    help="Ask no gateway, and plan as one that has just started.",
)
@json_option
@credential_options
def explain(gateway: Address | None, routers: Sequence[Address], as_json: bool, **given: Any) -> None:
    """Show who holds how much of a request, where it would go and why. It is not sent."""
    flags = PromptFlags.take(given)
    if gateway and routers:
        raise click.UsageError("give --gateway or --router, not both")
    if not routers and (flags.tenant or flags.tokenizer or flags.engine_key_file):
        raise click.UsageError(
            "--tenant, --tokenizer and --engine-key-file need --router: a gateway has its own"
        )
    body = flags.request().body({})
    if routers:
        from kvrouterd.cli.own_plan import plan_here

        plan = asyncio.run(plan_here(routers, flags, body))
    else:
        plan = asyncio.run(_ask(gateway, body))
    if as_json:
        click.echo(json.dumps(plan))
    else:
        new_console().print(_render(plan))


async def _ask(gateway: Address | None, body: bytes) -> dict[str, Any]:
    listener = gateway or configured_value("gateway", "https" if uses_tls() else "http")
    if not listener:
        raise click.UsageError("with TLS on, give the gateway's --https as --gateway, or give --router")
    try:
        return await call_gateway(listener.local, "/v1/explain", body, _TIMEOUT_S)
    except GatewayError as error:
        advice = "" if gateway else "\nName another with --gateway, or do without one with --router."
        raise click.ClickException(f"gateway {listener.local}: {printable(str(error))}{advice}") from None


def _render(plan: dict[str, Any]) -> Group:
    best = plan["engines"][0]
    lines = [
        f"The prompt has {'' if plan['is_exact'] else 'about '}{plan['prompt_tokens']:,} tokens.",
        f"It would go to {best['engine']}: {_REASONS.get(best['reason'], best['reason'])}.",
    ]
    if plan["prefill"]:
        lines.append(f"{plan['prefill']} would compute the prompt first.")
    if cause := plan["fallback"]:
        lines.append(f"The router's index was not used: {_FALLBACKS.get(cause, cause)}.")
    counts = (
        "engine_tokens",
        "affinity_tokens",
        "node_tokens",
        "disk_tokens",
        "peer_tokens",
        "requests",
        "cost",
    )
    return Group(
        *table(
            ("node", "model", "tokens in memory", "with disk"),
            (
                (each["node"], each["model"], f"{each['memory_tokens']:,}", f"{each['disk_tokens']:,}")
                for each in plan["nodes"]
            ),
        ),
        *table(
            (
                "engine",
                "reason",
                "own cache",
                "sent before",
                "node",
                "with disk",
                "fleet",
                "requests",
                "cost",
            ),
            (
                (each["engine"], each["reason"], *(f"{each[name]:,}" for name in counts))
                for each in plan["engines"]
            ),
        ),
        *(Text(printable(line)) for line in lines),
    )
