"""Pages that an operator keeps in memory until an expiry."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kvrouterd.store.shelf import Shelf
from kvrouterd.store.store import Store
from kvrouterd_client._protocol.wire import Flags, Integers

# The part of the host pool's size that pins may take together, so that the cache goes on working.
MAX_SHARE = 0.5


@dataclass(eq=False)
class Pin:
    """The pages of one pin call, which expire together."""

    shelf: Shelf
    # In the order of the prompt.
    rows: dict[int, None]
    expires_unix_s: float
    timer: asyncio.TimerHandle | None = None


class Pins:
    """The pinned pages, with one standing claim on each. The rows of one call are of one shelf."""

    def __init__(self, store: Store, release: Callable[[Integers], None]) -> None:
        self.size_bytes = 0
        # Called after each change.
        self.on_change: Callable[[], None] = lambda: None
        self._store = store
        self._release = release
        self._pin_by_row: dict[int, Pin] = {}
        self._pins: dict[Pin, None] = {}

    def listed(self) -> list[Pin]:
        return sorted(self._pins, key=lambda pin: pin.expires_unix_s)

    def hashes(self, pin: Pin) -> list[bytes]:
        return list(self._store.table.page_hash[list(pin.rows)])

    def __len__(self) -> int:
        return len(self._pin_by_row)

    def add(self, rows: Integers, ttl_s: float, spare_pages: int) -> int:
        """Claims at most `spare_pages` more. Returns how many leading rows there was room for."""
        store = self._store
        rows = rows[np.cumsum(store.table.claims[rows] == 0) <= spare_pages]
        if not len(rows):
            return 0
        store.claim(rows)
        self.remove(rows)
        page_bytes = store.table.shelf[rows[0]].page_bytes
        room_pages = (int(MAX_SHARE * store.host.capacity_bytes) - self.size_bytes) // page_bytes
        self._release(rows[room_pages:])
        if len(rows := rows[:room_pages]):
            store.stand(rows)
            self.size_bytes += len(rows) * page_bytes
            pin = Pin(store.table.shelf[rows[0]], dict.fromkeys(rows.tolist()), time.time() + ttl_s)
            pin.timer = asyncio.get_running_loop().call_later(
                ttl_s, lambda: self.remove(np.array([*pin.rows]))
            )
            self._pin_by_row.update(dict.fromkeys(pin.rows, pin))
            self._pins[pin] = None
            self.on_change()
        return len(rows)

    def remove(self, rows: Integers) -> Flags:
        """Returns which of the rows were pinned."""
        pins = [self._pin_by_row.pop(row, None) for row in rows.tolist()]
        for row, pin in zip(rows.tolist(), pins, strict=True):
            if pin:
                del pin.rows[row]
                if pin.timer and not pin.rows:
                    pin.timer.cancel()
                    del self._pins[pin]
        were_pinned = np.array([pin is not None for pin in pins], np.bool_)
        if len(rows := rows[were_pinned]):
            self.size_bytes -= len(rows) * self._store.table.shelf[rows[0]].page_bytes
            self._store.unstand(rows)
            self._release(rows)
            self.on_change()
        return were_pinned
