"""Gets pages into the pool for loads, and lets loads of the same pages share one transfer."""

from collections.abc import Callable, Container, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from kvrouterd.node.memory import Region, Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.staging import can_stage, stage
from kvrouterd.node.memory.transient import TransientPages
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers.pulls import PullPlanner
from kvrouterd.node.peers.reader import Request, Source
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.wire import POOL_SHIFT, Integers, fill_hashes, join_hashes, unpack_digests


@dataclass(eq=False, slots=True)
class Batch:
    """Pages that loads hold together: found here, or on their way.

    It has one claim on each row, until it has landed and its last user has left.
    """

    shelf: Shelf
    hashes: list[bytes]
    # Once it has landed, only the leading pages that arrived.
    rows: Integers
    has_landed: bool
    # Whether the pages were fetched for a load, as opposed to held here beforehand.
    is_remote: bool
    link: Source | None = None
    # What the owner said. None if the link failed, or there is no owner.
    answer: peer_pb2.Pulled | None = None
    linger: bool = False
    # The number of the pool that it is landing in.
    pool: int = 0
    # The rows are an engine's slots. They are never sealed, and no other load shares them.
    in_place: bool = False
    # If the rows are private copies of pages on this node: those pages, on which it has a claim too.
    origin: Integers | None = None
    # For each piece that has it, what to call when it lands.
    users: dict[object, Callable[[], None]] = field(default_factory=dict)


class Batches:
    """Makes batches, and releases each when nothing needs it. A target is a pool, or an engine's slots."""

    def __init__(
        self,
        memory: Memory,
        transient: TransientPages,
        planner: PullPlanner,
        metrics: NodeMetrics,
        on_slots_free: Callable[[], None],
    ) -> None:
        self._memory = memory
        self._transient = transient
        self._planner = planner
        self._metrics = metrics
        self._on_slots_free = on_slots_free
        self._in_flight: dict[Shelf, dict[bytes, Batch]] = {}
        # Batches that are still writing an engine's slots, though their load has let them go.
        self._abandoned: set[Batch] = set()

    def claim_local(self, shelf: Shelf, hashes: list[bytes]) -> Batch:
        """Claims leading pages that are here. The first must be."""
        rows, are_transient = self._memory.claim_alike(shelf, hashes)
        return Batch(shelf, hashes[: len(rows)], rows, has_landed=True, is_remote=are_transient)

    def in_flight(self, shelf: Shelf, page_hash: bytes, shunned: Container[int], pool: int) -> Batch | None:
        """Another load's transfer of a page, unless its owner has failed or its pool is out of reach."""
        batch = self._in_flight[shelf].get(page_hash) if shelf in self._in_flight else None
        if not batch or not batch.link or batch.link.failure or batch.link.incarnation in shunned:
            return None
        return batch if batch.pool in (0, pool) else None

    def may_write(self, slots: Integers) -> bool:
        """Whether bytes that nobody waits for may still land in the slots."""
        return any(np.isin(batch.rows, slots).any() for batch in self._abandoned)

    def stage(
        self, here: Shelf, shelf: Shelf, hashes: list[bytes], target: Region | Integers
    ) -> Batch | None:
        """Starts to copy leading pages of `here`, or the band of them that `shelf` is. None without room."""
        if not can_stage(self._memory):
            return None
        found = self.claim_local(here, hashes)
        rows = self._landing_rows(shelf, len(found.rows), target, is_copy=True)
        if len(rows) < len(found.rows):
            self._memory.unclaim(found.rows[len(rows) :])
        if not len(rows):
            return None
        origin = found.rows[: len(rows)]
        batch = Batch(shelf, hashes[: len(rows)], rows, has_landed=False, is_remote=found.is_remote)
        batch.origin = origin
        batch.in_place = not isinstance(target, Region)
        spawn(self._land_copy(batch, stage(self._memory, self._metrics, shelf, origin, rows)))
        return batch

    def pull(
        self,
        link: Source,
        pull: peer_pb2.Pull,
        shelf: Shelf,
        hashes: list[bytes],
        target: Region | Integers,
    ) -> Batch | None:
        """Completes `pull` for the leading pages that there is room for, and sends it. None without room."""
        in_place = not isinstance(target, Region)
        has_spare_room = not in_place and self._planner.wants_spare_room(shelf)
        rows = self._landing_rows(shelf, len(hashes) * (2 if has_spare_room else 1), target)
        if not len(rows):
            return None
        offsets = self._memory.offsets(shelf, rows)
        buffers = self._planner.divide(pull, shelf, offsets, len(hashes), has_spare_room)
        hashes = hashes[: sum(pull.message_pages)]
        fill_hashes(pull.hashes, hashes)
        batch = Batch(shelf, hashes, rows, has_landed=False, is_remote=True, link=link, in_place=in_place)
        if not in_place:
            batch.pool = offsets.item(0) >> POOL_SHIFT
            self._in_flight.setdefault(shelf, {}).update(dict.fromkeys(hashes, batch))
        size_bytes = len(hashes) * shelf.page_bytes
        link.request(Request(pull, buffers, size_bytes, shelf.bands, partial(self._land_pull, batch)))
        return batch

    def leave(self, batch: Batch, user: object) -> None:
        """Detaches one piece. A batch in flight goes on, and drains in the pool."""
        del batch.users[user]
        if batch.in_place and not batch.has_landed:
            self._abandoned.add(batch)
        self._release_if_unused(batch)

    def report_corrupt(self, batch: Batch, index: int) -> None:
        """Drops this node's copy of a page that failed its checksum, and has the owner check its own."""
        self._metrics.checksum_failures.inc()
        for rows in (batch.rows,) if batch.origin is None else (batch.rows, batch.origin):
            self._memory.drop(rows[index : index + 1])
        if batch.link and not batch.link.failure:
            hashes = join_hashes(batch.hashes[index : index + 1])
            batch.link.notify(peer_pb2.Suspect(shelf_id=batch.shelf.spec.id, hashes=hashes))

    def _landing_rows(
        self, shelf: Shelf, pages: int, target: Region | Integers, is_copy: bool = False
    ) -> Integers:
        memory = self._memory
        if not isinstance(target, Region):
            memory.claim(target[:pages])
            return target[:pages]
        rows = memory.reserve(shelf, pages, target, is_copy)
        if not len(rows) and target is not memory.host:
            return memory.reserve(shelf, pages, memory.host, is_copy)
        return rows

    async def _land_copy(self, batch: Batch, copy: Coroutine[Any, Any, bool]) -> None:
        if not await copy:
            self._memory.release(batch.rows)
            batch.rows = batch.rows[:0]
        self._landed(batch)

    def _land_pull(self, batch: Batch, answer: peer_pb2.Pulled | None) -> None:
        shelf = batch.shelf
        in_flight = self._in_flight.get(shelf, {})
        for page_hash in batch.hashes:
            if in_flight.get(page_hash) is batch:
                del in_flight[page_hash]
        if not in_flight:
            self._in_flight.pop(shelf, None)
        batch.answer = answer
        answer = answer or peer_pb2.Pulled()
        places = list(answer.places) if answer.places else slice(answer.pages)
        if answer.pages < len(batch.rows):
            self._memory.release(np.delete(batch.rows, places))
        # Sealed unchecked: whoever copies a page checks it, against the checksum made when it was stored.
        checksums = unpack_digests(answer.checksums).reshape(answer.pages, shelf.bands)
        batch.rows = batch.rows[places]
        if not batch.in_place:
            batch.rows = self._memory.seal(batch.rows, batch.hashes[: answer.pages], checksums)
        elif answer.pages:
            self._memory.set_checksums(shelf, batch.rows, checksums)
        self._landed(batch)

    def _landed(self, batch: Batch) -> None:
        batch.has_landed = True
        if batch in self._abandoned:
            self._abandoned.remove(batch)
            self._on_slots_free()
        self._release_if_unused(batch)
        for on_landed in list(batch.users.values()):
            on_landed()

    def _release_if_unused(self, batch: Batch) -> None:
        if not batch.has_landed or batch.users:
            return
        if batch.origin is not None:
            self._memory.release(batch.rows)
        self._transient.release(batch.rows if batch.origin is None else batch.origin, batch.linger)
