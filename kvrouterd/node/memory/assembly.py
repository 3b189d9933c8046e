"""Builds whole pages to keep from the bands that a layer-wise load fetches."""

from collections.abc import Callable

import numpy as np

from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.memory.transient import TransientPages
from kvrouterd.serving.daemon import spawn
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._protocol.wire import Integers


class Assembly:
    """Reserves a page for each that the node lacks, and seals it once all its bands have been copied in."""

    def __init__(
        self,
        memory: Memory,
        transient: TransientPages,
        shelf: Shelf,
        hashes: list[bytes],
        use: int,
        region: Region,
    ) -> None:
        self._memory = memory
        self._transient = transient
        self._shelf = shelf
        self._hashes = hashes
        self._use = use
        missing = np.flatnonzero(shelf.find(hashes) == ABSENT)[: memory.spare_pages(shelf)]
        reserved = memory.reserve(shelf, len(missing), region)
        self._rows = np.full(len(hashes), ABSENT)
        self._rows[missing[: len(reserved)]] = reserved
        self._is_added = np.zeros((len(hashes), shelf.bands), np.bool_)
        self._bands_held = np.zeros(len(hashes), np.int64)
        self._checksums = np.zeros((len(hashes), shelf.bands), np.uint64)
        # The reserved pages may be released only when the load has closed and no copy is writing them.
        self._is_closed = False
        self._copies = 0
        self._on_copied: list[Callable[[], None]] = []

    def add(self, band: int, pages: Integers, band_rows: Integers, linger: bool) -> None:
        """Starts to copy a band of some pages on a thread, except where it has been added before."""
        wanted = (self._rows[pages] != ABSENT) & ~self._is_added[pages, band]
        if wanted.any():
            self._is_added[pages, band] = True
            self._copies += 1
            self._memory.claim(band_rows[wanted])
            spawn(self._copy(band, pages[wanted], band_rows[wanted], linger))

    def when_copied(self, callback: Callable[[], None]) -> None:
        if self._copies:
            self._on_copied.append(callback)
        else:
            callback()

    def discard(self, page: int) -> None:
        """Forgets a page of which one band was corrupt."""
        if self._bands_held[page] == self._shelf.bands:
            rows = self._shelf.find(self._hashes[page : page + 1])
            self._memory.drop(rows[rows != ABSENT])
        # Copies that are still running can no longer complete it.
        self._bands_held[page] = -self._shelf.bands

    def close(self) -> None:
        self._is_closed = True
        if not self._copies:
            self._memory.release(self._rows[self._rows != ABSENT])

    async def _copy(self, band: int, pages: Integers, band_rows: Integers, linger: bool) -> None:
        memory = self._memory
        band_shelf = self._shelf.of_band(band)
        targets = memory.offsets(band_shelf, self._rows[pages])
        if await memory.pools.copy_on_thread(
            targets, memory.offsets(band_shelf, band_rows), band_shelf.page_bytes
        ):
            self._checksums[pages, band] = memory.checksums(band_shelf, band_rows)[:, 0]
            self._bands_held[pages] += 1
            self._seal(pages[self._bands_held[pages] == self._shelf.bands])
        self._transient.release(band_rows, linger)
        self._copies -= 1
        if self._is_closed:
            self.close()
        while self._on_copied and not self._copies:
            self._on_copied.pop(0)()

    def _seal(self, pages: Integers) -> None:
        memory = self._memory
        rows = memory.seal(self._rows[pages], [self._hashes[page] for page in pages], self._checksums[pages])
        self._rows[pages] = ABSENT
        memory.touch(rows, self._use, pages)
        memory.store.keep(rows)
        memory.release(rows)
