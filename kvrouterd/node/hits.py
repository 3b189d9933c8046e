"""The hit rate: of the pages that engines asked this node for, those that it delivered.

An engine asks for one prompt several times: a lookup, then a load for each rank and group of layers. Those
that end in the same page hash count as one request.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrouterd.serving.models import is_internal
from kvrouterd_client._protocol.identity import ShelfSpec

OUTCOMES = ("delivered", "missing", "failed")
RECENT_S = 300
_BUCKET_S = 10
# A request is counted this long after its last load ended, since another rank's may yet start.
_LINGER_S = 0.15
# An engine repeats a lookup while its request waits in a queue.
_LOOKUP_MEMORY_S = 30.0
_REMEMBERED_LOOKUPS = 4096

_Key = tuple[bytes, bytes]


@dataclass(eq=False, slots=True)
class _Request:
    """The loads of one prompt, by client and shelf. A page is delivered if it reached all of them."""

    key: _Key
    parts: dict[object, "CountedLoad"]
    open_loads: int = 0
    ended_s: float = 0.0


@dataclass(eq=False, slots=True)
class CountedLoad:
    """One rank's and group's part of a request, with its retries."""

    request: _Request
    asked_pages: int = 0
    short_pages: int = 0
    has_failed: bool = False


class Hits(Collector):
    """Counts pages by outcome, since the start and over the last minutes."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._totals: Counter[str] = Counter()
        self._buckets: deque[tuple[int, Counter[str]]] = deque(maxlen=RECENT_S // _BUCKET_S)
        # The pages that a prompt's latest lookup missed, and when. The oldest comes first.
        self._lookups: dict[_Key, tuple[int, float]] = {}
        self._loads: dict[_Key, _Request] = {}
        self._ended: deque[tuple[float, _Request]] = deque()

    def looked_up(self, spec: ShelfSpec, hashes: Sequence[bytes], missing_pages: int) -> None:
        """Pages that it found are not counted: the engine's own cache may make their load needless."""
        if not (key := _key(spec, hashes)):
            return
        counted = self._counted_missing(key)
        self._lookups.pop(key, None)
        self._lookups[key] = missing_pages, self._clock()
        if len(self._lookups) > _REMEMBERED_LOOKUPS:
            del self._lookups[next(iter(self._lookups))]
        bucket = self._bucket()
        bucket["requests"] += counted is None
        bucket["found"] += len(hashes) - missing_pages
        self._add("missing", missing_pages - (counted or 0))

    def start_load(
        self, spec: ShelfSpec, hashes: Sequence[bytes], client: object, is_retry: bool = False
    ) -> CountedLoad | None:
        """A client retries from a corrupt page on, with another source."""
        if not (key := _key(spec, hashes)):
            return None
        self._settle()
        loader, request = (id(client), spec.id), self._loads.get(key)
        if not request or (loader in request.parts and not is_retry):
            request = self._loads[key] = _Request(key, {})
        request.open_loads += 1
        return request.parts.setdefault(loader, CountedLoad(request))

    def end_load(self, load: CountedLoad, asked_pages: int, short_pages: int, has_failed: bool) -> None:
        load.asked_pages = max(load.asked_pages, asked_pages)
        load.short_pages = short_pages
        load.has_failed |= has_failed
        request = load.request
        request.open_loads -= 1
        if not request.open_loads:
            request.ended_s = self._clock()
            self._ended.append((request.ended_s, request))

    def totals(self) -> dict[str, int]:
        self._settle()
        return {outcome: self._totals[outcome] for outcome in OUTCOMES}

    def recent(self) -> Counter[str]:
        """The outcomes of the last RECENT_S, and the "requests", and the pages that lookups "found"."""
        self._settle()
        first = int(self._clock() - RECENT_S) // _BUCKET_S
        return sum((counts for number, counts in self._buckets if number > first), Counter())

    def collect(self) -> Iterator[Metric]:
        metric = CounterMetricFamily(
            "kvrouterd_engine_pages",
            "Pages that engines asked for, each once: delivered, held by no node, or lost to a failed load.",
            labels=["outcome"],
        )
        for outcome, pages in self.totals().items():
            metric.add_metric([outcome], pages)
        yield metric

    def _settle(self) -> None:
        until_s = self._clock() - _LINGER_S
        while self._ended and self._ended[0][0] <= until_s:
            ended_s, request = self._ended.popleft()
            # Otherwise another load has joined it since, and that one's end counts.
            if not request.open_loads and request.ended_s == ended_s:
                self._count(request)

    def _count(self, request: _Request) -> None:
        if self._loads.get(request.key) is request:
            del self._loads[request.key]
        counted = self._counted_missing(request.key)
        self._bucket(request.ended_s)["requests"] += counted is None
        worst = max(request.parts.values(), key=lambda part: part.short_pages)
        asked_pages = max(part.asked_pages for part in request.parts.values())
        self._add("delivered", asked_pages - worst.short_pages, request.ended_s)
        outcome = "failed" if worst.has_failed else "missing"
        self._add(outcome, worst.short_pages - (counted or 0), request.ended_s)
        request.parts.clear()  # They refer back to it.

    def _counted_missing(self, key: _Key) -> int | None:
        pages, at_s = self._lookups.get(key, (None, 0.0))
        return pages if self._clock() - at_s < _LOOKUP_MEMORY_S else None

    def _add(self, outcome: str, pages: int, at_s: float | None = None) -> None:
        if pages > 0:
            self._totals[outcome] += pages
            self._bucket(at_s)[outcome] += pages

    def _bucket(self, at_s: float | None = None) -> Counter[str]:
        number = int(self._clock() if at_s is None else at_s) // _BUCKET_S
        if not self._buckets or self._buckets[-1][0] < number:
            self._buckets.append((number, Counter()))
        return self._buckets[-1][1]


def _key(spec: ShelfSpec, hashes: Sequence[bytes]) -> _Key | None:
    """A draft's pages are those of its target's tokens again."""
    is_counted = hashes and spec.identity.get("domain") != "draft" and not is_internal(spec.identity)
    return (spec.family, hashes[-1]) if is_counted else None
