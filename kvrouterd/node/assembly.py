"""Keeps the pages of a layer-wise load, which arrive a band at a time."""

import numpy as np

from kvrouterd.node.context import NodeContext
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._wire import Integers


class Assembly:
    def __init__(
        self, node: NodeContext, shelf: Shelf, hashes: list[bytes], use: int, region: Region
    ) -> None:
        self._node, self._shelf, self._hashes, self._use = node, shelf, hashes, use
        missing = np.flatnonzero(shelf.find(hashes) == ABSENT)[: node.spare_pages(shelf)]
        reserved = node.reserve(shelf, len(missing), region)
        self._rows = np.full(len(hashes), ABSENT)
        self._rows[missing[: len(reserved)]] = reserved
        self._bands_held = np.zeros(len(hashes), np.int64)
        self._checksums = np.zeros((len(hashes), shelf.bands), np.uint64)

    def add(self, band: int, first_page: int, band_rows: Integers) -> None:
        table = self._node.store.table
        start, size = self._shelf.spec.band_starts[band], self._shelf.spec.band_bytes[band]
        pages = np.arange(first_page, first_page + len(band_rows))
        wanted = self._rows[pages] != ABSENT
        pages, band_rows = pages[wanted], band_rows[wanted]
        targets = table.offset[self._rows[pages]] + start
        self._node.pools.copy(targets, table.offset[band_rows], size)
        self._checksums[pages, band] = table.checksums[band_rows, 0]
        self._bands_held[pages] += 1
        self._seal(pages[self._bands_held[pages] == self._shelf.bands])

    def discard(self, page: int) -> None:
        """Forgets a page of which one band was corrupt."""
        rows = self._shelf.find(self._hashes[page : page + 1])
        if self._bands_held[page] == self._shelf.bands:
            self._node.store.drop(rows[rows != ABSENT])

    def close(self) -> None:
        self._node.release(self._rows[self._rows != ABSENT])
        self._rows[:] = ABSENT

    def _seal(self, pages: Integers) -> None:
        store = self._node.store
        rows = store.seal(self._rows[pages], [self._hashes[page] for page in pages], self._checksums[pages])
        self._rows[pages] = ABSENT
        store.policy.touch(rows, self._use, pages)
        store.keep(rows)
        self._node.release(rows)
