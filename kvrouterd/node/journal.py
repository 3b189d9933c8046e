"""Changes to the store that the router has yet to hear of."""

import asyncio
from collections import deque
from collections.abc import Sequence
from weakref import WeakSet

from kvrouterd.store.shelf import Shelf
from kvrouterd_client._proto import common_pb2, router_pb2
from kvrouterd_client._wire import pack

MAX_PENDING_PAGES = 1 << 20
REPORT_PAGES = 8192


class Journal:
    """Records only between `open` and `close`. A new stream starts from a snapshot, so nothing is lost."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.is_open = False
        self.pending_pages = 0
        self._entries: deque[tuple[Shelf, Sequence[bytes], bool]] = deque()
        self._named: WeakSet[Shelf] = WeakSet()

    def open(self) -> None:
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        self._entries.clear()
        self._named.clear()
        self.pending_pages = 0

    def record(self, shelf: Shelf, hashes: Sequence[bytes], held: bool) -> None:
        if not self.is_open:
            return
        self._entries.append((shelf, hashes, held))
        self.pending_pages += len(hashes)
        if self.pending_pages > MAX_PENDING_PAGES:
            self.close()
        self.changed.set()

    def take(self, sequence: int) -> router_pb2.InventoryRequest:
        """The oldest changes, about one message's worth."""
        report, pages = router_pb2.InventoryRequest(sequence=sequence), 0
        while self._entries and pages < REPORT_PAGES:
            shelf, hashes, held = self._entries.popleft()
            if shelf not in self._named:
                self._named.add(shelf)
                report.namespaces.add(fields=shelf.spec.identity)
            change = report.changes.add(shard=shelf.spec.shard.to_message(), tier=common_pb2.TIER_HOST)
            setattr(change, "added" if held else "removed", pack(shelf.spec.router_keys(hashes)))
            pages += len(hashes)
        self.pending_pages -= pages
        if not self._entries:
            self.changed.clear()
        return report
