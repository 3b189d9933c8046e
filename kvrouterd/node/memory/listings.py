"""Lists of the pages that a node keeps, for its routers and for a drain."""

from collections.abc import Iterator

import numpy as np

from kvrouterd.node.memory.memory import Memory
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.table import State
from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.identity import ShelfSpec

Listing = list[tuple[ShelfSpec, common_pb2.Tier, list[bytes]]]


def snapshot(memory: Memory, slice_pages: int) -> Iterator[Listing]:
    """Every kept page, a slice at a time. Each slice is true at the moment that it is taken."""
    store = memory.store
    for row in range(0, len(store.table.state), slice_pages):
        kept = store.kept_in(row, row + slice_pages)
        yield [(shelf.spec, region.tier, hashes) for shelf, region, hashes in kept]


def hottest(memory: Memory, max_bytes: int) -> list[tuple[Shelf, list[bytes]]]:
    """The pages in memory that would be evicted last, in that order, as runs of one shelf."""
    table = memory.store.table
    rows = np.flatnonzero((table.state == State.KEPT) & table.durable)
    rows = rows[~memory.on_disk(rows)]
    rows = rows[np.argsort(-table.rank[rows], kind="stable")]
    ends = np.cumsum([shelf.page_bytes for shelf in table.shelf[rows].tolist()])
    runs = memory.store.by_shelf(rows[ends <= max_bytes])
    return [(shelf, table.page_hash[run].tolist()) for shelf, run in runs]
