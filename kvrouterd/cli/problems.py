"""What `status` concludes from the daemons' answers: each problem's kind, what is wrong, and the fix."""

from collections import Counter
from collections.abc import Iterator

from kvrouterd.cli.fleet import Report, clients_by_kernel, live_nodes, name_processes, summarize
from kvrouterd.cli.placement import far_pool_problems
from kvrouterd.serving.models import without_revision
from kvrouterd.transport.worker import is_tcp
from kvrouterd_client._protocol.identity import difference

Problem = tuple[str, str, str]

_STALE_S = 5.0
# Fewer requests than this may all be cold by chance.
_TELLING_REQUESTS = 20
_FAILING_SHARE = 0.1
# The kernels that are fallbacks, and how to get the fast one.
SLOW_KERNEL_FIXES = {
    "numpy": "Install it again with a C compiler and Python's headers, and unset KVROUTERD_DISABLE_KERNELS.",
    "torch": "Install Triton and a C compiler beside the engine, and unset KVROUTERD_DISABLE_KERNELS. "
    "Layers that span host and GPU always use torch.",
}


def conclude(report: Report, earlier: Report | None) -> None:
    """Adds the summaries, the problems, and notes on what only looks like one."""
    summarize(report, earlier)
    found = (
        *_fleet_problems(report),
        *_namespace_problems(report),
        *_recipe_problems(report),
        *_node_problems(report),
        *_gateway_problems(report),
    )
    report["problems"] = [
        {"kind": kind, "what": what, "fix": fix} for kind, what, fix in dict.fromkeys(found)
    ]
    report["notes"] = [
        f"node {node['address']} has had no client since its restart. "
        "An idle one connects at its next request."
        for node in live_nodes(report)
        if node["awaits_clients"]
    ]


def refusals(router: Report) -> Iterator[Problem]:
    for host, reason in router["refused_hosts"].items():
        yield (
            "node_refused",
            f"router {router['address']} refuses a node at {host} for its {reason}",
            "Give that node the fleet's --token-file."
            if reason == "token"
            else "Upgrade the older of the two.",
        )


def _fleet_problems(report: Report) -> Iterator[Problem]:
    for role in ("router", "node", "gateway"):
        for each in report.get(f"{role}s", ()):
            if each["error"]:
                yield (
                    "unreachable",
                    f"{role} {each['address']} does not answer: {each['error']}",
                    "Check that it runs, and run `kvrouterd doctor`.",
                )
    if not report["nodes"] and not all(router["error"] for router in report["routers"]):
        yield (
            "no_nodes",
            "no node reports to the routers",
            "Start nodes with --router, and look at one with --node.",
        )
    for router in report["routers"]:
        yield from refusals(router)
    if len(versions := Counter(node["version"] for node in live_nodes(report))) > 1:
        yield "versions", f"the nodes run {' and '.join(sorted(versions))}", "Finish the upgrade."


def _namespace_problems(report: Report) -> Iterator[Problem]:
    """Namespaces of one model that differ. Tenants and drafts are apart on purpose."""
    # A client that has several, such as one for each group of layers, shows that they belong together.
    ids_by_client: dict[tuple[str, int], set[str]] = {}
    for node in live_nodes(report):
        for each in node["namespaces"]:
            for client in each["clients"]:
                ids_by_client.setdefault((node["address"], client), set()).add(each["id"])
    together = set(map(frozenset, ids_by_client.values()))
    in_use = frozenset().union(*together)
    models_in_use = {each["identity"].get("model") for each in report["namespaces"] if each["id"] in in_use}
    # A node of an earlier release does not say which are in use.
    knows_use = all(node["engine_pages"] for node in live_nodes(report))
    first_of_model: dict[object, Report] = {}
    for each in report["namespaces"]:
        identity = each["identity"]
        # The pages of a revision that no engine runs any more only wait for their eviction.
        if knows_use and identity.get("model") not in models_in_use:
            continue
        model = without_revision(identity.get("model", ""))
        first = first_of_model.setdefault((model, identity.get("tenant"), identity.get("domain")), each)
        if first is each or (knows_use and not {each["id"], first["id"]} & in_use):
            continue
        if not any({each["id"], first["id"]} <= ids for ids in together):
            yield (
                "cannot_share",
                f"{model}: namespace {each['id']} (here: {each['nodes'][0]}) cannot share with {first['id']} "
                f"(there: {first['nodes'][0]}): {difference(identity, first['identity'])}",
                "Give the engines the same value, unless they are meant to differ. "
                "If no engine uses one any more, drop it with `kvrouterd clear --namespace`.",
            )


def _recipe_problems(report: Report) -> Iterator[Problem]:
    first_of_model: dict[object, tuple[str, dict[str, str]]] = {}
    for node in live_nodes(report):
        for engine in filter(lambda each: each["model"], node["engines"]):
            recipe = engine["recipe"]
            key = engine["model"], engine["tenant"], recipe["engine"]
            address, first = first_of_model.setdefault(key, (node["address"], recipe))
            if recipe != first:
                yield (
                    "recipes_differ",
                    f"{engine['model']}: an engine (here: {node['address']}) hashes prompts unlike another "
                    f"(there: {address}), so they share nothing: {difference(recipe, first)}",
                    "Give the engines the same hash algorithm and block size, "
                    "and the same PYTHONHASHSEED or none.",
                )


def _gateway_problems(report: Report) -> Iterator[Problem]:
    for gateway in report.get("gateways", ()):
        for each in gateway.get("problems", ()):
            yield f"gateway_{each['kind']}", f"gateway {gateway['address']}: {each['what']}", each["fix"]


def _node_problems(report: Report) -> Iterator[Problem]:
    nodes = live_nodes(report)
    fleet_has_pages = any(
        node["object_store_pages"] or any(pool["pages"] for pool in node["pools"]) for node in nodes
    )
    for node in nodes:
        for kind, what, fix in _problems_of(node, fleet_has_pages, len(nodes) > 1):
            yield kind, f"node {node['address']}: {what}", fix


def _hit_problems(node: Report, fleet_has_pages: bool) -> Iterator[Problem]:
    recent: Counter[str] = Counter(node["recent_engine_pages"])
    if not (node["clients"] or node["awaits_clients"] or node["drained"]):
        yield (
            "no_engine",
            "no engine is connected",
            "Check the engine's connector, socket path and user. Its log names the cause.",
        )
    if recent["failed"] > _FAILING_SHARE * (recent["failed"] + recent["delivered"]):
        yield (
            "loads_failing",
            f"in the last 5 minutes, loads failed for {recent['failed']} pages "
            f"and delivered {recent['delivered']}",
            "The engine's log names the cause. Run `kvrouterd doctor` there, which checks each peer.",
        )
    elif recent["requests"] < _TELLING_REQUESTS or recent["delivered"] or recent["found"]:
        return
    elif not fleet_has_pages:
        yield (
            "nothing_stored",
            "every page misses, since no node holds any",
            "Check that engines store, and that prompts fill a page.",
        )
    else:
        yield (
            "no_hits",
            f"every page has missed, in the {recent['requests']} requests of the last 5 minutes",
            "If prompts do share prefixes, give the engines one tenant, hash algorithm and hash seed.",
        )


def _problems_of(node: Report, fleet_has_pages: bool, has_company: bool) -> Iterator[Problem]:
    for each in node["problems"]:
        yield each["kind"], each["what"], each["fix"]
    if node["drained"]:
        yield "drained", "it is drained: out of routing, and refusing stores", "Run `kvrouterd resume` there."
    for router in node["routers"]:
        if router["failure"] or router["lag_seconds"] > _STALE_S:
            yield (
                "inventory_stale",
                f"router {router['address']} is {router['lag_seconds']:.0f} s behind: "
                f"{router['failure'] or 'it reads too slowly'}",
                "Other nodes cannot find its pages. Run `kvrouterd doctor` there.",
            )
    if has_company and not node["routers"]:
        yield "no_router", "it has no router, so it shares nothing", "Give it --router."
    yield from _hit_problems(node, fleet_has_pages)
    for cause in node["link_failures"]:
        yield "link_failed", f"it could not read from {cause}", "Run `kvrouterd doctor` there."
    for kernel, process_ids in clients_by_kernel(node).items():
        if kernel in SLOW_KERNEL_FIXES:
            yield (
                "slow_kernel",
                f"the client in process {name_processes(process_ids)} copies with {kernel}, which is slow",
                SLOW_KERNEL_FIXES[kernel],
            )
    if (full := node["stores"].get("full", 0)) > node["stores"].get("ok", 0):
        what = f"most stores ({full}) since its start found no room"
        yield "pool_full", what, "Enlarge the pool or the tenant's quota."
    if node["checksum_failures"]:
        yield (
            "corruption",
            f"{node['checksum_failures']} pages were corrupt, and dropped",
            "Check memory, disks and the network.",
        )
    for what, fix in far_pool_problems(node["host_pool_numa_nodes"], node["devices"]):
        yield "far_pool", what, fix
    for peer in node["peers"]:
        if node["rdma_ports"] and is_tcp(peer["transport"]):
            yield (
                "tcp_fallback",
                f"it reads from {peer['address']} over {peer['transport']}",
                "Run `kvrouterd doctor` on both, and set --require-rdma.",
            )
