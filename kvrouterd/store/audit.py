"""Recounts a store from its page table."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kvrouterd.store.budgets import Quota, Region
from kvrouterd.store.shelf import Shelf
from kvrouterd.store.table import PageTable, State
from kvrouterd_client._protocol.wire import POOL_SHIFT


def audit(
    table: PageTable,
    regions: Sequence[Region],
    quotas: Sequence[Quota],
    claimed_pages: int,
    transient_bytes: int,
) -> None:
    unused = table.state == State.UNUSED
    assert sorted(table.unused_rows) == np.flatnonzero(unused).tolist(), "unused rows are mislisted"
    assert not table.claims[unused].any(), "a claim has no page"
    assert (table.claims >= table.standing).all() and (table.standing >= 0).all(), "claims are miscounted"
    assert table.claims[table.state == State.HIDDEN].all(), "a hidden page has leaked"
    assert claimed_pages == np.count_nonzero(table.claims), "claimed pages are miscounted"
    extents = [list(region.allocator.extents()) for region in regions]
    counted: Counter[tuple[str, int]] = Counter()
    directories: dict[Shelf, dict[bytes, int]] = {}
    for row in np.flatnonzero(~unused).tolist():
        shelf, state, offset = table.shelf[row], int(table.state[row]), int(table.offset[row])
        extents[number := offset >> POOL_SHIFT].append((offset, offset + shelf.page_bytes))
        directory = directories.setdefault(shelf, {})
        if state != State.HIDDEN:
            assert directory.setdefault(table.page_hash[row], row) == row, "a page is held twice"
        counted["claimed", number] += bool(table.claims[row]) * shelf.page_bytes
        counted["kept", number] += state == State.KEPT
        counted["transient", 0] += (state == State.TRANSIENT) * shelf.page_bytes
        counted["quota", int(table.quota[row])] += shelf.page_bytes
        counted["claimed of quota", int(table.quota[row])] += bool(table.claims[row]) * shelf.page_bytes
    assert transient_bytes == counted["transient", 0], "transient bytes are miscounted"
    for shelf, directory in directories.items():
        assert shelf.row_by_hash == directory, "a shelf and the table differ"
    for quota in quotas:
        assert quota.used_bytes == counted["quota", quota.number], "a quota's use is miscounted"
        assert quota.claimed_bytes == counted["claimed of quota", quota.number], "a quota's claims differ"
    for region in regions:
        region.allocator.audit()
        assert region.claimed_bytes == counted["claimed", region.number], "claimed bytes are miscounted"
        assert region.kept_pages == counted["kept", region.number], "kept pages are miscounted"
        starts, ends = zip(*sorted(extents[region.number]), strict=True)
        tiled = (*starts, region.start + region.capacity_bytes) == (region.start, *ends)
        assert tiled, "pages and free space do not tile the pool"
