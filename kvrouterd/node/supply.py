"""Where a load's next pages come from: this node's pools, a transfer under way, or the best owner."""

import asyncio
from enum import Enum, auto
from itertools import count

from kvrouterd.node.batch import Batch
from kvrouterd.node.keeping import Keeper
from kvrouterd.node.lookup import explain_miss
from kvrouterd.node.owners import DISK_STEPS, OwnerChoice
from kvrouterd.node.services import Services
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import Integers, leading_true

# A load of up to this much does not queue behind bulk ones.
SMALL_LOAD_BYTES = 2 << 20
# An owner is silent until it has read a whole pull from its disk, and must not pass for dead.
_DISK_PULL_BYTES = 16 << 20

_load_ids = count(1)


class Obstacle(Enum):
    NONE_LEFT = auto()
    WINDOW_FULL = auto()
    OWNERS_UNKNOWN = auto()
    NO_OWNER = auto()
    NO_ROOM = auto()
    ROOM_IS_COMING = auto()
    SLOTS_ARE_BUSY = auto()


class Supply:
    def __init__(
        self,
        services: Services,
        shelf: Shelf,
        hashes: list[bytes],
        request: engine_pb2.Load,
        region: Region,
        slots: Integers | None,
        keeper: Keeper,
    ) -> None:
        fetcher, locator = services.fetcher, services.locator
        self._node, self._fetcher, self._locator, self._shelf = services.node, fetcher, locator, shelf
        self._hashes, self._region, self._slots, self._keeper = hashes, region, slots, keeper
        self._hint_json, self._bad_copies = request.hint_json, request.avoid[:]
        self._id, self._owners = next(_load_ids), OwnerChoice(fetcher.is_suspect)
        self._has_waited_for_spill = False
        self._difference = ""
        # Its place in the node's queue for room.
        self.ticket = asyncio.Event()
        if hashes and not (self._hint_json or self._bad_copies):
            guessed = locator.recent.guess(shelf.spec, hashes)
            if guessed := [owner for owner in guessed if not fetcher.is_suspect(owner)]:
                self._owners.found(guessed, partial=True)

    @property
    def failure(self) -> str | None:
        return self._owners.failure

    def find(self, shelf: Shelf, page: int, pages: int, local_pages: int) -> Batch | Obstacle:
        """Up to `local_pages` that the client can read as they are, or else `pages` that start to land.

        `shelf` is the load's, or that of one of its bands.
        """
        node, fetcher, owners, owner = self._node, self._fetcher, self._owners, None
        hashes, is_direct = self._hashes[page : page + pages], self._slots is not None
        first = hashes[0]
        here = (
            self._shelf if first in self._shelf.row_by_hash else shelf if first in shelf.row_by_hash else None
        )
        if not is_direct:
            if here and node.store.region_of(here.row_by_hash[first]) in (node.store.host, self._region):
                return fetcher.claim_local(here, self._hashes[page : page + local_pages])
            if not here and (shared := fetcher.in_flight(shelf, first, owners.shunned, self._region.number)):
                return shared
        if not here and not (owner := owners.best(page) if owners.located else None):
            return Obstacle.NO_OWNER if owners.located and not owners.partial else Obstacle.OWNERS_UNKNOWN
        if not is_direct:
            if not node.room.is_next(self.ticket):
                return Obstacle.NO_ROOM
            if not self._has_waited_for_spill and node.would_lose_pages(
                self._region, pages * shelf.page_bytes
            ):
                return Obstacle.ROOM_IS_COMING
        target = self._region if self._slots is None else self._slots[page:]
        self._keeper.prepare()
        if owner:
            wanted = leading_true(owner.holds[page : page + pages])
            if owner.distance >= DISK_STEPS:
                wanted = min(wanted, _DISK_PULL_BYTES // shelf.page_bytes or 1)
            if not self._shelf.row_by_hash.keys().isdisjoint(hashes):
                wanted = min(wanted, leading_true(self._shelf.find(hashes) == ABSENT))
            is_small = len(self._hashes) * self._shelf.page_bytes <= SMALL_LOAD_BYTES
            batch = fetcher.pull(owner, shelf, hashes[:wanted], target, self._id, page, is_small)
        else:
            batch = fetcher.stage(here or shelf, shelf, hashes, target)
        if not batch:
            return Obstacle.NO_ROOM
        self._has_waited_for_spill = False
        self._keeper.took(batch)
        return batch

    async def locate(self, page: int, timeout_s: float) -> None:
        spec, owners = self._shelf.spec, self._owners
        hint_json, self._hint_json = self._hint_json, ""
        located = await self._locator.locate(spec, self._hashes, timeout_s, hint_json)
        owners.failure = located.failure or owners.failure
        owners.found(
            [owner for owner in located.owners if owner.shard == spec.shard], located.hinted is not None
        )
        for copy in self._bad_copies:
            owners.lacks(copy.source, copy.page)
        if not page and not owners.best(page):
            self._difference = explain_miss(self._node, spec, self._hashes, located)

    async def wait_for_spill(self, size_bytes: int, patience_s: float) -> None:
        await self._node.make_room(self._region, size_bytes, patience_s)
        self._has_waited_for_spill = True

    def why_no_owner(self, page: int) -> tuple[common_pb2.Status, str]:
        if failure := self._owners.failure:
            return common_pb2.STATUS_UNAVAILABLE, failure
        return common_pb2.STATUS_MISS, self._difference or f"no node holds page {page}"

    def came_short(self, batch: Batch, page: int, is_first_missing: bool) -> None:
        """A batch has landed without `page`."""
        if batch.link and batch.failure:
            self._owners.failed(batch.link.incarnation, batch.failure)
        elif batch.link and is_first_missing and not batch.may_have_more:
            self._owners.lacks(batch.link.incarnation, page)

    def gives_up_on(self, batch: Batch, page: int, patience_s: float) -> bool:
        """Whether to stop waiting for a batch, and go on from `page` with another owner."""
        if not (link := batch.link):
            return False
        if link.failure:
            # UCX may hold the buffers for a while yet. The batch keeps them; the load need not wait.
            cause = link.failure
        elif link.watchdog.quiet_s >= patience_s and self._owners.has_alternative(page, link.incarnation):
            cause = f"peer {link.address}: no progress for {patience_s:.2g} s"
        else:
            return False
        if batch.in_place:  # The next owner cannot write the slots while this one might.
            link.fail("it stalled during a direct delivery")
        self._fetcher.suspect(link.incarnation)
        self._owners.failed(link.incarnation, cause)
        return True
