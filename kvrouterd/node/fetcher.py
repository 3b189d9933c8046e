"""Gets pages into the pool for loads, and lets loads of the same pages share one transfer."""

import time
from collections.abc import Container, Iterator
from functools import partial

import numpy as np

from kvrouterd.node.batch import Batch
from kvrouterd.node.context import NodeContext
from kvrouterd.node.holder import Holder
from kvrouterd.node.owner_link import OwnerLink, Request
from kvrouterd.node.owners import Owner
from kvrouterd.node.staging import Staging, band_in, can_stage
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import State
from kvrouterd_client._proto import peer_pb2
from kvrouterd_client._wire import (
    POOL_SHIFT,
    Integers,
    fill_hashes,
    join_hashes,
    leading_true,
    runs,
    unpack_digests,
)

_MAX_SPAN_PAGE_BYTES = 1 << 20
# One band of several pages is never a run at its owner. From this size, a message each beats packing them.
_UNPACKED_BAND_BYTES = 192 << 10
# After a failure, an owner is asked last for this long, and then until it has greeted a link.
_SUSPICION_S, _PROBE_S = 10.0, 1.0
_MAX_SUSPECTS = 4096
# The part of the pool that may hold transient pages for loads that are lagging behind.
_LINGER_SHARE = 0.25
_LINGER_S = 5.0
# UCX sends a link's messages in order, so behind this much a small load takes a link of its own.
_BUSY_LINK_BYTES = 4 << 20


class Fetcher:
    def __init__(self, node: NodeContext, span_gaps: bool) -> None:
        self._node, self._span_gaps = node, span_gaps
        self._links: dict[tuple[int, bool], OwnerLink] = {}
        self._suspect_until_s: dict[int, float] = {}
        self._in_flight: dict[Shelf, dict[bytes, Batch]] = {}
        # Batches that are still writing an engine's slots, though their load has let them go.
        self._abandoned: set[Batch] = set()

    def transports(self) -> Iterator[str]:
        return (link.transports or "" for link in self.live_links())

    def live_links(self) -> list[OwnerLink]:
        return [
            link for link in self._links.values() if link.transports and not (link.failure or link.is_express)
        ]

    def is_suspect(self, owner: Owner) -> bool:
        """Asking may open a link to it, so that no load has to find out whether it has recovered."""
        if time.monotonic() < self._suspect_until_s.get(owner.incarnation, 0):
            return True
        if self._suspect_until_s.pop(owner.incarnation, 0) and not self.link(owner).transports:
            self._suspect_until_s[owner.incarnation] = time.monotonic() + _PROBE_S
        return owner.incarnation in self._suspect_until_s

    def suspect(self, incarnation: int) -> None:
        self._suspect_until_s[incarnation] = time.monotonic() + _SUSPICION_S
        if len(self._suspect_until_s) > _MAX_SUSPECTS:
            del self._suspect_until_s[next(iter(self._suspect_until_s))]

    def claim_local(self, shelf: Shelf, hashes: list[bytes]) -> Batch:
        """Claims the leading pages that are here, and alike. The first must be here."""
        store = self._node.store
        rows = shelf.find_leading(hashes)
        kind = store.table.state[rows] + (store.table.offset[rows] >> POOL_SHIFT << 8)
        rows = rows[: leading_true(kind == kind[0])]
        store.claim(rows)
        return Batch(shelf, hashes[: len(rows)], rows, landed=True, remote=kind[0] & 255 == State.TRANSIENT)

    def stage(
        self, source: Shelf, shelf: Shelf, hashes: list[bytes], target: Region | Integers
    ) -> Batch | None:
        """Starts copying leading pages of `source` into a pool or slots. None if there is no room."""
        node = self._node
        if not can_stage(node):
            return None
        found = self.claim_local(source, hashes)
        rows = self._landing_rows(shelf, len(found.rows), target, is_copy=True)
        origin = found.rows[: len(rows)]
        node.store.release(found.rows[len(rows) :])
        if not len(rows):
            return None
        batch = Batch(shelf, hashes[: len(rows)], rows, landed=False, remote=found.remote, origin=origin)
        batch.in_place = not isinstance(target, Region)

        async def land(staging: Staging) -> None:
            if not await staging.copy():
                node.release(rows)
                batch.rows = rows[:0]
            self._landed(batch)

        spawn(land(Staging(node, shelf, origin, rows)))
        return batch

    def in_flight(self, shelf: Shelf, page_hash: bytes, shunned: Container[int], pool: int) -> Batch | None:
        batch = self._in_flight[shelf].get(page_hash) if shelf in self._in_flight else None
        usable = batch and batch.link and not batch.link.failure and batch.link.incarnation not in shunned
        return batch if batch and usable and batch.pool in (0, pool) else None

    def may_write(self, slots: Integers) -> bool:
        """Whether bytes that nobody waits for may still land in the slots."""
        return any(np.isin(batch.rows, slots).any() for batch in self._abandoned)

    def pull(
        self,
        owner: Owner,
        shelf: Shelf,
        hashes: list[bytes],
        target: Region | Integers,
        load_id: int,
        position: int,
        is_small_load: bool,
    ) -> Batch | None:
        """Starts fetching leading pages into a pool or slots. None if there is no room."""
        node, in_place = self._node, not isinstance(target, Region)
        # A span needs room for the gap pages too: up to one for each page that is wanted.
        spare = (
            self._span_gaps
            and not in_place
            and shelf.band is None
            and shelf.page_bytes <= _MAX_SPAN_PAGE_BYTES
        )
        rows = self._landing_rows(shelf, len(hashes) * (2 if spare else 1), target)
        if not len(rows):
            return None
        offsets, step = (
            band_in(node, shelf, rows)[0],
            node.transport.pace.message_bytes // shelf.page_bytes or 1,
        )
        if shelf.band is not None and shelf.page_bytes >= _UNPACKED_BAND_BYTES:
            step = 1
        # Each message lands in one run of the pool: (its offset, its pages).
        starts = offsets.tolist()
        landings = [
            (starts[page], min(step, stop - page))
            for start, stop in runs(offsets, shelf.page_bytes)
            for page in range(start, stop, step)
        ]
        pull = peer_pb2.Pull(shelf_id=shelf.spec.id, band=shelf.band, load_id=load_id, position=position)
        if spare:
            landings = _leave_room(pull, landings, len(hashes))
        else:
            pull.message_pages.extend(pages for _, pages in landings)
        hashes, link = hashes[: sum(pull.message_pages)], self.link(owner)
        if is_small_load and link.in_flight_bytes > _BUSY_LINK_BYTES:
            link = self.link(owner, is_express=True)
            node.transport.pace.hurry()
        fill_hashes(pull.hashes, hashes)
        batch = Batch(shelf, hashes, rows, landed=False, remote=True, link=link, in_place=in_place)
        if not in_place:
            batch.pool = starts[0] >> POOL_SHIFT
            self._in_flight.setdefault(shelf, {}).update(dict.fromkeys(hashes, batch))
        buffers = [node.pools.message(start, pages * shelf.page_bytes) for start, pages in landings]
        link.request(Request(pull, buffers, len(hashes) * shelf.page_bytes, partial(self._land, batch, link)))
        return batch

    def leave(self, batch: Batch, holder: Holder) -> None:
        """Detaches one load. A batch in flight goes on, and drains in the pool."""
        batch.holders.remove(holder)
        if batch.in_place and not batch.landed:
            self._abandoned.add(batch)
        self._release_if_unheld(batch)

    def retire(self, shelf: Shelf, hashes: list[bytes]) -> None:
        """Frees those of the pages that are transient and unclaimed, unless a load is about to need them."""
        store = self._node.store
        if self._bequeath(shelf, hashes):
            return
        rows = shelf.find(hashes)
        rows = store.transient(rows[rows != ABSENT])
        store.drop(rows[store.table.claims[rows] == 0])

    def report_corrupt(self, batch: Batch, index: int) -> None:
        """Drops this node's copy of a page that failed its checksum, and has the owner check its own."""
        self._node.metrics.checksum_failures.inc()
        for rows in (batch.rows,) if batch.origin is None else (batch.rows, batch.origin):
            self._node.store.drop(rows[index : index + 1])
        if batch.link and not batch.link.failure:
            hashes = join_hashes(batch.hashes[index : index + 1])
            batch.link.notify(peer_pb2.Suspect(shelf_id=batch.shelf.spec.id, hashes=hashes))

    def link(self, owner: Owner, is_express: bool = False) -> OwnerLink:
        link = self._links.get(key := (owner.incarnation, is_express))
        if link is None or link.failure:
            self._links = {peer: other for peer, other in self._links.items() if not other.failure}
            link = self._links[key] = OwnerLink(self._node, owner.incarnation, owner.address, is_express)
        return link

    def _land(self, batch: Batch, link: OwnerLink, answer: peer_pb2.Pulled | None) -> None:
        shelf = batch.shelf
        if answer and not _is_well_formed(answer, batch):
            link.fail("it sent a malformed answer")
            answer = None
        if answer is None:
            batch.failure, answer = link.failure, peer_pb2.Pulled()
            self.suspect(link.incarnation)
        in_flight = self._in_flight.get(shelf, {})
        for page_hash in batch.hashes:
            if in_flight.get(page_hash) is batch:
                del in_flight[page_hash]
        if not in_flight:
            self._in_flight.pop(shelf, None)
        places = list(answer.places) if answer.places else slice(answer.pages)
        if answer.pages < len(batch.rows):
            self._node.release(np.delete(batch.rows, places))
        # Sealed unchecked: whoever copies a page checks it, against the checksum made when it was stored.
        checksums = unpack_digests(answer.checksums).reshape(answer.pages, shelf.bands)
        rows = batch.rows[places]
        if not batch.in_place:
            rows = self._node.store.seal(rows, batch.hashes[: answer.pages], checksums)
        elif len(rows):
            self._node.store.table.checksums[rows, band_in(self._node, shelf, rows)[1]] = checksums
        batch.rows, batch.may_have_more = rows, answer.may_have_more and answer.pages > 0
        self._landed(batch)

    def _landed(self, batch: Batch) -> None:
        batch.landed = True
        if batch in self._abandoned:
            self._abandoned.remove(batch)
            for holder in self._node.loads:
                holder.wake()
        self._release_if_unheld(batch)
        for holder in batch.holders.copy():
            if batch.failure:  # It may have been found by a load that is advancing.
                holder.wake()
            else:
                holder.advance()

    def _landing_rows(
        self, shelf: Shelf, pages: int, target: Region | Integers, is_copy: bool = False
    ) -> Integers:
        node = self._node
        if not isinstance(target, Region):
            node.store.claim(target[:pages])
            return target[:pages]
        rows = node.reserve(shelf, pages, target, is_copy)
        return (
            rows
            if len(rows) or target is node.store.host
            else node.reserve(shelf, pages, node.store.host, is_copy)
        )

    @property
    def _may_linger(self) -> bool:
        return self._node.store.transient_bytes <= _LINGER_SHARE * self._node.store.host.capacity_bytes

    def _bequeath(self, shelf: Shelf, hashes: list[bytes]) -> bool:
        """Leaves transient pages to a load that has yet to reach them, if there is one."""
        for load in self._node.loads if self._may_linger else ():
            if load.will_need(shelf, hashes[0]) or load.will_need(shelf, hashes[-1]):
                load.inherited.append((shelf, hashes))
                return True
        return False

    def _release_if_unheld(self, batch: Batch) -> None:
        if not batch.landed or batch.holders:
            return
        pages, store = batch.rows, self._node.store
        if batch.origin is not None:
            self._node.release(batch.rows)
            pages = batch.origin
        if len(transient := store.transient(pages)):
            shelf, hashes = store.table.shelf[pages[0]], batch.hashes[: len(pages)]
            if batch.linger and self._may_linger:
                self._node.loop.call_later(_LINGER_S, self.retire, shelf, hashes)
            elif not self._bequeath(shelf, hashes):
                store.drop(transient[store.table.claims[transient] == 1])
        self._node.release(pages)


def _leave_room(pull: peer_pb2.Pull, landings: list[tuple[int, int]], pages: int) -> list[tuple[int, int]]:
    """Asks for half of each landing's pages. Returns the landings that are needed."""
    for _, room in landings:
        if wanted := min(pages, (room + 1) // 2):
            pull.message_pages.append(wanted)
            pull.spare_pages.append(min(wanted, room - wanted))
            pages -= wanted
    return landings[: len(pull.message_pages)]


def _is_well_formed(answer: peer_pb2.Pulled, batch: Batch) -> bool:
    places = set(answer.places)
    return (
        answer.pages <= len(batch.hashes)
        and len(answer.checksums) == 8 * answer.pages * batch.shelf.bands
        and len(places) == len(answer.places) in (0, answer.pages)
        and max(places, default=0) < len(batch.rows)
    )
