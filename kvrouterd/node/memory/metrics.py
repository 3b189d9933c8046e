"""The metrics of a node's pools, which are read from the store at each scrape."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import labelled
from kvrouterd.store.budgets import Region
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.wire import DOMAINS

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


class MemoryCollector(Collector):
    """Reports pools, claims, offers, pins and quotas."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def collect(self) -> Iterator[Metric]:
        memory = self._memory
        store = memory.store
        claimed_pages = store.in_transfer(slice(None))
        yield GaugeMetricFamily("kvrouterd_claimed_pages", "Pages in use by a transfer.", claimed_pages)
        yield GaugeMetricFamily("kvrouterd_offered_pages", "Pages held for handoffs.", memory.offers.pages)
        yield labelled(
            CounterMetricFamily, "offers", "Offers that have ended.", "outcome", memory.offers.ended
        )
        domain_bytes = dict.fromkeys(DOMAINS, 0)
        for shelf in memory.shelves.by_id.values():
            if (domain := shelf.spec.identity.get("domain")) in domain_bytes:
                domain_bytes[domain] += len(shelf.row_by_hash) * shelf.page_bytes
        yield labelled(
            GaugeMetricFamily, "domain_bytes", "Pool space of each domain.", "domain", domain_bytes
        )
        yield GaugeMetricFamily(
            "kvrouterd_pinned_pages", "Pages that an operator has pinned.", len(memory.pins)
        )
        yield GaugeMetricFamily("kvrouterd_drained", "1 while the node is drained.", memory.is_drained)
        disk = memory.pools.disk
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
            yield labelled(GaugeMetricFamily, name, meaning, "tenant", values)
        for family, name, meaning, measure in _POOL_METRICS:
            by_tier = dict.fromkeys(_TIERS.values(), 0)
            for region in store.regions:
                by_tier[_TIERS[region.tier]] += measure(region)
            yield labelled(family, name, meaning, "tier", by_tier)
