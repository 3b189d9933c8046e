"""What `status` and `doctor` ask of running daemons, and what they conclude from the answers."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import Message

from kvrouterd.cli.gateway_calls import GatewayError, call_gateway
from kvrouterd.cli.placement import far_pool_problems
from kvrouterd.serving.address import Address
from kvrouterd.serving.streams import STREAM_ERRORS, describe, open_channel
from kvrouterd.transport.worker import is_tcp
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc, status_pb2, status_pb2_grpc
from kvrouterd_client._protocol.identity import difference, digest

# As `status --json` prints it.
Report = dict[str, Any]

TIMEOUT_S = 3.0
_CALLS_AT_ONCE = 64
_STALE_S = 5.0
_NAMED_PROCESSES = 8
# The kernels that are fallbacks, and how to get the fast one.
SLOW_KERNEL_FIXES = {
    "numpy": "Install it again with a C compiler and Python's headers, and unset KVROUTERD_DISABLE_KERNELS.",
    "torch": "Install Triton and a C compiler beside the engine, and unset KVROUTERD_DISABLE_KERNELS. "
    "Layers that span host and GPU always use torch.",
}


async def ask_router(address: Address) -> Report:
    try:
        async with open_channel(address, configured=True) as channel:
            answer = await router_pb2_grpc.RouterServiceStub(channel).ListNodes(
                router_pb2.ListNodesRequest(), timeout=TIMEOUT_S
            )
    except STREAM_ERRORS as error:
        return {"address": str(address), "error": describe(error), "nodes": [], "warming_up": False}
    return {
        "address": str(address),
        "error": "",
        "nodes": [node.address for node in answer.nodes],
        "warming_up": answer.warming_up,
    }


async def ask_node(address: str, configured: bool) -> Report:
    try:
        async with open_channel(Address.parse(address), configured=configured) as channel:
            answer = await status_pb2_grpc.StatusServiceStub(channel).GetStatus(
                status_pb2.GetStatusRequest(), timeout=TIMEOUT_S
            )
    except STREAM_ERRORS as error:
        return {"address": address, "error": describe(error)}
    return {**plain(answer), "error": ""}


async def ask_gateway(address: Address) -> Report:
    try:
        return {**await call_gateway(address, "/v1/status", None, TIMEOUT_S), "error": ""}
    except GatewayError as error:
        return {"address": str(address), "error": str(error)}


async def survey(
    routers: Sequence[Address], nodes: Sequence[Address], gateways: Sequence[Address] = ()
) -> Report:
    """Asks these nodes and gateways, and every node that the routers list."""
    turns = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def ask(address: str, configured: bool) -> Report:
        async with turns:
            return await ask_node(address, configured)

    listings, given, asked = await asyncio.gather(
        asyncio.gather(*map(ask_router, routers)),
        asyncio.gather(*(ask(str(each), True) for each in nodes)),
        asyncio.gather(*map(ask_gateway, gateways)),
    )
    found = {node["address"]: node for node in given}
    listed = {address for router in listings for address in router["nodes"]} - found.keys()
    found |= {node["address"]: node for node in await asyncio.gather(*(ask(each, False) for each in listed))}
    # Each gateway tells several nodes, and its own answer is the newest.
    heard = [{**each, "error": ""} for node in found.values() for each in node.get("gateways", ())]
    by_address = {each["address"]: each for each in (*heard, *asked)}
    return {
        "routers": listings,
        "nodes": [found[address] for address in sorted(found)],
        "gateways": [by_address[address] for address in sorted(by_address)],
    }


def conclude(report: Report, earlier: Report | None) -> None:
    """Adds hit rates, throughput since `earlier`, the fleet's namespaces, and problems."""
    before = {node["address"]: node for node in live_nodes(earlier)} if earlier else {}
    for node in live_nodes(report):
        node["hit_rate"] = _hit_rate(node)
        last = before.get(node["address"])
        seconds = node["uptime_seconds"] - last["uptime_seconds"] if last else 0
        node["bytes_per_second"] = {
            op: max(total - last["transfer_bytes"].get(op, 0), 0) / seconds if last and seconds > 0 else None
            for op, total in node["transfer_bytes"].items()
        }
    report["namespaces"] = _namespaces(report)
    report["problems"] = [
        {"kind": kind, "what": what, "fix": fix}
        for kind, what, fix in (*_fleet_problems(report), *_node_problems(report), *_gateway_problems(report))
    ]


def live_nodes(report: Report) -> list[Report]:
    return [node for node in report["nodes"] if not node["error"]]


def clients_by_kernel(node: Report) -> dict[str, list[int]]:
    """The process ids of a node's clients. A client with tensors on a GPU runs two kernels."""
    process_ids: dict[str, list[int]] = {}
    for client in node["client_kernels"]:
        for kernel in client["kernels"]:
            process_ids.setdefault(kernel, []).append(client["process_id"])
    return process_ids


def name_processes(process_ids: list[int]) -> str:
    names = [str(process_id or "unknown") for process_id in sorted(set(process_ids))]
    return ", ".join(names[:_NAMED_PROCESSES] + ["..."] * (len(names) > _NAMED_PROCESSES))


def plain(value: Any) -> Any:
    """protobuf's own JSON would print 64-bit counts as strings."""
    if isinstance(value, Message):
        return {field.name: plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if hasattr(value, "items"):
        return dict(sorted(value.items()))
    return value if isinstance(value, str | int | float) else [plain(item) for item in value]


def _hit_rate(node: Report) -> float | None:
    """An engine that looks pages up first loads only those that exist, so its loads say little."""
    for pages, miss in ((node["lookup_pages"], "missing"), (node["load_pages"], "none")):
        if asked := sum(pages.values()):
            return float(1 - pages.get(miss, 0) / asked)
    return None


def _namespaces(report: Report) -> list[Report]:
    merged: dict[str, Report] = {}
    for node in live_nodes(report):
        for each in node["namespaces"]:
            each["id"] = name = digest(each["identity"]).hex()[:12]
            entry = merged.setdefault(
                name, {"id": name, "identity": each["identity"], "pages": 0, "nodes": []}
            )
            entry["pages"] += each["pages"]
            entry["nodes"].append(node["address"])
    return sorted(merged.values(), key=lambda entry: (-entry["pages"], entry["id"]))


def _fleet_problems(report: Report) -> Iterator[tuple[str, str, str]]:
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
    first_of_model: dict[object, Report] = {}
    for each in report["namespaces"]:
        identity = each["identity"]
        model = identity.get("model", "").partition("@")[0]
        # Tenants and drafts are apart on purpose, and handoff records have no layout.
        first = first_of_model.setdefault((model, identity.get("tenant"), identity.get("domain")), each)
        if first is not each and "page_tokens" in identity:
            yield (
                "cannot_share",
                f"{model}: namespace {each['id']} (here: {each['nodes'][0]}) cannot share with {first['id']} "
                f"(there: {first['nodes'][0]}): {difference(identity, first['identity'])}",
                "Give the engines the same value, unless they are meant to differ.",
            )
    if len(versions := Counter(node["version"] for node in live_nodes(report))) > 1:
        yield "versions", f"the nodes run {' and '.join(sorted(versions))}", "Finish the upgrade."


def _gateway_problems(report: Report) -> Iterator[tuple[str, str, str]]:
    for gateway in report.get("gateways", ()):
        for each in gateway.get("problems", ()):
            yield f"gateway_{each['kind']}", f"gateway {gateway['address']}: {each['what']}", each["fix"]


def _node_problems(report: Report) -> Iterator[tuple[str, str, str]]:
    nodes = live_nodes(report)
    fleet_has_pages = any(pool["pages"] for node in nodes for pool in node["pools"])
    for node in nodes:
        for kind, what, fix in _problems_of(node, fleet_has_pages, len(nodes) > 1):
            yield kind, f"node {node['address']}: {what}", fix


def _problems_of(node: Report, fleet_has_pages: bool, has_company: bool) -> Iterator[tuple[str, str, str]]:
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
    if not node["clients"]:
        yield (
            "no_engine",
            "no engine is connected",
            "Check the engine's connector, socket path and user. Its log names the cause.",
        )
    elif node["hit_rate"] == 0 and not fleet_has_pages:
        yield (
            "nothing_stored",
            "every page misses, since no node holds any",
            "Check that engines store, and that prompts fill a page.",
        )
    elif node["hit_rate"] == 0 and not node["link_failures"]:
        yield (
            "no_hits",
            "every page has missed",
            "If prompts do share prefixes, give the engines one tenant, hash algorithm and hash seed.",
        )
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
        yield "pool_full", f"most stores ({full}) found no room", "Enlarge the pool or the tenant's quota."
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
