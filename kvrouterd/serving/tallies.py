"""Metrics for the paths that every request takes: plain numbers, which only the event loop touches."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


def counts(
    registry: CollectorRegistry, name: str, meaning: str, labels: Sequence[str], keys: Iterable[Any]
) -> dict[Any, int]:
    """A counter for each key, which is a label's value, or a tuple of several."""
    numbers = dict.fromkeys(keys, 0)

    class Counts(Collector):
        def collect(self) -> Iterator[Metric]:
            family = CounterMetricFamily(name, meaning, labels=labels)
            for key, number in numbers.items():
                family.add_metric(key if isinstance(key, tuple) else [key], number)
            yield family

    registry.register(Counts())
    return numbers


class Durations(Collector):
    def __init__(
        self, registry: CollectorRegistry, name: str, meaning: str, label: str, values: Sequence[str]
    ) -> None:
        self._name, self._meaning, self._label = name, meaning, label
        self._counts = {value: [0] * (len(_BUCKETS_S) + 1) for value in values}
        self._sums_s = dict.fromkeys(values, 0.0)
        registry.register(self)

    def observe(self, value: str, duration_s: float, times: int = 1) -> None:
        self._counts[value][bisect_left(_BUCKETS_S, duration_s)] += times
        self._sums_s[value] += times * duration_s

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=[self._label])
        bounds = [*map(floatToGoString, _BUCKETS_S), "+Inf"]
        for value, each in self._counts.items():
            family.add_metric([value], list(zip(bounds, accumulate(each), strict=True)), self._sums_s[value])
        yield family
