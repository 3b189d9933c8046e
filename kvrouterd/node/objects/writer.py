"""Writes pinned and reused pages to the object store, in the background and at a bounded rate."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from itertools import compress, islice, pairwise

import numpy as np

from kvrouterd.node.memory import ABSENT, Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.staging import can_stage, stage
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.objects.catalog import Catalog
from kvrouterd.pools.objects.bucket import Bucket, BucketError, Listed
from kvrouterd.pools.objects.format import Header, encode
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.rows import intact, pack_rows
from kvrouterd_client._protocol.wire import Bytes, Digests, Integers

log = logging.getLogger(__name__)

_OBJECT_BYTES = 8 << 20
_OBJECT_PAGES = 4096
_MAX_WAITING_PAGES = 1 << 18
# Lets the pieces of one load gather, so that they share an object.
_GATHER_S = 0.5
_RETRY_S = 5.0


class Writer:
    """One object at a time. A page is claimed only while it is copied out, and not during the upload."""

    def __init__(
        self,
        memory: Memory,
        metrics: NodeMetrics,
        bucket: Bucket,
        catalog: Catalog,
        threads: Executor,
        bytes_per_s: int,
    ) -> None:
        self.failure = ""
        self.written_bytes = self.waiting_pages = self.skipped_pages = 0
        self._memory = memory
        self._metrics = metrics
        self._bucket = bucket
        self._catalog = catalog
        self._threads = threads
        self._bytes_per_s = bytes_per_s
        # In the order of their use, which keeps a prefix together. Shelves take turns.
        self._waiting: dict[Shelf, dict[bytes, None]] = {}
        # The shelf of the object that is being written, unless it has been cleared since.
        self._writing: Shelf | None = None
        self._task: asyncio.Task[None] | None = None
        self._resting_until_s = 0.0

    def offer(self, shelf: Shelf, hashes: Sequence[bytes]) -> None:
        waiting = self._waiting.get(shelf, {})
        new = [each for each in hashes if each not in waiting and not self._catalog.find(shelf.spec.id, each)]
        room = _MAX_WAITING_PAGES - self.waiting_pages
        self.skipped_pages += len(new[room:])
        if added := dict.fromkeys(new[:room]):
            self._waiting.setdefault(shelf, waiting).update(added)
            self.waiting_pages += len(added)
            self._task = self._task or spawn(self._run())

    def cancel(self, is_cleared: Callable[[ShelfSpec], bool]) -> None:
        for shelf in [each for each in self._waiting if is_cleared(each.spec)]:
            self.waiting_pages -= len(self._waiting.pop(shelf))
        if self._writing is not None and is_cleared(self._writing.spec):
            self._writing = None

    async def flush(self, timeout_s: float) -> None:
        """For a stop. It gives up at once on a store that is failing."""
        if self._task and not (self.failure or self._catalog.failure):
            await asyncio.wait([self._task], timeout=timeout_s)

    async def _run(self) -> None:
        try:
            await asyncio.sleep(_GATHER_S)
            while self._waiting:
                await asyncio.sleep(self._resting_until_s - time.monotonic())
                # Another node may have written the same pages.
                if refreshing := self._catalog.refresh_if_stale():
                    await asyncio.wait([refreshing])
                if self._waiting:
                    await self._write_one(next(iter(self._waiting)))
        finally:
            self._task = self._writing = None

    async def _write_one(self, shelf: Shelf) -> None:
        self._writing, waiting = shelf, self._waiting.pop(shelf)
        hashes = list(islice(waiting, min(_OBJECT_PAGES, max(1, _OBJECT_BYTES // shelf.page_bytes))))
        for page_hash in hashes:
            del waiting[page_hash]
        self.waiting_pages -= len(hashes)
        if waiting:
            self._waiting[shelf] = waiting
        hashes = [each for each in hashes if not self._catalog.find(shelf.spec.id, each)]
        if not (encoded := await self._encode(shelf, hashes)):
            return
        name, header, data = encoded
        self._resting_until_s = time.monotonic() + len(data) / self._bytes_per_s
        try:
            await self._bucket.write(name, data)
        except BucketError as error:
            if not self.failure:
                log.warning("the object store takes no pages: %s", error)
            self.failure, self._resting_until_s = str(error), time.monotonic() + _RETRY_S
            # They are tried again for as long as this node has them.
            self.offer(shelf, header.hashes)
            return
        self.failure = ""
        self.written_bytes += len(data)
        self._catalog.add(Listed(name, len(data), time.time()), header)
        # The deletions of a `clear` may have come before this object.
        if self._writing is None:
            with suppress(BucketError):
                await self._catalog.delete([name])
        if not self._waiting:
            await self._catalog.enforce_limits()

    async def _encode(self, shelf: Shelf, hashes: list[bytes]) -> tuple[str, Header, bytes] | None:
        """Of the pages that are still kept here, and intact. A handoff's pages end with their request."""
        memory = self._memory
        rows = shelf.find(hashes)
        positions = np.flatnonzero(rows != ABSENT)
        positions = positions[memory.is_kept(rows[positions]) & memory.is_durable(rows[positions])]
        if not len(positions):
            return None
        rows, hashes = rows[positions], [hashes[page] for page in positions.tolist()]
        checksums = memory.checksums(shelf, rows)
        memory.claim(rows)
        try:
            pages = await self._copy_out(shelf, rows)
        finally:
            memory.release(rows)
        self.skipped_pages += len(rows) - len(pages)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, _encode_intact, shelf.spec, hashes, checksums, pages)

    async def _copy_out(self, shelf: Shelf, origin: Integers) -> Bytes:
        """Pages on disk or on a GPU pass through the host pool, so without room there it returns fewer."""
        memory, rows = self._memory, origin
        if is_staged := not memory.readable(origin, memory.host).all():
            room_pages = min(len(origin), memory.spare_pages(shelf)) if can_stage(memory) else 0
            rows = memory.reserve(shelf, room_pages, memory.host, is_copy=True)
        try:
            pages = np.empty((len(rows), shelf.page_bytes), np.uint8)
            if not len(rows) or (
                is_staged and not await stage(memory, self._metrics, shelf, origin[: len(rows)], rows)
            ):
                return pages[:0]
            loop, pool = asyncio.get_running_loop(), memory.pools.host.pages
            await loop.run_in_executor(self._threads, pack_rows, pool, memory.offsets(shelf, rows), pages)
            return pages
        finally:
            if is_staged:
                memory.release(rows)


def _encode_intact(
    spec: ShelfSpec, hashes: list[bytes], checksums: Digests, pages: Bytes
) -> tuple[str, Header, bytes] | None:
    hashes, checksums = hashes[: len(pages)], checksums[: len(pages)]
    digests, sound = checksums ^ spec.checksum_masks(hashes), np.ones(len(pages), np.bool_)
    for band, (start, end) in enumerate(pairwise(spec.band_starts)) if len(pages) else ():
        sound &= intact(pages[:, start:end], digests[:, band])
    if not sound.any():
        return None
    return encode(
        spec, list(compress(hashes, sound)), checksums[sound], pages if sound.all() else pages[sound]
    )
