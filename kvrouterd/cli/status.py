"""`kvrouterd status`: the fleet as tables or JSON."""

import asyncio
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import click
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrouterd.cli.fleet import Report, clients_by_kernel, live_nodes, name_processes, survey
from kvrouterd.cli.models import describe
from kvrouterd.cli.options import configured_value, credential_options, examples, gateways_option, json_option
from kvrouterd.cli.placement import name_devices
from kvrouterd.cli.problems import conclude
from kvrouterd.cli.tables import new_console, table
from kvrouterd.serving.address import Address
from kvrouterd.serving.logs import printable
from kvrouterd.serving.settings.values import duration_s, rounded_size


@click.command(
    epilog=examples(
        "status",
        "status --router 10.0.0.5:7400 --token-file token --watch",
        "status --node 10.0.0.6:7410 --json",
    )
)
@click.option(
    "--router",
    "routers",
    multiple=True,
    type=Address.parse,
    metavar="HOST:PORT",
    help="Show every node that reports to it.",
)
@click.option(
    "--node",
    "nodes",
    multiple=True,
    type=Address.parse,
    metavar="HOST:PORT",
    help="Show this node, whether it reports or not.",
)
@gateways_option
@click.option("--watch", is_flag=True, help="Keep refreshing. With --json, print a line each time.")
@click.option(
    "--interval", default="1s", type=duration_s, metavar="TIME", help="Throughput is measured over this."
)
@json_option
@credential_options
def status(
    routers: Sequence[Address],
    nodes: Sequence[Address],
    gateways: Sequence[Address],
    watch: bool,
    interval: float,
    as_json: bool,
) -> None:
    """Show the fleet, and what keeps it from sharing pages.

    Without --router, --node or --gateway, it asks this machine's daemons and the node's routers.
    It exits with 1 if a daemon does not answer.
    """
    guesses = []
    if not (routers or nodes or gateways):
        nodes = [configured_value("node", "listen").local]
        routers = configured_value("node", "router")
        guesses = [*nodes]
        if not routers:
            guesses += (routers := [configured_value("router", "listen").local])

    async def show_reports(show: Callable[[Report], object]) -> Report:
        earlier = await survey(routers, nodes, gateways)
        while True:
            await asyncio.sleep(interval)
            report = await survey(routers, nodes, gateways)
            _drop_absent(report, guesses)
            conclude(report, earlier)
            show(earlier := report)
            if not watch:
                return report

    console = new_console()
    with suppress(KeyboardInterrupt):
        if watch and console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                asyncio.run(show_reports(lambda report: live.update(_render(report), refresh=True)))
        last = asyncio.run(
            show_reports(
                lambda report: click.echo(json.dumps(report)) if as_json else console.print(_render(report))
            )
        )
        sys.exit(any(each["error"] for each in (*last["routers"], *last["nodes"], *last["gateways"])))


def _drop_absent(report: Report, guesses: Sequence[Address]) -> None:
    """A machine need not run both daemons, so a guess may be missing if another daemon answers."""
    expected = {address for router in report["routers"] for address in router["nodes"]}
    optional = set(map(str, guesses)) - expected
    if not all(each["error"] for each in (*report["routers"], *report["nodes"])):
        for role in ("routers", "nodes"):
            report[role] = [
                each for each in report[role] if not (each["error"] and each["address"] in optional)
            ]


def _render(report: Report) -> Group:
    nodes = live_nodes(report)
    parts: list[Table | Text] = [
        *table(
            ("router", "nodes", "state"),
            ((each["address"], len(each["nodes"]), _router_state(each)) for each in report["routers"]),
        ),
        *table(("gateway", "engines up", "state"), map(_gateway_row, report["gateways"])),
        *table(
            (
                *("node", "state", "engines", "hit rate", "last 5 min", "from peers"),
                *("store/s", "load/s", "send/s", "inventory lag"),
            ),
            map(_node_row, nodes),
        ),
        *table(
            ("node", "pool", "used", "capacity", "pages", "evicted"),
            (
                (
                    node["address"],
                    pool["tier"],
                    rounded_size(pool["used_bytes"]),
                    rounded_size(pool["capacity_bytes"]),
                    f"{pool['pages']:,}",
                    f"{pool['evicted_pages']:,}",
                )
                for node in nodes
                for pool in node["pools"]
            ),
        ),
        *table(
            ("node", "tenant", "model", "size", "pinned", "tokens", "tokens that fit"),
            (_model_row(node, model) for node in nodes for model in node["models"]),
        ),
        *table(
            ("node", "tenant", "size", "pinned", "in memory", "quota"),
            (row for node in nodes for row in _tenant_rows(node)),
        ),
        *table(
            ("node", "host pool on NUMA", "nics", "gpus"),
            (
                (
                    node["address"],
                    ", ".join(map(str, node["host_pool_numa_nodes"])) or "-",
                    name_devices(node["devices"], "nic") or "-",
                    name_devices(node["devices"], "gpu") or "-",
                )
                for node in nodes
            ),
        ),
        *table(
            ("node", "reads from", "transport"),
            (
                (node["address"], peer["address"], peer["transport"])
                for node in nodes
                for peer in node["peers"]
            ),
        ),
        *table(
            ("node", "kernel", "clients", "process ids"),
            (
                (node["address"], kernel, len(process_ids), name_processes(process_ids))
                for node in nodes
                for kernel, process_ids in clients_by_kernel(node).items()
            ),
        ),
        *table(
            ("namespace", "model", "tenant", "domain", "page tokens", "pages", "nodes"),
            map(_namespace_row, report["namespaces"]),
        ),
    ]
    if stored := max(
        (
            (node["object_store_bytes"], node["object_store_pages"])
            for node in nodes
            if node["object_store_bytes"]
        ),
        default=None,
    ):
        parts += table(("object store", "pages"), [(rounded_size(stored[0]), f"{stored[1]:,}")])
    parts += (Text(printable(note)) for note in report["notes"])
    for problem in report["problems"]:
        parts += Text(f"! {printable(problem['what'])}", "yellow"), Text(f"  {printable(problem['fix'])}")
    return Group(*parts) if report["problems"] else Group(*parts, Text("No problems found.", "green"))


def _router_state(router: Report) -> str:
    return "unreachable" if router["error"] else "warming up" if router["warming_up"] else "ready"


def _gateway_row(gateway: Report) -> tuple[object, ...]:
    if gateway["error"]:
        return gateway["address"], "-", "unreachable"
    kinds = ", ".join(dict.fromkeys(problem["kind"] for problem in gateway["problems"]))
    return (
        gateway["address"],
        f"{gateway['healthy_engines']} of {gateway['engines']}",
        kinds or "routes by cache",
    )


def _node_row(node: Report) -> tuple[object, ...]:
    def rate(*ops: str) -> str:
        rates = [node["bytes_per_second"].get(op) for op in ops]
        return "-" if None in rates else rounded_size(sum(rates))

    loaded = sum(pages for source, pages in node["load_pages"].items() if source != "none")
    lags_s = [router["lag_seconds"] for router in node["routers"]]
    return (
        node["address"],
        "drained" if node["drained"] else "serving",
        # A node of an earlier release knows only its clients.
        len(node["engines"]) if node["engine_pages"] else node["clients"],
        *("-" if node[name] is None else f"{node[name]:.1%}" for name in ("hit_rate", "recent_hit_rate")),
        f"{node['load_pages'].get('remote', 0) / loaded:.1%}" if loaded else "-",
        rate("store"),
        rate("local_deliver", "remote_deliver"),
        rate("source_write"),
        f"{max(lags_s):.2f} s" if lags_s else "no router",
    )


def _model_row(node: Report, model: Report) -> tuple[object, ...]:
    if not node["engine_pages"]:
        return node["address"], model["tenant"] or "-", model["model"], *"----"
    return (
        node["address"],
        model["tenant"] or "-",
        describe(model["model"], "", model["served_names"]),
        rounded_size(model["size_bytes"]),
        rounded_size(model["pinned_bytes"]),
        f"{model['tokens']:,}",
        ", ".join(f"{tier} {tokens:,}" for tier, tokens in model["pool_tokens"].items()) or "-",
    )


def _tenant_rows(node: Report) -> Iterator[tuple[object, ...]]:
    """Nothing for a node that has neither tenants nor quotas."""
    quotas = {each["tenant"]: each for each in node["quotas"]}
    tenants = sorted({*quotas, *(each["tenant"] for each in node["models"])})
    for tenant in tenants if node["engine_pages"] and (quotas or any(tenants)) else ():
        own, quota = [each for each in node["models"] if each["tenant"] == tenant], quotas.get(tenant)
        yield (
            node["address"],
            tenant or "-",
            *(rounded_size(sum(each[name] for each in own)) for name in ("size_bytes", "pinned_bytes")),
            *(rounded_size(quota[name]) if quota else "-" for name in ("used_bytes", "limit_bytes")),
        )


def _namespace_row(namespace: Report) -> tuple[object, ...]:
    fields = (namespace["identity"].get(name) or "-" for name in ("model", "tenant", "domain", "page_tokens"))
    return namespace["id"], *fields, f"{namespace['pages']:,}", len(namespace["nodes"])
