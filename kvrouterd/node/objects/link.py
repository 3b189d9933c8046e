"""Answers a load's pulls from the object store, as a link to a peer answers them from its pools."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from kvrouterd.node.objects.catalog import Catalog
from kvrouterd.node.peers.reader import Notice, Request
from kvrouterd.node.routing.owners import OBJECT_STORE
from kvrouterd.pools.objects.bucket import Bucket, BucketError, MissingObjectError
from kvrouterd.pools.objects.format import decode
from kvrouterd.serving.daemon import spawn
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.wire import Bytes, pack, split_hashes

log = logging.getLogger(__name__)

# Longer ranges are read in parts, since S3 gives one connection only about 100 MB/s.
_RANGE_BYTES = 8 << 20
# A gap up to this long is read and thrown away, which is quicker than another request.
_GAP_BYTES = 256 << 10
_READS_AT_ONCE = 64


class _Chunk(NamedTuple):
    """One band of one page: where it is stored, and where it goes."""

    name: str
    start: int
    end: int
    codec: str
    page: int
    target: Any


class ObjectLink:
    """Bytes reach the pool only after their whole range has arrived, so a read can be dropped at any time."""

    incarnation = OBJECT_STORE
    transports: str | None = "object store"

    def __init__(self, bucket: Bucket, catalog: Catalog, threads: Executor, max_bytes: int) -> None:
        """Pulls hold at most `max_bytes` of the pool, so that a slow store leaves room for other loads."""
        self.address = bucket.url
        self.in_flight_bytes = self.read_bytes = 0
        self._bucket = bucket
        self._catalog = catalog
        self._threads = threads
        self._max_bytes = max_bytes
        self._turns = asyncio.Semaphore(_READS_AT_ONCE)
        self._progressed_at_s = 0.0

    @property
    def failure(self) -> str | None:
        return self._catalog.failure or None

    @property
    def quiet_s(self) -> float:
        return time.monotonic() - self._progressed_at_s if self.in_flight_bytes else 0.0

    def request(self, request: Request) -> None:
        if not self.in_flight_bytes:
            self._progressed_at_s = time.monotonic()
        elif self.in_flight_bytes + request.size_bytes > self._max_bytes:
            asyncio.get_running_loop().call_soon(request.on_done, peer_pb2.Pulled(is_busy=True))
            return
        self.in_flight_bytes += request.size_bytes
        spawn(self._answer(request))

    def notify(self, notice: Notice) -> None:
        """An object goes if a page fails its checksum. Its pages are written again when they are reused."""
        if isinstance(notice, peer_pb2.Suspect):
            for page_hash in split_hashes(notice.hashes):
                if found := self._catalog.find(notice.shelf_id, page_hash):
                    self._discard(found[0].listed.name, "a page did not match its checksum")

    def fail(self, cause: str) -> None:
        self._catalog.fail(f"{self.address}: {cause}")

    async def _answer(self, request: Request) -> None:
        chunks, checksums, places = self._plan(request)
        first_missing = await asyncio.gather(*map(self._read, _ranges(chunks)))
        pages = min([len(checksums), *first_missing])
        self.in_flight_bytes -= request.size_bytes
        if pages < len(checksums) and self.failure:
            request.on_done(None)
            return
        packed = pack(np.concatenate(checksums[:pages])) if pages else b""
        request.on_done(peer_pb2.Pulled(pages=pages, checksums=packed, places=places[:pages]))

    def _plan(self, request: Request) -> tuple[list[_Chunk], list[Any], list[int]]:
        """The chunks and checksums of the leading pages that are stored, and with spare room their places."""
        pull, chunks, checksums = request.pull, [], []
        targets, places = _targets(request)
        for page, (page_hash, target) in enumerate(zip(split_hashes(pull.hashes), targets, strict=True)):
            stored, number = self._catalog.find(pull.shelf_id, page_hash) or (None, 0)
            if not stored or not (header := stored.header):
                break
            bands = slice(pull.band, pull.band + 1) if pull.HasField("band") else slice(None)
            checksums.append(header.checksums[number, bands])
            starts, sizes, at = header.chunk_starts[number, bands], header.chunk_bytes[number, bands], 0
            for start, size, band_bytes in zip(
                starts.tolist(), sizes.tolist(), header.spec.band_bytes[bands], strict=True
            ):
                chunks.append(
                    _Chunk(
                        stored.listed.name,
                        start,
                        start + size,
                        header.codec,
                        page,
                        target[at : at + band_bytes],
                    )
                )
                at += band_bytes
        return chunks, checksums, places

    async def _read(self, chunks: Sequence[_Chunk]) -> int:
        """Returns the first of their pages that did not arrive, or a number past them all."""
        name = chunks[0].name
        try:
            async with self._turns:
                if self.failure:
                    raise BucketError(self.failure)
                data = await self._bucket.read(name, chunks[0].start, chunks[-1].end)
            self._progressed_at_s = time.monotonic()
            self.read_bytes += len(data)
            await asyncio.get_running_loop().run_in_executor(self._threads, _unpack, data, chunks)
        except MissingObjectError:
            self._catalog.forget(name)
        except BucketError as error:
            if not self.failure:
                # The fault may be this object's alone, and must not recur. The next listing examines it.
                self._catalog.forget(name)
            self._catalog.fail(str(error))
        except ValueError as error:
            self._discard(name, str(error))
        except RuntimeError as error:
            self._catalog.fail(f"a copy to the GPU failed: {error}")
        else:
            return 1 << 62
        return min(chunk.page for chunk in chunks)

    def _discard(self, name: str, cause: str) -> None:
        async def delete() -> None:
            with suppress(BucketError):
                await self._bucket.delete(name)

        log.warning("object %s is damaged, and is deleted: %s", name, cause)
        self._catalog.forget(name)
        spawn(delete())


def _targets(request: Request) -> tuple[list[Any], list[int]]:
    """Where each page goes. With spare room between the messages, also its place, as peers give it."""
    pull = request.pull
    page_bytes, first_place = request.size_bytes // sum(pull.message_pages), 0
    targets: list[Any] = []
    places: list[int] = []
    for message, (buffer, pages) in enumerate(zip(request.buffers, pull.message_pages, strict=True)):
        targets += (buffer[page * page_bytes : (page + 1) * page_bytes] for page in range(pages))
        if pull.spare_pages:
            places += range(first_place, first_place + pages)
            first_place += pages + pull.spare_pages[message]
    return targets, places


def _ranges(chunks: Sequence[_Chunk]) -> list[list[_Chunk]]:
    ranges: list[list[_Chunk]] = []
    for chunk in sorted(chunks, key=lambda chunk: (chunk.name, chunk.start)):
        last = ranges[-1] if ranges and ranges[-1][0].name == chunk.name else None
        if last and chunk.start - last[-1].end <= _GAP_BYTES and chunk.end - last[0].start <= _RANGE_BYTES:
            last.append(chunk)
        else:
            ranges.append([chunk])
    return ranges


def _unpack(data: Bytes, chunks: Sequence[_Chunk]) -> None:
    first = chunks[0].start
    if len(data) != chunks[-1].end - first:
        raise ValueError("it is cut short")
    for chunk in chunks:
        stored = data[chunk.start - first : chunk.end - first]
        if isinstance(chunk.target, np.ndarray):
            decode(chunk.codec, stored, chunk.target)
        else:
            import torch

            decode(chunk.codec, stored, plain := np.empty(len(chunk.target), np.uint8))
            chunk.target.copy_(torch.from_numpy(plain))
