"""Finds who holds pages: from the router, or from the source that a hint names."""

import logging
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.routing.owners import DISK_STEPS, Owner
from kvrouterd.node.routing.recent_owners import RecentOwners
from kvrouterd.serving.address import Address
from kvrouterd.serving.hints import parse_hint
from kvrouterd.serving.locality import distance
from kvrouterd.serving.query_stream import QueryStream
from kvrouterd.serving.routers import Routers
from kvrouterd.serving.streams import (
    StreamError,
    describe,
)
from kvrouterd_client._protocol.generated import (
    common_pb2,
    peer_pb2,
    peer_pb2_grpc,
    router_pb2,
    router_pb2_grpc,
)
from kvrouterd_client._protocol.identity import Shard, ShelfSpec, any_of
from kvrouterd_client._protocol.wire import Flags, join_hashes, pack

log = logging.getLogger(__name__)

# A router that takes longer is treated as gone, and its stream is replaced.
_PATIENCE_S = 1.0
# A hint saves a fraction of a millisecond, so its source gets less time, and none for a while if it fails.
_HINT_PATIENCE_S = 0.2
_HINT_RETRY_S = 5.0
_MAX_HINT_SOURCES = 256


@dataclass
class Located:
    """The owners that a router or a hint's source has named."""

    owners: list[Owner] = field(default_factory=list)
    # Why the router did not answer.
    failure: str = ""
    # On a node without a router: why the hint's source did not.
    hint_failure: str = ""
    # The identity of another namespace of the model that has the pages.
    rival: Mapping[str, str] | None = None
    # Set if only a hint's source was asked: the pages that the hint named.
    hinted: Flags | None = None


class Locator:
    """Asks who holds pages. It stays with one router until that fails, and then tries the others."""

    def __init__(self, routers: Routers, own: router_pb2.Node, metrics: NodeMetrics) -> None:
        self._routers = routers
        self._own = own
        self._metrics = metrics
        self._streams: dict[Address, QueryStream] = {}
        # Each with the time before which it is not opened again. The least recently used comes first.
        self._hint_streams: dict[Address, tuple[QueryStream, float]] = {}
        self._order: list[Address] = []
        self.recent = RecentOwners()
        # The object store as an owner of each shard that it has. It answers at once.
        self.stored: Callable[[ShelfSpec, list[bytes]], list[Owner]] | None = None

    async def locate(
        self, spec: ShelfSpec, hashes: list[bytes], timeout_s: float, hint_json: str = ""
    ) -> Located:
        """`locate_nodes`, with the object store."""
        located = await self.locate_nodes(spec, hashes, timeout_s, hint_json)
        if self.stored:
            located.owners = [*located.owners, *self.stored(spec, hashes)]
        return located

    async def locate_nodes(
        self, spec: ShelfSpec, hashes: list[bytes], timeout_s: float, hint_json: str = ""
    ) -> Located:
        """The holders of any shard of `spec`'s namespace. Leaves part of `timeout_s` for a local answer."""
        followed = Located()
        if hint_json:
            followed = await self._follow(hint_json, spec, hashes, min(timeout_s / 4, _HINT_PATIENCE_S))
            timeout_s *= 3 / 4
        if followed.owners or not self._routers.given:
            return followed
        routers = self._in_order()
        query = router_pb2.Query(
            keys=pack(spec.router_keys(hashes)), family=spec.family, probes=probes(hashes)
        )
        if not routers:
            return Located(failure=f"router {self._routers.given[0]}: the name does not resolve")
        located = None
        for router in routers:
            attempt, is_settled = await self._ask(router, query, len(hashes), 0.8 * timeout_s / len(routers))
            located = attempt if not located or located.failure or not attempt.failure else located
            if is_settled:
                break
            if router in self._order:
                self._order.remove(router)
                self._order.append(router)
        assert located
        self.recent.note(spec, hashes, located.owners)
        return located

    async def _follow(self, hint_json: str, spec: ShelfSpec, hashes: list[bytes], wait_s: float) -> Located:
        try:
            hint = parse_hint(hint_json, hashes)
            if Address.parse(self._own.address).is_loopback and not hint.source.is_loopback:
                raise ValueError(f"{hint.source} is beyond loopback, and this node is not")
        except ValueError as error:
            log.debug("ignored a hint: %s", error)
            self._metrics.hints["malformed"] += 1
            return Located()
        owners: list[Owner] = []
        failure = ""
        if hint.pages.any():
            query = peer_pb2.SurveyQuery(namespace=spec.namespace, hashes=join_hashes(hashes))
            stream = self._hint_stream(hint.source)
            try:
                owners = self._owners(await stream.ask(query, wait_s), len(hashes))
            except (TimeoutError, StreamError, ValueError) as error:
                log.debug("%s", failure := f"the hint's source {hint.source}: {describe(error)}")
                stream.fail(stream.failure or "it did not answer")
        for owner in owners:
            owner.address = str(hint.source)
        if not owners or (hint.pages & ~any_of((owner.holds for owner in owners), len(hashes))).any():
            self._metrics.hints["stale"] += 1
            return Located(hint_failure=failure)
        self._metrics.hints["followed"] += 1
        return Located(owners, hinted=hint.pages)

    def _hint_stream(self, source: Address) -> QueryStream:
        entry = self._hint_streams.pop(source, None)
        if not entry or (entry[0].failure and time.monotonic() > entry[1]):
            stream = QueryStream(
                source,
                lambda channel: peer_pb2_grpc.PeerServiceStub(channel).Survey(),
                peer_pb2.SurveyRequest,
            )
            entry = stream, time.monotonic() + _HINT_RETRY_S
        self._hint_streams[source] = entry
        if len(self._hint_streams) > _MAX_HINT_SOURCES:
            self._hint_streams.pop(next(iter(self._hint_streams)))[0].fail("it is no longer hinted")
        return entry[0]

    def _owners(self, answer: router_pb2.Holdings, pages: int) -> list[Owner]:
        others = (holding for holding in answer.holdings if holding.node.incarnation != self._own.incarnation)
        return [
            _owner(
                each,
                pages,
                distance(self._own, each.node) + DISK_STEPS * (each.tier == common_pb2.TIER_DISK),
            )
            for each in others
        ]

    def _in_order(self) -> list[Address]:
        if (known := self._routers.addresses) != set(self._order):
            # Shuffled, so that a fleet's nodes spread over the replicas.
            self._order = random.sample(sorted(known), len(known))
            for gone in self._streams.keys() - known:
                self._streams.pop(gone).fail("it is no longer listed")
        return list(self._order)

    async def _ask(
        self, router: Address, query: router_pb2.Query, pages: int, timeout_s: float
    ) -> tuple[Located, bool]:
        """Also returns whether the answer is one that another router would not improve on."""
        if router not in self._streams or self._streams[router].failure:
            self._streams[router] = QueryStream(
                router,
                lambda channel: router_pb2_grpc.RouterServiceStub(channel).Locate(),
                partial(router_pb2.LocateRequest, wants_tcp=True),
                configured=True,
            )
        stream = self._streams[router]
        wait_s = min(timeout_s, _PATIENCE_S)
        try:
            answer = await stream.ask(query, wait_s)
            rival = answer.rival.fields if answer.HasField("rival") else None
            return Located(self._owners(answer, pages), rival=rival), not stream.warming_up
        except TimeoutError:
            cause = f"no answer in {wait_s:.3g} s"
            if wait_s == _PATIENCE_S:
                stream.fail(cause)
        except (StreamError, ValueError) as error:
            cause = str(error)
        return Located(failure=f"router {router}: {cause}"), False


def probes(hashes: list[bytes]) -> list[bytes]:
    """The pages to look for among rivals. A windowed group holds a prefix's last page, but not its first."""
    return hashes[:1] + hashes[-1:]


def _owner(holding: router_pb2.Holding, pages: int, steps: int) -> Owner:
    holds = np.zeros(pages, np.bool_)
    runs = list(holding.runs)
    for start, end in zip(runs[::2], runs[1::2], strict=True):
        holds[start:end] = True
    return Owner(
        holding.node.incarnation, holding.node.address, Shard.from_message(holding.shard), holds, steps
    )
