"""The object store's metrics. They exist, at zero, on a node without one too."""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouterd.node.metrics import labelled

if TYPE_CHECKING:
    from kvrouterd.node.objects.tier import ObjectTier


class ObjectCollector(Collector):
    """Reads the tier's own counts at each scrape."""

    def __init__(self, tier: "ObjectTier | None") -> None:
        self._tier = tier

    def collect(self) -> Iterator[Metric]:
        tier = self._tier
        stored_bytes = sum(each.listed.size_bytes for each in tier.catalog.objects.values()) if tier else 0
        for name, meaning, value in (
            ("bytes", "The size of the objects that this node knows of.", stored_bytes),
            ("pages", "The pages that this node knows to be stored.", tier.catalog.pages if tier else 0),
            (
                "waiting_pages",
                "Pages that this node has yet to write.",
                tier.writer.waiting_pages if tier else 0,
            ),
            (
                "degraded",
                "1 while the object store fails reads, writes or deletions.",
                bool(tier and any(tier.failures())),
            ),
        ):
            yield GaugeMetricFamily(f"kvrouterd_object_store_{name}", meaning, value)
        yield CounterMetricFamily(
            "kvrouterd_object_store_skipped_pages",
            "Pages not written, because too many were waiting or memory had no room for them.",
            tier.writer.skipped_pages if tier else 0,
        )
        moved = {
            "read": tier.link.read_bytes if tier else 0,
            "write": tier.writer.written_bytes if tier else 0,
        }
        yield labelled(
            CounterMetricFamily,
            "object_store_transfer_bytes",
            "Bytes of pages moved, as stored.",
            "op",
            moved,
        )
        calls = CounterMetricFamily(
            "kvrouterd_object_store_calls", "Calls of the object store.", labels=["op", "outcome"]
        )
        for labels in product(("list", "read", "write", "delete"), ("ok", "error")):
            calls.add_metric(labels, tier.bucket.calls[labels] if tier else 0)
        yield calls
