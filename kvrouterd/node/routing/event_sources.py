"""Which streams of KV events a node follows, and whose pages each one tells of.

The settings name an endpoint for each engine. Its connectors' reports add the model, the tenant, the other
data-parallel ranks and the port for replays.
"""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat

import zmq
import zmq.asyncio

from kvrouterd.errors import StartupError
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.routing.engine_cache import EngineCache
from kvrouterd.node.routing.engine_events import EventStream
from kvrouterd.node.routing.journal import Journals
from kvrouterd.serving.daemon import spawn
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
from kvrouterd_client._protocol.generated.status_pb2 import ListEnginesResponse
from kvrouterd_client._protocol.identity import EVENT_HASH_FIELD, EVENT_HASH_PARTS, Shard, ShelfSpec

_MAX_SOURCES = 256
_TCP = re.compile(r"tcp://(.+):(\d{1,5})", re.ASCII)
_LOOPBACK_FOR = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


@dataclass
class _Source:
    engine_url: str
    number: int
    cache: EngineCache
    # None if its endpoint could not be used.
    stream: EventStream | None = None
    rank: int = 0
    failure: str = ""


class EventSources:
    """One source for each engine and rank. A source keeps its number for as long as the node runs."""

    def __init__(self, settings: NodeSettings, journals: Journals, metrics: NodeMetrics) -> None:
        self._settings = settings
        self._journals = journals
        self._metrics = metrics
        self._context = zmq.asyncio.Context()
        self._by_endpoint: dict[str, _Source] = {}
        self._tasks: list[asyncio.Task[None]] = []
        urls = chain(settings.engine_urls, repeat(""))
        for endpoint, url in zip(settings.engine_events, urls, strict=False):
            if not (source := self._add(endpoint, url)).stream:
                self.close()
                raise StartupError(source.failure)
            self._describe(endpoint, [])
        journals.connectors.watchers.append(self._follow_reports)

    @property
    def caches(self) -> list[EngineCache]:
        return [source.cache for source in self._by_endpoint.values()]

    def listed(self) -> list[ListEnginesResponse.EventSource]:
        return [
            ListEnginesResponse.EventSource(
                engine_url=source.engine_url,
                rank=source.rank if source.cache.rank is None else source.cache.rank,
                number=source.number,
                failure=(source.stream and source.stream.failure) or source.failure,
            )
            for source in self._by_endpoint.values()
        ]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._context.destroy(linger=0)

    def _add(self, endpoint: str, url: str) -> _Source:
        cache = EngineCache(self._journals, self._settings.engine)
        source = self._by_endpoint[endpoint] = _Source(url, len(self._by_endpoint), cache)
        try:
            source.stream = EventStream(
                self._context, endpoint, self._settings.engine_events_bind, cache, self._metrics
            )
            self._tasks.append(spawn(source.stream.run()))
        except zmq.ZMQError as error:
            source.failure = f"cannot use --engine-events {endpoint}: {error.strerror}"
        return source

    def _follow_reports(self) -> None:
        """A source whose connector has gone keeps its names: its pages go when its stream does."""
        given = self._settings.engine_events
        by_endpoint: dict[str, list[EngineReport]] = {}
        strays = []
        for report in self._journals.connectors.reports:
            if report.recipe.engine not in EVENT_HASH_PARTS:
                continue
            if own := _with_place_of(_for_rank(report.events_endpoint, report.rank), given):
                for endpoint in own:
                    by_endpoint.setdefault(endpoint, []).append(report)
            elif first_ranks := _with_place_of(report.events_endpoint, given):
                for first in first_ranks:
                    endpoint = _for_rank(first, report.rank)
                    if endpoint not in self._by_endpoint and len(self._by_endpoint) < _MAX_SOURCES:
                        self._add(endpoint, self._by_endpoint[first].engine_url)
                    by_endpoint.setdefault(endpoint, []).append(report)
            else:
                strays.append(report)
        for endpoint, source in self._by_endpoint.items():
            # A port may be mapped to another on its way here. The rank of such a report says nothing.
            reports = by_endpoint.get(endpoint) or (strays if endpoint in given else [])
            if reports and source.stream:
                self._describe(endpoint, reports)
                if endpoint in by_endpoint:
                    source.rank = reports[-1].rank
                    source.stream.replay_from(_replay_endpoint(endpoint, reports[-1]))

    def _describe(self, endpoint: str, reports: Sequence[EngineReport]) -> None:
        source = self._by_endpoint[endpoint]
        try:
            identities = _identities(self._settings, reports)
            specs = [ShelfSpec(each, Shard(group=source.number), (1,)) for each in identities]
            source.cache.engine, source.failure = identities[0][EVENT_HASH_FIELD], ""
        except ValueError as error:
            specs, source.failure = [], str(error)
        source.cache.list_under(specs)


def _identities(settings: NodeSettings, reports: Sequence[EngineReport]) -> list[dict[str, str]]:
    """They have no revision, since an engine reports that it has emptied its cache for new weights."""
    common = {"tenant": "", "domain": "target", EVENT_HASH_FIELD: settings.engine}
    models = {settings.engine_model} - {""}
    told = {
        (each.model.partition("@")[0], each.tenant, each.recipe.engine, each.recipe.page_tokens)
        for each in reports
    }
    if len(told) > 1:
        raise ValueError("its events could be those of several connectors: give each engine its own port")
    for model, tenant, engine, page_tokens in told:
        common |= {"tenant": tenant, EVENT_HASH_FIELD: engine, "page_tokens": str(page_tokens)}
        models.add(model)
    if not models:
        raise ValueError("no connector has named its model, and there is no --engine-model")
    return [common | {"model": model} for model in sorted(models)]


def _for_rank(endpoint: str, rank: int) -> str:
    """As both engines derive it."""
    if not rank or not endpoint:
        return endpoint
    tcp = _TCP.fullmatch(endpoint)
    return f"tcp://{tcp[1]}:{int(tcp[2]) + rank}" if tcp else f"{endpoint}_dp{rank}"


def _with_place_of(endpoint: str, given: Sequence[str]) -> list[str]:
    """The two ends of a TCP connection may name its host differently, so only the port is compared."""

    def place(each: str) -> str:
        return tcp[2] if (tcp := _TCP.fullmatch(each)) else each

    return [each for each in given if place(each) == place(endpoint)]


def _replay_endpoint(events_endpoint: str, report: EngineReport) -> str:
    """A TCP host is always the operator's, so that no client can make the node dial another machine."""
    replay = _for_rank(report.replay_endpoint, report.rank)
    if not (tcp := _TCP.fullmatch(replay)):
        return replay if replay.startswith("ipc://") else ""
    host = events[1] if (events := _TCP.fullmatch(events_endpoint)) else "*"
    return f"tcp://{_LOOPBACK_FOR.get(host, host)}:{tcp[2]}"
