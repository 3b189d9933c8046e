"""A node's account of itself, for `kvrouterd status`. Its figures are those of the metrics."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prometheus_client import Gauge

from kvrouterd.node.control.steering import MAX_NAMESPACES
from kvrouterd.node.faults import Faults
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.usage import quotas, usage_by_namespace
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers.links import Links
from kvrouterd.node.routing.connectors import Connectors
from kvrouterd.node.routing.inventory import Inventory
from kvrouterd.serving.models import is_internal
from kvrouterd.serving.routers import Routers
from kvrouterd.transport.rdma import rdma_ports
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
from kvrouterd_client._protocol.generated.status_pb2 import (
    GatewayStatus,
    GetStatusResponse,
    ListEnginesRequest,
    ListEnginesResponse,
)
from kvrouterd_client._protocol.identity import digest
from kvrouterd_client._protocol.version import __version__

_MAX_GATEWAYS = 64
_MAX_GATEWAY_BYTES = 256 << 10
_GATEWAY_S = 5.0


class StatusService:
    """The gRPC service behind `kvrouterd status`."""

    def __init__(
        self,
        metrics: NodeMetrics,
        memory: Memory,
        connectors: Connectors,
        faults: Faults,
        address: str,
        links: Links,
        routers: Routers,
        inventory: Inventory,
        devices: Callable[[], list[GetStatusResponse.Device]],
        host_pool_numa_nodes: Sequence[int],
        engines: Callable[[], ListEnginesResponse],
    ) -> None:
        self._metrics = metrics
        self._memory = memory
        self._connectors = connectors
        self._faults = faults
        self._address = address
        self._links = links
        self._routers = routers
        self._inventory = inventory
        self._devices = devices
        self._engines = engines
        # By address: what each gateway last said, and until when that stands.
        self._gateways: dict[str, tuple[GatewayStatus, float]] = {}
        self._host_pool_numa_nodes = host_pool_numa_nodes
        self._started_s = time.monotonic()
        Gauge(
            "kvrouterd_rdma_ports",
            "The machine's active RDMA ports, at the node's start.",
            registry=metrics.registry,
        ).set(list(rdma_ports().values()).count("ACTIVE"))
        Gauge(
            "kvrouterd_inventory_lag_seconds",
            "How long the least informed router has been missing news of this node.",
            registry=metrics.registry,
        ).set_function(lambda: max((each.lag_seconds for each in self._router_states()), default=0))

    async def GetStatus(self, *_: Any) -> GetStatusResponse:
        samples = [sample for family in self._metrics.registry.collect() for sample in family.samples]

        def by(label: str, name: str, **only: str) -> Counter[str]:
            totals: Counter[str] = Counter()
            for sample in samples:
                if sample.name == f"kvrouterd_{name}" and only.items() <= sample.labels.items():
                    totals[sample.labels.get(label, "")] += int(sample.value)
            return totals

        used, pages, evicted = (
            by("tier", name) for name in ("pool_used_bytes", "pool_pages", "evicted_pages_total")
        )
        return GetStatusResponse(
            address=self._address,
            version=__version__,
            uptime_seconds=time.monotonic() - self._started_s,
            rdma_ports=by("", "rdma_ports").total(),
            clients=by("", "clients").total(),
            client_kernels=self._metrics.client_kernels.by_session.values(),
            pools=[
                GetStatusResponse.Pool(
                    tier=tier,
                    capacity_bytes=size,
                    used_bytes=used[tier],
                    pages=pages[tier],
                    evicted_pages=evicted[tier],
                )
                for tier, size in by("tier", "pool_capacity_bytes").items()
                if size
            ],
            object_store_bytes=by("", "object_store_bytes").total(),
            object_store_pages=by("", "object_store_pages").total(),
            namespaces=self.namespaces()[:MAX_NAMESPACES],
            peers=[
                GetStatusResponse.Peer(address=link.address, transport=link.transports)
                for link in self._links.live()
            ],
            link_failures=self._links.failures(),
            routers=self._router_states(),
            lookup_pages=by("outcome", "lookup_pages_total"),
            load_pages=by("source", "load_pages_total"),
            transfer_bytes=by("op", "transfer_bytes_total"),
            stores=by("outcome", "operations_total", op="store"),
            checksum_failures=by("", "checksum_failures_total").total(),
            peer_failures=by("", "peer_failures_total").total(),
            gateways=[each for each, until_s in self._gateways.values() if time.monotonic() < until_s],
            devices=self._devices(),
            host_pool_numa_nodes=self._host_pool_numa_nodes,
            engine_pages=self._metrics.hits.totals(),
            recent_engine_pages=self._metrics.hits.recent(),
            engines=[
                *map(_describe_engine, self._connectors.reports),
                *[GetStatusResponse.Engine()] * self._connectors.count_unreported_engines(),
            ],
            quotas=[
                GetStatusResponse.Quota(tenant=tenant, limit_bytes=limit_bytes, used_bytes=used_bytes)
                for tenant, (limit_bytes, used_bytes) in sorted(quotas(self._memory).items())
            ],
            drained=self._memory.is_drained,
            awaits_clients=self._memory.pools.host.is_of_earlier_run and not self._connectors.has_had_session,
            problems=self._faults.problems(),
        )

    async def ListEngines(self, request: ListEnginesRequest, _: Any) -> ListEnginesResponse:
        if request.HasField("gateway") and request.ByteSize() <= _MAX_GATEWAY_BYTES:
            self._gateways.pop(request.gateway.address, None)
            self._gateways[request.gateway.address] = request.gateway, time.monotonic() + _GATEWAY_S
            if len(self._gateways) > _MAX_GATEWAYS:
                del self._gateways[next(iter(self._gateways))]
        return self._engines()

    def namespaces(self) -> list[GetStatusResponse.Namespace]:
        """The one with the most pages comes first."""
        clients: dict[bytes, set[int]] = {}
        for number, session in enumerate(self._connectors.sessions):
            for spec in session.specs:
                clients.setdefault(spec.namespace, set()).add(number)
        listed = [
            GetStatusResponse.Namespace(
                identity=usage.identity,
                pages=usage.pages,
                size_bytes=usage.size_bytes,
                pinned_bytes=usage.pinned_bytes,
                tokens=usage.tokens,
                served_names=self._memory.pools.notes.names.get(usage.identity.get("model", "")),
                clients=sorted(clients.get(namespace, ())),
            )
            for namespace, usage in usage_by_namespace(self._memory).items()
            if not is_internal(usage.identity)
        ]
        return sorted(listed, key=lambda each: -each.pages)

    def _router_states(self) -> Iterator[GetStatusResponse.Router]:
        now_s = time.monotonic()
        for name in self._routers.unresolved:
            yield GetStatusResponse.Router(
                address=str(name), lag_seconds=now_s - self._started_s, failure="the name does not resolve"
            )
        feeds = dict(self._inventory.feeds)
        for router in sorted(self._routers.expected(lambda each: each in feeds and not feeds[each].failure)):
            if feed := feeds.get(router):
                yield GetStatusResponse.Router(
                    address=str(router),
                    lag_seconds=now_s - (feed.behind_since_s or now_s),
                    failure=feed.failure,
                )


def _describe_engine(report: EngineReport) -> GetStatusResponse.Engine:
    recipe = report.recipe
    fields = {
        "engine": recipe.engine,
        "hash algorithm": recipe.algorithm,
        "hash seed": digest(recipe.first_parent.hex()).hex()[:8],
        "tokens in a hash": str(recipe.block_tokens),
        "lookahead": str(recipe.lookahead).lower(),
    }
    return GetStatusResponse.Engine(model=report.model, tenant=report.tenant, recipe=fields)
