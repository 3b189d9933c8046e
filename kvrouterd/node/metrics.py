"""A node's Prometheus metrics. Every label value exists from the start, at zero."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product

from prometheus_client import Counter, Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouterd.node.client_kernels import ClientKernels
from kvrouterd.node.holds import Holds
from kvrouterd.node.pins import Pins
from kvrouterd.pools.disk import DiskPool
from kvrouterd.serving import hints
from kvrouterd.serving.daemon import new_registry
from kvrouterd.serving.tallies import Durations, counts
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.store import Store
from kvrouterd_client._proto import common_pb2
from kvrouterd_client._wire import DOMAINS

_OPERATIONS = ("store", "lookup", "load", "source_write")
_OUTCOMES: dict[int, str] = {
    status: name.removeprefix("STATUS_").lower() for name, status in common_pb2.Status.items() if status
}
_TIERS = {common_pb2.TIER_GPU: "gpu", common_pb2.TIER_HOST: "host", common_pb2.TIER_DISK: "disk"}
_POOL_METRICS: list[
    tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, Callable[[Region], int]]
] = [
    (GaugeMetricFamily, "pool_capacity_bytes", "The pool's size.", lambda pool: pool.capacity_bytes),
    (
        GaugeMetricFamily,
        "pool_used_bytes",
        "Pool space in use.",
        lambda pool: pool.capacity_bytes - pool.free_bytes,
    ),
    (GaugeMetricFamily, "pool_pages", "Pages held and announced.", lambda pool: pool.kept_pages),
    (CounterMetricFamily, "evicted_pages", "Pages dropped to make room.", lambda pool: pool.evicted_pages),
    (CounterMetricFamily, "spilled_pages", "Pages moved to the tier below.", lambda pool: pool.spilled_pages),
]


class NodeMetrics:
    def __init__(
        self, store: Store, holds: Holds, pins: Pins, shelves: Mapping[bytes, Shelf], disk: DiskPool | None
    ) -> None:
        self.registry = new_registry("node")
        self.registry.register(_StoreCollector(store, holds, pins, shelves, disk))
        self._operations = counts(
            self.registry,
            "kvrouterd_operations",
            "Finished operations.",
            ["op", "outcome"],
            product(_OPERATIONS, _OUTCOMES.values()),
        )
        self._seconds = Durations(
            self.registry,
            "kvrouterd_operation_seconds",
            "Time from an operation's arrival to its end.",
            "op",
            _OPERATIONS,
        )
        self.transfer_bytes = self._counters(
            "kvrouterd_transfer_bytes",
            "Page bytes moved.",
            "op",
            ("store", "local_deliver", "remote_deliver", "source_write"),
        )
        self.lookup_pages = self._counters(
            "kvrouterd_lookup_pages",
            "Pages that lookups asked for, by whether any node had them.",
            "outcome",
            ("found", "missing"),
        )
        self.load_pages = self._counters(
            "kvrouterd_load_pages",
            "Pages that loads asked for, by where they were found.",
            "source",
            ("local", "remote", "none"),
        )
        self.source_messages = self._counters(
            "kvrouterd_source_messages", "UCX messages sent to peers.", "form", ("run", "span", "packed")
        )
        self.hints = self._counters(
            "kvrouterd_hints",
            "Hints that a lookup or load needed, by what became of them.",
            "outcome",
            hints.OUTCOMES,
        )
        self.peer_failures = self._counter(
            "kvrouterd_peer_failures", "Links to owners that broke or stalled."
        )
        self.checksum_failures = self._counter("kvrouterd_checksum_failures", "Pages found corrupt.")
        self.inventory_snapshots = self._counter(
            "kvrouterd_inventory_snapshots", "Times that the whole inventory was sent to a router."
        )
        self.engine_event_errors = self._counter(
            "kvrouterd_engine_event_errors", "Gaps and malformed batches in the engine's KV events."
        )
        self.disk_read_bytes = self._counter(
            "kvrouterd_disk_read_bytes", "Page bytes read from the disk pool."
        )
        self.allocated_bytes = Gauge(
            "kvrouterd_allocated_bytes", "Pool space that serves as engines' slots.", registry=self.registry
        )
        self.clients = Gauge("kvrouterd_clients", "Connected clients.", registry=self.registry)
        self.client_kernels = ClientKernels()
        self.registry.register(self.client_kernels)
        self.routers_connected = Gauge(
            "kvrouterd_routers_connected", "Routers that the inventory reaches.", registry=self.registry
        )

    def finished(self, op: str, status: int, duration_s: float) -> None:
        self._operations[op, _OUTCOMES.get(status, "invalid")] += 1
        self._seconds.observe(op, duration_s)

    def watch_peers(self, transports: Callable[[], Iterable[str]]) -> None:
        self.registry.register(_PeerCollector(transports))

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(name, meaning, registry=self.registry)

    def _counters(self, name: str, meaning: str, label: str, values: Iterable[str]) -> dict[str, int]:
        return counts(self.registry, name, meaning, [label], values)


class _StoreCollector(Collector):
    def __init__(
        self, store: Store, holds: Holds, pins: Pins, shelves: Mapping[bytes, Shelf], disk: DiskPool | None
    ) -> None:
        self._store, self._holds, self._pins, self._shelves, self._disk = store, holds, pins, shelves, disk

    def collect(self) -> Iterator[Metric]:
        store = self._store
        claimed_pages = store.in_transfer(slice(None))
        yield GaugeMetricFamily("kvrouterd_claimed_pages", "Pages in use by a transfer.", claimed_pages)
        yield GaugeMetricFamily("kvrouterd_offered_pages", "Pages held for handoffs.", self._holds.pages)
        yield _labelled(
            CounterMetricFamily, "offers", "Offers that have ended.", "outcome", self._holds.ended
        )
        domain_bytes = dict.fromkeys(DOMAINS, 0)
        for shelf in self._shelves.values():
            if (domain := shelf.spec.identity.get("domain")) in domain_bytes:
                domain_bytes[domain] += len(shelf.row_by_hash) * shelf.page_bytes
        yield _labelled(
            GaugeMetricFamily, "domain_bytes", "Pool space of each domain.", "domain", domain_bytes
        )
        yield GaugeMetricFamily(
            "kvrouterd_pinned_pages", "Pages that an operator has pinned.", len(self._pins)
        )
        disk = self._disk
        yield CounterMetricFamily(
            "kvrouterd_disk_errors", "Failed reads and writes of the disk pool.", disk.errors if disk else 0
        )
        yield GaugeMetricFamily(
            "kvrouterd_disk_degraded",
            "1 while the disk pool takes no pages, after an error.",
            bool(disk and not disk.is_writable),
        )
        for name, meaning, values in (
            (
                "quota_bytes",
                "The quota of each `tenant`.",
                {name: quota.limit_bytes for name, quota in store.quotas.items()},
            ),
            (
                "quota_used_bytes",
                "The part of its quota that each `tenant` uses.",
                {name: quota.used_bytes for name, quota in store.quotas.items()},
            ),
        ):
            yield _labelled(GaugeMetricFamily, name, meaning, "tenant", values)
        for family, name, meaning, measure in _POOL_METRICS:
            by_tier = dict.fromkeys(_TIERS.values(), 0)
            for region in store.regions:
                by_tier[_TIERS[region.tier]] += measure(region)
            yield _labelled(family, name, meaning, "tier", by_tier)


class _PeerCollector(Collector):
    def __init__(self, transports: Callable[[], Iterable[str]]) -> None:
        self._transports = transports

    def collect(self) -> Iterator[Metric]:
        transports = list(self._transports())
        yield GaugeMetricFamily("kvrouterd_peers", "Owners that this node has a link to.", len(transports))
        links = {transport: transports.count(transport) for transport in transports}
        yield _labelled(
            GaugeMetricFamily,
            "peer_transports",
            "Links to owners, by a `transport` label such as tcp/eth0.",
            "transport",
            links,
        )


def _labelled(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    metric = family(f"kvrouterd_{name}", meaning, labels=[label])
    for label_value, value in values.items():
        metric.add_metric([label_value], value)
    return metric
