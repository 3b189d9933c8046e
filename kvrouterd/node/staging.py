"""Copies pages that are on this node to where their reader can get at them."""

from kvrouterd.node.context import NodeContext
from kvrouterd.store.shelf import Shelf
from kvrouterd_client._wire import Integers


def can_stage(node: NodeContext) -> bool:
    """A disk that hangs must not come to hold the whole pool."""
    return node.staging_bytes < 2 * node.window_bytes or not node.staging_bytes


class Staging:
    """The caller holds claims on `origin` and `rows` until `copy` returns.

    `shelf` says what to copy: whole pages, or one band. Either set of rows may be whole pages regardless.
    """

    def __init__(self, node: NodeContext, shelf: Shelf, origin: Integers, rows: Integers) -> None:
        self._node, self._shelf, self._origin, self._rows = node, shelf, origin, rows
        node.staging_bytes += len(rows) * shelf.page_bytes

    async def copy(self) -> bool:
        """Pages that cannot be read are dropped."""
        node, shelf, table = self._node, self._shelf, self._node.store.table
        (sources, read), (targets, written) = (
            band_in(node, shelf, rows) for rows in (self._origin, self._rows)
        )
        table.checksums[self._rows, written] = table.checksums[self._origin, read]
        copied = await node.pools.copy_on_thread(targets, sources, shelf.page_bytes)
        node.staging_bytes -= len(self._rows) * shelf.page_bytes
        node.room.wake()
        if not copied:
            node.store.drop(self._origin)
        elif node.on_disk(self._origin[:1]).any():
            node.metrics.disk_read_bytes.inc(len(self._rows) * shelf.page_bytes)
        return copied


def band_in(node: NodeContext, shelf: Shelf, rows: Integers) -> tuple[Integers, slice]:
    """Where the bytes that `shelf` is about lie in some rows, and the columns of their checksums."""
    table = node.store.table
    if shelf.band is None or table.shelf[rows[0]].band is not None:
        return table.offset[rows], slice(0, shelf.bands)
    return table.offset[rows] + shelf.spec.band_starts[shelf.band], slice(shelf.band, shelf.band + 1)
