"""The gateway's metrics. No label holds a caller's words."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import product

from prometheus_client import Gauge
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouterd.gateway.planner import FALLBACKS
from kvrouterd.serving.daemon import new_registry
from kvrouterd.serving.tallies import Durations, counts

_PREFIX = "kvrouterd_gateway"


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = registry = new_registry("gateway")
        self.requests = counts(
            registry,
            f"{_PREFIX}_requests",
            "Requests, by how they ended. `refused` is by the gateway, and `engine_error` by an engine.",
            ["outcome"],
            ("ok", "engine_error", "refused", "overloaded", "unavailable", "broken", "cancelled"),
        )
        self.routed = counts(
            registry,
            f"{_PREFIX}_routed",
            "Chats and completions that an engine took, by where it was expected to find the prefix.",
            ["reason"],
            ("engine", "node", "disk", "peer", "affinity", "session", "load"),
        )
        self.fallbacks = counts(
            registry,
            f"{_PREFIX}_fallbacks",
            "Those of them that were routed without the index.",
            ["cause"],
            FALLBACKS,
        )
        self.retries = counts(
            registry,
            f"{_PREFIX}_retries",
            "Requests that went on to another engine.",
            ["cause"],
            ("connection", "busy"),
        )
        self.prefills = counts(
            registry,
            f"{_PREFIX}_prefills",
            "Prompts sent to a prefill engine first.",
            ["outcome"],
            ("ok", "failed"),
        )
        self.tokens = counts(
            registry,
            f"{_PREFIX}_reported_tokens",
            "Prompt tokens, and the cached ones among them, in replies that report both.",
            ["kind"],
            ("prompt", "cached"),
        )
        self.checks = counts(
            registry,
            f"{_PREFIX}_checks",
            "Predictions that were compared with an engine.",
            ["check", "outcome"],
            product(("probe", "tokens", "hits"), ("right", "wrong")),
        )
        self.seconds = Durations(
            registry,
            f"{_PREFIX}_seconds",
            "Time from a request's last byte until its engine is chosen, and until its reply's first.",
            "until",
            ("chosen", "first_byte"),
        )
        self.in_flight = Gauge(f"{_PREFIX}_requests_in_flight", "Requests being served.", registry=registry)

    def watch(
        self, name: str, meaning: str, label: str, values: Iterable[str], read: Callable[[], Iterable[str]]
    ) -> None:
        """A gauge of how often `read` gives each value."""

        class Watcher(Collector):
            def collect(self) -> Iterator[Metric]:
                family = GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, labels=[label])
                found = Counter(read())
                for value in values:
                    family.add_metric([value], found[value])
                yield family

        self.registry.register(Watcher())
