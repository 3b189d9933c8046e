"""A warm start: takes over the pages of the last run, and keeps clear of what its clients may still write."""

import asyncio
import logging
import time
from collections.abc import Iterator

import numpy as np

from kvrouterd.node.memory.allocations import Allocations, filler, until_unlocked
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.pins import Pin
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.pools.ledger import Ledger
from kvrouterd.pools.notes import NotedPin
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._protocol.pool_file import ALLOCATION_LOCKS, WRITE_LOCKS
from kvrouterd_client._protocol.wire import MAX_PIN_S, Integers

log = logging.getLogger(__name__)

# Host pages are checked for this long before the node is ready, and the rest afterwards.
_CHECK_S = 0.4
_CHECK_BYTES = 16 << 20
_CHECK_PAGES = 4096

Pages = tuple[Shelf, list[bytes]]


def recover(memory: Memory, metrics: NodeMetrics, allocations: Allocations, clients_verify: bool) -> None:
    started_s = time.monotonic()
    store = memory.store
    host = memory.pools.host
    locked = sorted(host.locked(ALLOCATION_LOCKS, 0, store.host.capacity_bytes))
    for start, end in locked:
        allocations.recover(start, end)
    unchecked = list[Pages]()
    dropped = 0
    for number, ledger in memory.pools.ledgers.items():
        region = store.regions[number]
        if region.is_disk and memory.pools.disk:
            list(_restore(memory, ledger, region, memory.pools.disk.written_bytes, []))
        else:
            unchecked += _restore(memory, ledger, region, region.capacity_bytes, locked)
        dropped += ledger.finish_reading()
    for start, end in list(host.locked(WRITE_LOCKS, 0, store.host.capacity_bytes)):
        _keep_clear(memory, start, end)
    while unchecked and (time.monotonic() - started_s < _CHECK_S or not clients_verify):
        dropped += _check(memory, metrics, unchecked.pop())
    _restore_pins(memory)
    if unchecked:
        spawn(_check_later(memory, metrics, unchecked))
    if (pages := sum(region.kept_pages for region in store.regions)) or dropped:
        log.info("recovered %d pages in %.2f s, and dropped %d", pages, time.monotonic() - started_s, dropped)


def _restore(
    memory: Memory, ledger: Ledger, region: Region, size_bytes: int, locked: list[tuple[int, int]]
) -> Iterator[Pages]:
    store = memory.store
    for found in ledger.read(size_bytes):
        shelf = memory.shelves.of_spec(found.spec)
        # A page may be recorded twice: in two tiers, if the node died while moving it.
        wanted = np.zeros(len(found.hashes), np.bool_)
        wanted[list({page_hash: index for index, page_hash in enumerate(found.hashes)}.values())] = True
        wanted &= shelf.find(found.hashes) == ABSENT
        # An engine that still has its slots may have retracted them while the node was down.
        for start, end in locked:
            wanted &= (found.offsets >= end) | (found.offsets + shelf.page_bytes <= start)
        if not len(indexes := np.flatnonzero(wanted)[: store.max_pages - store.table.used_rows]):
            continue
        hashes = [found.hashes[index] for index in indexes.tolist()]
        rows = store.reserve_at(shelf, region.start + found.offsets[indexes])
        ledger.adopt(found.spec, rows, found.places[indexes])
        store.table.rank[rows] = found.ranks[indexes]
        store.policy.begin_use(after_rank=int(found.ranks.max()))
        store.keep(store.seal(rows, hashes, found.checksums[indexes]))
        store.release(rows)
        step = min(_CHECK_PAGES, max(1, _CHECK_BYTES // shelf.page_bytes))
        yield from ((shelf, hashes[first : first + step]) for first in range(0, len(hashes), step))


def save_ranks(memory: Memory) -> None:
    """At a stop, so that the next run knows which pages are the most valuable."""
    memory.pools.ledgers[0].save_ranks(memory.store.table)


def _restore_pins(memory: Memory) -> None:
    """Pins the last run's pages again, and from now on notes each change for the next run."""
    notes, pins = memory.pools.notes, memory.pins
    lost_pages = 0
    # If not all fit, those with the longest to last come first.
    for earlier in sorted(notes.pins, key=lambda each: -each.expires_unix_s):
        if (ttl_s := min(earlier.expires_unix_s - time.time(), MAX_PIN_S)) <= 0:
            continue
        lost_pages += len(earlier.hashes)
        if shelf := memory.shelves.by_id.get(earlier.shelf_id):
            rows = shelf.find(list(dict.fromkeys(earlier.hashes)))
            rows = rows[rows != ABSENT]
            lost_pages -= pins.add(rows[~memory.on_disk(rows)], ttl_s, memory.spare_pages(shelf))
    if lost_pages:
        log.warning("%d pinned pages of the last run are gone or no longer fit: pin them again", lost_pages)
    is_due = False
    noted: dict[Pin, NotedPin] = {}

    def as_noted(pin: Pin) -> NotedPin:
        """A pin only ever loses pages, so one of the same length is unchanged."""
        if (last := noted.get(pin)) and len(last.hashes) == len(pin.rows):
            return last
        return NotedPin(pin.shelf.spec.id, pins.hashes(pin), pin.expires_unix_s)

    def note() -> None:
        nonlocal is_due, noted
        is_due = False
        noted = {pin: as_noted(pin) for pin in pins.listed()}
        notes.set_pins(noted.values())

    def note_soon() -> None:
        """Once for all the changes of one turn of the event loop."""
        nonlocal is_due
        if not is_due:
            is_due = True
            asyncio.get_running_loop().call_soon(note)

    pins.on_change = note_soon
    if notes.pins:
        note()


def _keep_clear(memory: Memory, start: int, end: int) -> None:
    """A frozen client was writing in this range. Its pages were not sealed, so they are in the free space."""

    async def release_later(rows: Integers) -> None:
        await until_unlocked(memory, WRITE_LOCKS, start, end)
        memory.release(rows)

    for free_start, free_end in list(memory.store.host.allocator.extents()):
        if (first := max(start, free_start)) < (last := min(end, free_end)):
            spawn(release_later(memory.store.reserve_at(filler(last - first), np.array([first]))))


def _check(memory: Memory, metrics: NodeMetrics, pages: Pages) -> int:
    shelf, hashes = pages
    rows = shelf.find(hashes)
    in_memory = (rows != ABSENT) & ~memory.on_disk(rows)
    dropped = memory.drop_if_corrupt(shelf, [hashes[index] for index in np.flatnonzero(in_memory).tolist()])
    metrics.checksum_failures.inc(dropped)
    return dropped


async def _check_later(memory: Memory, metrics: NodeMetrics, unchecked: list[Pages]) -> None:
    while unchecked:
        await asyncio.sleep(0.001)
        _check(memory, metrics, unchecked.pop())
