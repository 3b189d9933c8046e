"""What one load does to the cache: it protects the pages that are here, and may keep those it fetches."""

from itertools import compress

import numpy as np

from kvrouterd.node.memory.assembly import Assembly
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.transient import TransientPages
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._protocol.wire import Integers, leading_true


class LoadCache:
    """One load's standing in the pools. With `keep` None, it decides when the first page needs space."""

    def __init__(
        self,
        memory: Memory,
        transient: TransientPages,
        shelf: Shelf,
        hashes: list[bytes],
        region: Region,
        *,
        keep: bool | None,
        in_bands: bool,
        protects: bool,
    ) -> None:
        self._memory = memory
        self._transient = transient
        self._shelf = shelf
        self._hashes = hashes
        self._region = region
        self._keep = keep
        self._in_bands = in_bands
        self._use = memory.begin_use()
        self.assembly: Assembly | None = None
        self._protected_rows: Integers | None = None
        # The load's leading pages up to this one are here and claimed.
        self.protected_pages = 0
        self._missing = hashes
        if not shelf.row_by_hash.keys().isdisjoint(hashes):
            self._use_local_pages(shelf.find(hashes), protects)
        self._promised_bytes = 0
        memory.open_loads += 1
        if keep:
            self._promise(len(self._missing) * shelf.page_bytes)

    def decide(self) -> bool:
        """Returns whether fetched pages are kept. Call it before the first one takes any space."""
        memory = self._memory
        if self._keep is None:
            missing_bytes = len(self._missing) * self._shelf.page_bytes
            # Bands pass through the pool beside the pages that they are assembled into.
            needed_bytes = missing_bytes + self._in_bands * min(memory.window_bytes, missing_bytes)
            needed_bytes += memory.promised_bytes + self._region.headroom_bytes
            self._keep = needed_bytes <= self._region.free_bytes or memory.store.is_worth_keeping(
                self._shelf, self._missing, self._use, self._region
            )
            self._promise(missing_bytes if self._keep else 0)
        if self._keep and self._in_bands and not self.assembly:
            self.assembly = Assembly(
                memory, self._transient, self._shelf, self._hashes, self._use, self._region
            )
            self._promise(0)
        return self._keep

    def reserved(self, size_bytes: int) -> None:
        """The load has taken this much space."""
        if self._promised_bytes:
            self._promise(max(0, self._promised_bytes - size_bytes))

    def touch(self, rows: Integers, pages: Integers) -> None:
        self._memory.touch(rows, self._use, pages)

    def fetched(self, shelf: Shelf, rows: Integers, pages: Integers, linger: bool) -> None:
        """Pages, or a band of them, have come from a peer."""
        if self.decide() and shelf.band is None:
            self._memory.store.keep(rows)
        elif self.assembly and shelf.band is not None:
            self.assembly.add(shelf.band, pages, rows, linger)

    def staged(self, origin: Integers, copies: Integers) -> None:
        """Whole pages have been copied for the load. If they came from disk, the copies may replace them."""
        memory = self._memory
        if memory.on_disk(origin[:1]).any() and memory.store.is_within_quota(self._shelf) and self.decide():
            memory.store.relocate(origin, copies)

    def discard(self, page: int) -> None:
        """Forgets a page that was found corrupt."""
        if self.assembly:
            self.assembly.discard(page)

    def close(self) -> None:
        self._memory.open_loads -= 1
        self._promise(0)
        if self._protected_rows is not None:
            self._memory.release(self._protected_rows)
        if self.assembly:
            self.assembly.close()
        self._transient.on_load_closed()

    def _use_local_pages(self, rows: Integers, protects: bool) -> None:
        """Claims the kept pages that are here, as far as there is room, so that they are not evicted."""
        memory = self._memory
        is_missing = rows == ABSENT
        pages = np.flatnonzero(~is_missing)
        rows = rows[pages]
        if memory.pools.disk and not self._in_bands:
            is_missing[pages] = memory.on_disk(rows)
        self._missing = list(compress(self._hashes, is_missing.tolist()))
        self.touch(rows, pages)
        if protects:
            chosen = np.flatnonzero(memory.is_kept(rows))[: memory.spare_pages(self._shelf)]
            self._protected_rows = rows[chosen]
            memory.claim(self._protected_rows)
            self.protected_pages = leading_true(pages[chosen] == np.arange(len(chosen)))

    def _promise(self, size_bytes: int) -> None:
        self._memory.promised_bytes += size_bytes - self._promised_bytes
        self._promised_bytes = size_bytes
