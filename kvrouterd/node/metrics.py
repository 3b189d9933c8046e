"""A node's Prometheus metrics. Every label value exists from the start, at zero."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product

from prometheus_client import Counter, Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouterd.node.client_kernels import ClientKernels
from kvrouterd.node.hits import Hits
from kvrouterd.serving import hints
from kvrouterd.serving.daemon import new_registry
from kvrouterd.serving.tallies import Durations, counts
from kvrouterd_client._protocol.generated import common_pb2

_OPERATIONS = ("store", "lookup", "load", "source_write")
_OUTCOMES: dict[int, str] = {
    status: name.removeprefix("STATUS_").lower() for name, status in common_pb2.Status.items() if status
}


class NodeMetrics:
    """The counters and gauges that the node's parts update."""

    def __init__(self) -> None:
        self.registry = new_registry("node")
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
            "kvrouterd_source_messages",
            "Messages of pages sent to peers.",
            "form",
            ("run", "span", "gathered", "packed"),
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
        self.hits = Hits()
        self.registry.register(self.hits)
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


class _PeerCollector(Collector):
    """Reports the links to owners."""

    def __init__(self, transports: Callable[[], Iterable[str]]) -> None:
        self._transports = transports

    def collect(self) -> Iterator[Metric]:
        transports = list(self._transports())
        yield GaugeMetricFamily("kvrouterd_peers", "Owners that this node has a link to.", len(transports))
        links = {transport: transports.count(transport) for transport in transports}
        yield labelled(
            GaugeMetricFamily,
            "peer_transports",
            "Links to owners, by a `transport` label such as tcp/eth0.",
            "transport",
            links,
        )


def labelled(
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
