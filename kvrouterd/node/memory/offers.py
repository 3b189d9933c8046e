"""Pages on offer in a prefill-to-decode handoff: safe from eviction until taken, withdrawn or expired."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrouterd.store.store import Store
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.wire import MAX_SHARDS, Integers

OUTCOMES = ("taken", "withdrawn", "expired")
# An offer that is being read when it expires gets this much longer, again and again.
_REPRIEVE_S = 1.0
_ATTEMPTS = 256


@dataclass
class _Offer:
    """One prefill rank's pages, and who has taken them."""

    rows: list[Integers] = field(default_factory=list)
    takers_by_attempt: dict[int, set[int]] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None


class Offers:
    """The offers that this node holds, with one standing claim on each page.

    An offer's end hides its pages, but a reader keeps the space.
    """

    def __init__(
        self, store: Store, release: Callable[[Integers], None], drop: Callable[[Integers], None]
    ) -> None:
        self.pages = 0
        self.ended = dict.fromkeys(OUTCOMES, 0)
        self._store = store
        self._release = release
        self._drop = drop
        self._offers: dict[bytes, dict[int, _Offer]] = {}

    def add(self, hold: engine_pb2.Hold, rows: Integers) -> None:
        """Takes over the caller's claim on `rows`."""
        if not len(rows):
            return  # Offers are bounded by their pages.
        offer = self._offers.setdefault(hold.name, {}).setdefault(hold.offer_id, _Offer())
        offer.rows.append(rows)
        self._store.stand(rows)
        self.pages += len(rows)
        self._expire_in(hold.ttl_ms / 1000, hold.name, hold.offer_id)

    def settle(self, settlement: common_pb2.Settlement) -> bool:
        """Returns whether this node had such an offer."""
        if settlement.takers and not settlement.taker < settlement.takers <= MAX_SHARDS:
            raise ValueError(
                f"taker {settlement.taker} of {settlement.takers}: need taker < takers <= {MAX_SHARDS}"
            )
        offers = self._offers.get(settlement.name, {})
        named = [offer_id for offer_id in offers if offer_id in (settlement.offer_ids or offers)]
        for offer_id in named:
            takers = offers[offer_id].takers_by_attempt.setdefault(settlement.attempt % _ATTEMPTS, set())
            takers.add(settlement.taker)
            if len(takers) >= settlement.takers:
                self._end(settlement.name, offer_id, "taken" if settlement.takers else "withdrawn")
        return bool(named)

    def _expire_in(self, delay_s: float, name: bytes, offer_id: int) -> None:
        offer = self._offers[name][offer_id]
        if offer.timer:
            offer.timer.cancel()
        offer.timer = asyncio.get_running_loop().call_later(delay_s, self._expire, name, offer_id)

    def _expire(self, name: bytes, offer_id: int) -> None:
        if any(self._store.in_transfer(rows) for rows in self._offers[name][offer_id].rows):
            self._expire_in(_REPRIEVE_S, name, offer_id)
        else:
            self._end(name, offer_id, "expired")

    def _end(self, name: bytes, offer_id: int, outcome: str) -> None:
        offer = self._offers[name].pop(offer_id)
        if not self._offers[name]:
            del self._offers[name]
        if offer.timer:
            offer.timer.cancel()
        for rows in offer.rows:
            self._store.unstand(rows)
            self._drop(rows)
            self._release(rows)
            self.pages -= len(rows)
        self.ended[outcome] += 1
