"""Whether the pages that a load fetches stay in memory, and making them stay."""

from itertools import compress

from kvrouterd.node.assembly import Assembly
from kvrouterd.node.batch import Batch
from kvrouterd.node.context import NodeContext
from kvrouterd.store.budgets import Region
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._wire import Integers


class Keeper:
    def __init__(
        self,
        node: NodeContext,
        shelf: Shelf,
        hashes: list[bytes],
        rows: Integers | None,
        use: int,
        region: Region,
        keep: bool | None,
        in_bands: bool,
    ) -> None:
        self._node, self._shelf, self._hashes, self._use, self._region = node, shelf, hashes, use, region
        self._keep, self._in_bands = keep, in_bands
        self._assembly: Assembly | None = None
        self._missing = hashes
        if rows is not None:
            missing = rows == ABSENT
            if node.pools.disk and not in_bands:
                missing[~missing] = node.on_disk(rows[~missing])
            self._missing = list(compress(hashes, missing.tolist()))
        self._missing_bytes = len(self._missing) * shelf.page_bytes

    @property
    def promised_bytes(self) -> int:
        return self._missing_bytes if self._keep and not self._assembly else 0

    def prepare(self) -> bool:
        """Decides, if that is still open. Call it before the first page takes any space."""
        node, region = self._node, self._region
        if self._keep is None:
            # Bands pass through the pool beside the pages that they are assembled into.
            needed_bytes = self._missing_bytes + self._in_bands * min(node.window_bytes, self._missing_bytes)
            needed_bytes += sum(load.promised_bytes for load in node.loads) + region.headroom_bytes
            self._keep = needed_bytes <= region.free_bytes or node.store.is_worth_keeping(
                self._shelf, self._missing, self._use, region
            )
        if self._keep and self._in_bands and not self._assembly:
            self._assembly = Assembly(node, self._shelf, self._hashes, self._use, region)
        return self._keep

    def took(self, batch: Batch) -> None:
        self._missing_bytes = max(0, self._missing_bytes - len(batch.hashes) * batch.shelf.page_bytes)

    def arrived(self, batch: Batch, taken: slice, band: int, first_page: int) -> None:
        node = self._node
        if batch.origin is not None and not batch.remote:
            is_from_disk = batch.shelf.band is None and node.on_disk(batch.origin[:1]).any()
            if is_from_disk and node.store.is_within_quota(self._shelf) and self.prepare():
                node.store.relocate(batch.origin[taken], batch.rows[taken])
        elif batch.remote and self.prepare():
            if batch.shelf.band is None:
                node.store.keep((batch.rows if batch.origin is None else batch.origin)[taken])
            elif self._assembly:
                self._assembly.add(band, first_page, batch.rows[taken])

    def discard(self, page: int) -> None:
        """Forgets a page that was found corrupt."""
        if self._assembly:
            self._assembly.discard(page)

    def close(self) -> None:
        if self._assembly:
            self._assembly.close()
