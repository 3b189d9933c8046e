"""What `status` and `doctor` ask of running daemons, and the sums of their answers."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from kvrouterd.cli.gateway_calls import GatewayError, call_gateway
from kvrouterd.serving.address import Address
from kvrouterd.serving.models import is_internal
from kvrouterd.serving.streams import STREAM_ERRORS, describe, open_channel
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc, status_pb2, status_pb2_grpc
from kvrouterd_client._protocol.identity import digest

# As `status --json` prints it.
Report = dict[str, Any]

TIMEOUT_S = 3.0
_CALLS_AT_ONCE = 64
_NAMED_PROCESSES = 8


async def ask_router(address: Address) -> Report:
    try:
        async with open_channel(address, configured=True) as channel:
            answer = await router_pb2_grpc.RouterServiceStub(channel).ListNodes(
                router_pb2.ListNodesRequest(), timeout=TIMEOUT_S
            )
    except STREAM_ERRORS as error:
        return {
            "address": str(address),
            "error": describe(error),
            "nodes": [],
            "warming_up": False,
            "refused_hosts": {},
        }
    return {
        "address": str(address),
        "error": "",
        "nodes": [node.address for node in answer.nodes],
        "warming_up": answer.warming_up,
        "refused_hosts": plain(answer.refused_hosts),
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


def summarize(report: Report, earlier: Report | None) -> None:
    """Adds hit rates, throughput since `earlier`, each node's models, and the fleet's namespaces."""
    before = {node["address"]: node for node in live_nodes(earlier)} if earlier else {}
    for node in live_nodes(report):
        node["namespaces"] = [each for each in node["namespaces"] if not is_internal(each["identity"])]
        node["models"] = _models(node)
        node["hit_rate"] = _hit_rate(node["engine_pages"] or _estimated_engine_pages(node))
        node["recent_hit_rate"] = _hit_rate(node["recent_engine_pages"])
        last = before.get(node["address"])
        seconds = node["uptime_seconds"] - last["uptime_seconds"] if last else 0
        node["bytes_per_second"] = {
            op: max(total - last["transfer_bytes"].get(op, 0), 0) / seconds if last and seconds > 0 else None
            for op, total in node["transfer_bytes"].items()
        }
    report["namespaces"] = _namespaces(report)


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


def _hit_rate(pages: dict[str, int]) -> float | None:
    asked = sum(pages.get(outcome, 0) for outcome in ("delivered", "missing", "failed"))
    return pages.get("delivered", 0) / asked if asked else None


def _estimated_engine_pages(node: Report) -> dict[str, int]:
    """For a node of an earlier release, which counts each rank's load, and prefetches too."""
    loads: Counter[str] = Counter(node["load_pages"])
    missing = loads["none"] + node["lookup_pages"].get("missing", 0)
    return {"delivered": loads["local"] + loads["remote"], "missing": missing}


def _models(node: Report) -> list[Report]:
    """A model's namespaces are mostly parts of the same tokens, such as its groups of layers."""
    models: dict[tuple[str, str], Report] = {}
    for each in node["namespaces"]:
        tenant, model = each["identity"].get("tenant", ""), each["identity"].get("model", "")
        sums = {"size_bytes": 0, "pinned_bytes": 0, "tokens": 0}
        entry = models.setdefault(
            (tenant, model), {"tenant": tenant, "model": model, "served_names": each["served_names"], **sums}
        )
        entry["size_bytes"] += each["size_bytes"]
        entry["pinned_bytes"] += each["pinned_bytes"]
        entry["tokens"] = max(entry["tokens"], each["tokens"])
    for entry in models.values():
        entry["pool_tokens"] = {
            pool["tier"]: pool["capacity_bytes"] * entry["tokens"] // entry["size_bytes"]
            for pool in node["pools"]
            if entry["size_bytes"]
        }
    return [models[key] for key in sorted(models)]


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
