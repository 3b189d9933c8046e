"""Plans one request with a gateway's parts, in the command's own process."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from kvrouterd.cli.options import configured_value
from kvrouterd.cli.prompts import PromptFlags
from kvrouterd.gateway.checks import Checks
from kvrouterd.gateway.explain import explain
from kvrouterd.gateway.fleet import Fleet
from kvrouterd.gateway.index import Index
from kvrouterd.gateway.local_tokenizer import LocalTokenizer
from kvrouterd.gateway.planner import Planner
from kvrouterd.gateway.request import RefusalError
from kvrouterd.gateway.tokens import Tokens
from kvrouterd.gateway.upstream import open_upstream, read_key
from kvrouterd.serving.address import Address
from kvrouterd.serving.daemon import background_tasks
from kvrouterd.serving.logs import printable


async def plan_here(routers: Sequence[Address], flags: PromptFlags, body: bytes) -> dict[str, Any]:

    local = {"": LocalTokenizer(flags.tokenizer)} if flags.tokenizer else {}
    cache_weight = configured_value("gateway", "weight-cache")
    with ThreadPoolExecutor(1) as threads:
        async with open_upstream(read_key(flags.engine_key_file)) as upstream, background_tasks():
            index = Index(routers)
            fleet = Fleet(index, upstream, {}, flags.tenant)
            await fleet.start()
            if index.failure:
                raise click.ClickException(index.failure)
            if not any(fleet.engines()):
                raise click.ClickException("no node names an engine: check their --engine-url, and --tenant")
            tokens = Tokens(upstream, local, threads)
            planner = Planner(fleet, index, tokens, Checks(Counter()), threads, cache_weight)
            try:
                return await explain(planner, body)
            except RefusalError as refusal:
                down = "".join(
                    f"; {url}: {each.failure}" for url, each in fleet.servers.items() if each.failure
                )
                raise click.ClickException(printable(f"{refusal}{down}")) from None
