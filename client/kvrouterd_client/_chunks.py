"""Checks a chunk's pages and copies them into their slots, a cache-sized step at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import eq

import numpy as np

from kvrouterd_client._copying import RowsAt, stretches
from kvrouterd_client._identity import band_digests
from kvrouterd_client._layout import Leg
from kvrouterd_client._mapping import MappedPools, rows_in
from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._wire import Integers, unpack_integers


def chunk_pages(
    pools: MappedPools | None, chunk: engine_pb2.Chunk, row_bytes: int
) -> tuple[RowsAt, Integers]:
    """How to view a chunk's pages, and their offsets: in the pools, or else in the chunk itself."""
    offsets = unpack_integers(chunk.offsets)
    if pools:
        return pools.rows, offsets
    return partial(rows_in, np.frombuffer(chunk.data, np.uint8)), row_bytes * np.arange(len(offsets))


@dataclass(eq=False, slots=True)
class ChunkCopy:
    leg: Leg
    rows_at: RowsAt
    offsets: Integers
    bands: range
    # For each band, those of the pages. Without them, it only copies.
    digests: list[list[int]] | None
    # Without them, it only checks.
    slots: Integers | None
    is_pinned: bool
    is_stopping: Callable[[], bool]

    def run(self, begin: int, end: int) -> int:
        """Does a range of the pages. Returns `end`, or the first that is corrupt or came after a stop."""
        plan, bands, starts = self.leg.plan, self.bands, self.leg.spec.band_starts
        origin = starts[bands.start]
        for start, pages, step in stretches(
            self.rows_at, self.offsets[begin:end], starts[bands.stop] - origin, len(bands)
        ):
            taken, work = slice(begin + start, begin + start + len(pages)), []
            for column, band in enumerate(bands):
                rows = pages[:, starts[band] - origin : starts[band + 1] - origin]
                scatter = (
                    None
                    if self.slots is None
                    else plan.scatterer(band, rows, self.slots[taken], self.is_pinned)
                )
                work.append((rows, None if self.digests is None else self.digests[column][taken], scatter))
            intact = len(pages)
            for first in range(0, len(pages), step):
                if self.is_stopping():
                    return taken.start + first
                for rows, expected, scatter in work:
                    last = min(first + step, intact)
                    if expected is not None and last > first:
                        found = band_digests(plan.streams.readable(rows[first:last]))
                        if found != expected[first:last]:
                            intact = last = first + list(map(eq, found, expected[first:last])).index(False)
                    if scatter and last > first:
                        scatter(first, last)
                if intact < len(pages):
                    return taken.start + intact
        return end
