"""A piece's pages in the pool, and how they are described to the receiver."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvrouterd.node.load.batches import Batch
from kvrouterd.node.load.messages import Landed, Piece, Shortfall
from kvrouterd.node.memory import Region, Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.wire import Flags, Integers, leading_true, pack


class Part(NamedTuple):
    """The pages of a piece that are in one batch."""

    batch: Batch
    # Their places in the batch, and their positions in the load.
    taken: slice
    pages: Integers


@dataclass(eq=False, slots=True)
class ClaimedPiece(Piece):
    """A piece that takes pages from a batch, from `first_index` on. Other loads may share the batch."""

    # The load's shelf, or that of the piece's band.
    shelf: Shelf
    batch: Batch
    first_index: int
    # Set if pages that are here lie between the batch's: which of the piece's they are, and their batch.
    is_local: Flags | None = None
    local: Batch | None = None

    def parts(self) -> Iterator[Part]:
        pages = np.arange(self.first_page, self.first_page + self.pages)
        if self.local is not None and self.is_local is not None:
            local_pages = pages[self.is_local[: self.pages]]
            pages = pages[~self.is_local[: self.pages]]
            if len(local_pages):
                yield Part(self.local, slice(0, len(local_pages)), local_pages)
        yield Part(self.batch, slice(self.first_index, self.first_index + len(pages)), pages)

    def landing(self, memory: Memory, region: Region) -> Landed:
        """What has come, once the batch has landed."""
        batch = self.batch
        asked = self.pages if self.is_local is None else self.pages - int(np.count_nonzero(self.is_local))
        rows = batch.rows[self.first_index : self.first_index + asked]
        usable = len(rows)
        if batch.link and memory.pools.devices and not batch.in_place:
            # A page that another writer sealed first may be in a pool that this client cannot read.
            usable = leading_true(memory.readable(rows, region))
        if usable == asked:
            return Landed(self, self.pages)
        landed = Landed(
            self, usable if self.is_local is None else np.flatnonzero(~self.is_local).item(usable)
        )
        if not batch.link or usable < len(rows):
            return landed
        landed.owner = batch.link.incarnation
        if batch.answer is None:
            landed.shortfall = Shortfall.FAILED
            landed.cause = batch.link.failure or ""
        elif batch.answer.is_busy:
            landed.shortfall = Shortfall.BUSY
            landed.cause = f"peer {batch.link.address} is busy: it has no free memory to send the pages from"
        elif self.first_index <= len(batch.rows) and not (batch.answer.may_have_more and batch.answer.pages):
            landed.shortfall = Shortfall.LACKS
        return landed

    def describe(self, memory: Memory, chunk: engine_pb2.Chunk) -> None:
        batch = self.batch
        chunk.first_page = self.first_page
        chunk.first_band = self.band
        chunk.bands = self.shelf.bands
        source = batch.link.incarnation if batch.link else 0
        chunk.in_place = batch.in_place
        if self.is_local is None:
            chunk.source = source
            rows = batch.rows[self.first_index : self.first_index + self.pages]
            offsets = memory.offsets(self.shelf, rows)
            checksums = memory.checksums(self.shelf, rows)
        else:
            chunk.source_of_others = source
            chunk.were_here = self.is_local[: self.pages].tobytes()
            offsets = np.empty(self.pages, np.int64)
            checksums = np.empty((self.pages, self.shelf.bands), np.uint64)
            for part in self.parts():
                rows = part.batch.rows[part.taken]
                offsets[part.pages - self.first_page] = memory.offsets(self.shelf, rows)
                checksums[part.pages - self.first_page] = memory.checksums(self.shelf, rows)
        chunk.offsets = pack(offsets)
        chunk.checksums = pack(checksums)
