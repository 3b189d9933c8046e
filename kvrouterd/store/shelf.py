"""The directory of one namespace and shard."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.wire import Integers

ABSENT = -1


class Shelf:
    """Maps page hashes to rows of the page table. Only the store changes it."""

    def __init__(self, spec: ShelfSpec, band: int | None = None) -> None:
        self.spec = spec
        # A shelf with a band holds that band alone of each page, on its way to a layer-wise load.
        self.band = band
        self.bands = len(spec.band_bytes) if band is None else 1
        self.page_bytes = spec.page_bytes if band is None else spec.band_bytes[band]
        self.row_by_hash: dict[bytes, int] = {}
        self._band_shelves: dict[int, Shelf] = {}

    def find(self, hashes: Sequence[bytes]) -> Integers:
        """Returns each page's row, or ABSENT."""
        return np.fromiter(map(self.row_by_hash.get, hashes, repeat(ABSENT)), np.int64, len(hashes))

    def find_leading(self, hashes: Sequence[bytes]) -> Integers:
        """The rows of the pages before the first that is absent."""
        rows = list(map(self.row_by_hash.get, hashes))
        return np.array(rows[: rows.index(None)] if None in rows else rows, np.int64)

    def of_band(self, band: int | None) -> "Shelf":
        if band is None:
            return self
        if band not in self._band_shelves:
            self._band_shelves[band] = Shelf(self.spec, band)
        return self._band_shelves[band]
