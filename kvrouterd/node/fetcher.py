"""Gets pages into the pool for loads, and lets loads of the same pages share one transfer."""

import asyncio
import time
from collections.abc import Container, Iterator
from functools import partial

import numpy as np

from kvrouterd.node.batch import Batch
from kvrouterd.node.context import NodeContext
from kvrouterd.node.holder import Holder
from kvrouterd.node.locator import Owner
from kvrouterd.node.owner_link import OwnerLink, Request
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd.store.table import State
from kvrouterd_client._proto import peer_pb2
from kvrouterd_client._wire import join_hashes, leading_true, runs, unpack_digests

_MESSAGE_BYTES = 4 << 20
# One band of several pages is never a run at its owner. From this size, a message each beats packing them.
_UNPACKED_BAND_BYTES = 192 << 10
# After a failure, an owner is asked last for this long.
_SUSPICION_S = 10.0
# The part of the pool that may hold transient pages for loads that are lagging behind.
_LINGER_SHARE = 0.25
_LINGER_S = 5.0


class Fetcher:
    def __init__(self, node: NodeContext, span_gaps: bool) -> None:
        self._node, self._span_gaps = node, span_gaps
        self._links: dict[int, OwnerLink] = {}
        self._failed_at_s: dict[int, float] = {}
        self._in_flight: dict[Shelf, dict[bytes, Batch]] = {}

    def transports(self) -> Iterator[str]:
        return (link.transports or "" for link in self.live_links())

    def live_links(self) -> list[OwnerLink]:
        return [link for link in self._links.values() if link.transports and not link.failure]

    def is_suspect(self, incarnation: int) -> bool:
        return time.monotonic() - self._failed_at_s.get(incarnation, -_SUSPICION_S) < _SUSPICION_S

    def suspect(self, incarnation: int) -> None:
        self._failed_at_s = {peer: at_s for peer, at_s in self._failed_at_s.items() if self.is_suspect(peer)}
        self._failed_at_s[incarnation] = time.monotonic()

    def claim_local(self, shelf: Shelf, hashes: list[bytes]) -> Batch:
        """Claims the leading pages that are here. The first must be."""
        store = self._node.store
        rows = shelf.find(hashes)
        rows = rows[: leading_true(rows != ABSENT)]
        state = store.table.state[rows]
        rows = rows[: leading_true(state == state[0])]
        store.claim(rows)
        return Batch(shelf, hashes[: len(rows)], rows, landed=True, remote=state[0] == State.TRANSIENT)

    def in_flight(self, shelf: Shelf, page_hash: bytes, shunned: Container[int]) -> Batch | None:
        batch = self._in_flight[shelf].get(page_hash) if shelf in self._in_flight else None
        usable = batch and batch.link and not batch.link.failure and batch.link.incarnation not in shunned
        return batch if usable else None

    def pull(
        self, owner: Owner, shelf: Shelf, hashes: list[bytes], load_id: int, position: int
    ) -> Batch | None:
        """Starts fetching as many leading pages as there is room for. None if there is no room."""
        node = self._node
        # A span needs room for the gap pages too: up to one for each page that is wanted.
        spare = self._span_gaps and shelf.band is None and 4 * shelf.page_bytes <= _MESSAGE_BYTES
        rows = node.store.reserve(shelf, len(hashes) * (2 if spare else 1))
        if not len(rows):
            return None
        offsets, step = node.store.table.offset[rows], max(1, _MESSAGE_BYTES // shelf.page_bytes)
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
        pull.hashes.CopyFrom(join_hashes(hashes))
        batch = Batch(shelf, hashes, rows, landed=False, remote=True, link=link)
        self._in_flight.setdefault(shelf, {}).update(dict.fromkeys(hashes, batch))
        buffers = [node.pool.pages[start : start + pages * shelf.page_bytes] for start, pages in landings]
        link.request(Request(pull, buffers, partial(self._land, batch, link)))
        return batch

    def leave(self, batch: Batch, holder: Holder) -> None:
        """Detaches one load. A batch in flight goes on, and drains in the pool."""
        batch.holders.remove(holder)
        self._release_if_unheld(batch)

    def retire(self, shelf: Shelf, hashes: list[bytes]) -> None:
        """Frees those of the pages that are transient and unclaimed, unless a load is about to need them."""
        store = self._node.store
        if store.transient_bytes <= _LINGER_SHARE * store.capacity_bytes:
            for load in self._node.loads:
                if load.will_need(shelf, hashes[0]) or load.will_need(shelf, hashes[-1]):
                    load.inherited.append((shelf, hashes))
                    return
        rows = shelf.find(hashes)
        rows = rows[rows != ABSENT]
        store.drop(rows[(store.table.state[rows] == State.TRANSIENT) & (store.table.claims[rows] == 0)])

    def report_corrupt(self, batch: Batch, index: int) -> None:
        """Drops this node's copy of a page that failed its checksum, and has the owner check its own."""
        self._node.metrics.checksum_failures.inc()
        self._node.store.drop(batch.rows[index : index + 1])
        if batch.link and not batch.link.failure:
            hashes = join_hashes(batch.hashes[index : index + 1])
            batch.link.notify(peer_pb2.Suspect(shelf_id=batch.shelf.spec.id, hashes=hashes))

    def link(self, owner: Owner) -> OwnerLink:
        link = self._links.get(owner.incarnation)
        if link is None or link.failure:
            self._links = {peer: other for peer, other in self._links.items() if not other.failure}
            link = self._links[owner.incarnation] = OwnerLink(self._node, owner.incarnation, owner.address)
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
        batch.rows = self._node.store.seal(batch.rows[places], batch.hashes[: answer.pages], checksums)
        batch.landed = True
        for holder in batch.holders:
            holder.wake()
        self._release_if_unheld(batch)

    def _release_if_unheld(self, batch: Batch) -> None:
        if batch.landed and not batch.holders:
            transient = np.any(self._node.store.table.state[batch.rows] == State.TRANSIENT)
            self._node.release(batch.rows)
            if transient:
                store, pages = self._node.store, (batch.shelf, batch.hashes[: len(batch.rows)])
                if batch.linger and store.transient_bytes <= _LINGER_SHARE * store.capacity_bytes:
                    asyncio.get_running_loop().call_later(_LINGER_S, self.retire, *pages)
                else:
                    self.retire(*pages)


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
