"""The connector's statistics and log lines, in vLLM's own log and on its /metrics."""

import logging
from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

OPERATIONS = (
    "vllm:kvrouterd_operations",
    "Operations of kvrouterd, by how they ended.",
    ("operation", "status"),
)
PAGES = "vllm:kvrouterd_pages", "Pages that kvrouterd's operations found, loaded or stored.", ("operation",)


def metric_of(counter: str) -> tuple[str, tuple[str, ...]]:
    """The name and labels for one of the counters in `Statistics`."""
    operation, _, status = counter.partition("_")
    return (PAGES[0], (operation,)) if status == "pages" else (OPERATIONS[0], (operation, status))


def log_through_vllm() -> None:
    ours, theirs = logging.getLogger("kvrouterd_client"), logging.getLogger("vllm")
    if not ours.handlers and theirs.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)


class Counts(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Counts") -> "Counts":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return dict(sorted(self.data.items()))

    def is_empty(self) -> bool:
        return not self.data


class PrometheusCounters(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._counters = {
            name: self._counter_cls(name=name, documentation=text, labelnames=[*self._labelnames, *labels])
            for name, text, labels in (OPERATIONS, PAGES)
        }
        at_zero = {f"{kind}_{end}": 0 for kind in ("lookup", "load", "store") for end in ("ok", "pages")}
        for engine in self.per_engine_labelvalues:
            self.observe(at_zero, engine)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for counter, amount in transfer_stats_data.items():
            name, labels = metric_of(counter)
            self._counters[name].labels(*self.per_engine_labelvalues[engine_idx], *labels).inc(amount)
