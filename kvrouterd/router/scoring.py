"""Which node should serve a request, and where it should fetch the rest. No I/O and no clock."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kvrouterd.router.index import Matches, leading_ones
from kvrouterd.router.roster import Member, Roster
from kvrouterd.serving.locality import distance
from kvrouterd_client._proto import common_pb2


@dataclass(frozen=True)
class Weights:
    engine: float = 1.5
    """The worth of a page in the engine's own cache."""
    host: float = 1.0
    """The worth of a page that is only in the node's pool."""
    load: float = 2.0
    """The cost of each request that a node is busy with."""
    distance: float = 4.0
    """In choosing a source: how many requests of load each step from host to zone to beyond is worth."""


class Held(NamedTuple):
    """One node's pages of a prompt, as bits."""

    engine: int = 0
    host: int = 0


class Choice(NamedTuple):
    member: Member
    # Leading pages that it can get, of which `cached_pages` are there already.
    prefix_pages: int
    cached_pages: int
    source: Member | None
    source_pages: int  # As bits.


def held_by_node(roster: Roster, matches: Matches, into: dict[Member, Held]) -> None:
    """Adds one namespace's matches. Of a node's groups the fullest counts, where it has all its shards."""
    by_group: dict[tuple[Member, int, int, int], int] = {}
    holders = roster.holders
    for number, pages in matches.items():
        if holder := holders.get(number):
            member, shard, tier = holder
            key = member, tier, shard[0], shard[2]
            by_group[key] = by_group.get(key, -1) & pages
    for (member, tier, _, _), pages in by_group.items():
        engine, host = into.get(member, (0, 0))
        if tier == common_pb2.TIER_ENGINE:
            into[member] = Held(engine | pages, host)
        else:
            into[member] = Held(engine, host | pages)


class _Recent:
    """Counts that halve every few seconds. They stand in for load that has not been reported yet."""

    HALF_LIFE_S = 10.0

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}
        self._as_of_s = 0.0

    def advance(self, now_s: float) -> None:
        if now_s - self._as_of_s >= self.HALF_LIFE_S / 100:
            kept = 0.5 ** ((now_s - self._as_of_s) / self.HALF_LIFE_S)
            self._counts = {name: count * kept for name, count in self._counts.items() if count * kept > 1e-3}
            self._as_of_s = now_s

    def __getitem__(self, member: Member) -> float:
        return self._counts.get(member.address, 0.0)

    def add(self, member: Member) -> None:
        self._counts[member.address] = self[member] + 1


class Scorer:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._routed, self._sourced = _Recent(), _Recent()

    def choose(self, candidates: Collection[Member], held: Mapping[Member, Held], now_s: float) -> Choice:
        weights, nothing = self._weights, Held()
        self._routed.advance(now_s)
        self._sourced.advance(now_s)
        # An engine's own pages serve that engine alone.
        fetchable = 0
        for pages in held.values():
            fetchable |= pages.host

        def prefix(member: Member) -> int:
            return (1 << leading_ones(fetchable | held.get(member, nothing).engine)) - 1

        def score(member: Member) -> float:
            worth = 0.0
            if pages := held.get(member):
                usable = prefix(member)
                worth = weights.engine * (pages.engine & usable).bit_count()
                worth += weights.host * (pages.host & ~pages.engine & usable).bit_count()
            return worth - weights.load * max(member.load, self._routed[member])

        member = max(candidates, key=score)
        self._routed.add(member)
        usable, own = prefix(member), held.get(member, nothing)
        missing = usable & ~(own.engine | own.host)
        source = self._source(member, missing, held)
        return Choice(
            member,
            usable.bit_count(),
            (usable & ~missing).bit_count(),
            source,
            held[source].host & missing if source else 0,
        )

    def _source(self, reader: Member, missing: int, held: Mapping[Member, Held]) -> Member | None:
        """Of the nodes with most of the missing pages, the nearest and least busy."""
        counts = (
            {member: (pages.host & missing).bit_count() for member, pages in held.items()} if missing else {}
        )
        if not (most := max(counts.values(), default=0)):
            return None
        source = min(
            (member for member, count in counts.items() if count >= 0.9 * most),
            key=lambda member: (
                self._weights.distance * distance(reader.node, member.node)
                + member.load
                + self._sourced[member]
            ),
        )
        self._sourced.add(source)
        return source
