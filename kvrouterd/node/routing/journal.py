"""Changes that the routers have yet to hear of."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakSet

from kvrouterd.node.routing.connectors import Connectors
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.wire import pack

MAX_PENDING_PAGES = 1 << 20
REPORT_PAGES = 8192
# Long enough for the routers to hear of any node's change.
ANNOUNCEMENT_S = 0.25


class Journal:
    """One stream's backlog. If it grows too long it is dropped, and the stream must start over."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.overflowed = False
        self._pending_pages = 0
        self._entries: deque[tuple[ShelfSpec, common_pb2.Tier, Sequence[bytes], bool]] = deque()
        self._named: WeakSet[ShelfSpec] = WeakSet()

    def record(self, spec: ShelfSpec, tier: common_pb2.Tier, hashes: Sequence[bytes], held: bool) -> None:
        self._pending_pages += len(hashes)
        self.overflowed |= self._pending_pages > MAX_PENDING_PAGES
        if not self.overflowed:
            for start in range(0, len(hashes), REPORT_PAGES):
                self._entries.append((spec, tier, hashes[start : start + REPORT_PAGES], held))
        self.changed.set()

    def take(self) -> router_pb2.InventoryRequest:
        """The oldest changes, about one message's worth."""
        report = router_pb2.InventoryRequest()
        pages = 0
        while self._entries and pages < REPORT_PAGES:
            spec, tier, hashes, held = self._entries.popleft()
            if spec not in self._named:
                self._named.add(spec)
                report.namespaces.add(fields=spec.identity)
            change = report.changes.add(shard=spec.shard.to_message(), tier=tier)
            setattr(change, "added" if held else "removed", pack(spec.router_keys(hashes)))
            pages += len(hashes)
        self._pending_pages -= pages
        if not self._entries:
            self.changed.clear()
        return report


class Journals:
    """Passes changes to every open stream. A new one starts from a snapshot, so it misses nothing."""

    def __init__(self) -> None:
        self._open: list[Journal] = []
        self._load_by_client: dict[object, float] = {}
        self.connectors = Connectors(self._load_by_client)
        self.connectors.watchers.append(self.wake)

    @property
    def load(self) -> float:
        return sum(self._load_by_client.values())

    def set_load(self, client: object, requests: float) -> None:
        if self._load_by_client.pop(client, 0) != requests:
            self.wake()
        if requests:
            self._load_by_client[client] = requests

    def record(self, spec: ShelfSpec, tier: common_pb2.Tier, hashes: Sequence[bytes], held: bool) -> None:
        for journal in self._open:
            journal.record(spec, tier, hashes, held)

    @contextmanager
    def open(self) -> Iterator[Journal]:
        self._open.append(journal := Journal())
        try:
            yield journal
        finally:
            self._open.remove(journal)

    def wake(self) -> None:
        """Has each stream report now, also if no page has changed."""
        for journal in self._open:
            journal.changed.set()
