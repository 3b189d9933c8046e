"""Which node should serve a request, and where it should fetch the rest. No I/O and no clock."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from kvrouterd.router.holdings import NOTHING, Held
from kvrouterd.router.matches import leading_ones
from kvrouterd.router.roster import Member
from kvrouterd.serving.locality import distance
from kvrouterd.serving.weights import Weights

# The weights of pages are for this many tokens.
WEIGHED_TOKENS = 512


class Choice(NamedTuple):
    member: Member
    # Leading pages that it can get, of which `cached_pages` are there already.
    prefix_pages: int
    cached_pages: int
    source: Member | None
    source_pages: int  # As bits.


class _Recent:
    """Counts that halve every few seconds. They stand in for load that has not been reported yet."""

    HALF_LIFE_S = 10.0

    def __init__(self) -> None:
        self._counts: dict[str, float] = {}
        self._as_of_s = 0.0

    def advance(self, now_s: float) -> None:
        if now_s - self._as_of_s >= self.HALF_LIFE_S / 100:
            self._decay(0.5 ** ((now_s - self._as_of_s) / self.HALF_LIFE_S))
            self._as_of_s = now_s

    def _decay(self, kept: float) -> None:
        self._counts = {name: count * kept for name, count in self._counts.items() if count * kept > 1e-3}

    def __getitem__(self, member: Member) -> float:
        return self._counts.get(member.address, 0.0)

    def add(self, member: Member) -> None:
        self._counts[member.address] = self[member] + 1


class _Unreported(_Recent):
    """Requests routed to a node since its reported load last changed, which that figure cannot include."""

    def __init__(self) -> None:
        super().__init__()
        self._load_then: dict[str, float] = {}

    def __getitem__(self, member: Member) -> float:
        if self._load_then.get(member.address, 0.0) != member.load:
            self._load_then[member.address] = member.load
            self._counts.pop(member.address, None)
        return self._counts.get(member.address, 0.0)

    def _decay(self, kept: float) -> None:
        super()._decay(kept)
        self._load_then = {name: load for name, load in self._load_then.items() if name in self._counts}


class Scorer:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._routed, self._sourced = _Unreported(), _Recent()

    def choose(
        self,
        candidates: Collection[Member],
        held: Mapping[Member, Held],
        now_s: float,
        page_tokens: int = WEIGHED_TOKENS,
    ) -> Choice:
        weights, routed = self._weights, self._routed
        pages_per_request = weights.load * (WEIGHED_TOKENS / page_tokens)
        routed.advance(now_s)
        self._sourced.advance(now_s)
        # An engine's own pages serve that engine alone.
        kinds, fetchable = {*held.values(), NOTHING}, 0
        for pages in kinds:
            fetchable |= pages[1]
        usable = {pages: (1 << leading_ones(fetchable | pages[0])) - 1 for pages in kinds}
        worth = {
            (engine, pools, memory, gpu): weights.engine * (engine & prefix).bit_count()
            + weights.host * (memory & ~engine & prefix).bit_count()
            + weights.disk * (pools & ~memory & ~engine & prefix).bit_count()
            for (engine, pools, memory, gpu), prefix in usable.items()
        }
        member = max(
            candidates,
            key=lambda each: worth[held.get(each, NOTHING)] - pages_per_request * (each.load + routed[each]),
        )
        routed.add(member)
        own = held.get(member, NOTHING)
        prefix = usable[own]
        missing = prefix & ~(own[0] | own[1])
        source = self._source(member, missing, held)
        return Choice(
            member,
            prefix.bit_count(),
            (prefix & ~missing).bit_count(),
            source,
            held[source][1] & missing if source else 0,
        )

    def _source(self, reader: Member, missing: int, held: Mapping[Member, Held]) -> Member | None:
        """Of the nodes with most of the missing pages, the nearest and least busy."""
        counts = (
            {member: (pages[1] & missing).bit_count() for member, pages in held.items()} if missing else {}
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
