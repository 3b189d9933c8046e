"""Decides how long a fetched page stays when no load keeps it."""

import asyncio
from collections.abc import Callable

from kvrouterd.node.memory.memory import Memory
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._protocol.wire import Integers

# The part of the host pool that such pages may take.
_MAX_SHARE = 0.25
_LINGER_S = 5.0


class TransientPages:
    """Frees the pages that loads fetch and do not keep.

    Such a page stays while another load is about to need it, so that it crosses the wire once.

    A load that says so has its pages linger first, for ranks whose loads have not arrived yet.
    """

    def __init__(self, memory: Memory, is_needed: Callable[[Shelf, bytes], bool]) -> None:
        self._memory = memory
        self._is_needed = is_needed
        self._awaited: list[tuple[Shelf, list[bytes]]] = []

    def release(self, rows: Integers, linger: bool) -> None:
        """Ends a claim on pages of one shelf, and frees the transient ones unless they should stay."""
        store = self._memory.store
        if len(transient := store.transient(rows)):
            shelf = store.table.shelf[rows[0]]
            hashes = store.table.page_hash[transient].tolist()
            if linger and self._has_room:
                asyncio.get_running_loop().call_later(_LINGER_S, self._review, shelf, hashes)
            elif not self._leave_for_a_load(shelf, hashes):
                store.drop(transient[store.table.claims[transient] == 1])
        self._memory.release(rows)

    def on_load_closed(self) -> None:
        awaited = self._awaited
        self._awaited = []
        for shelf, hashes in awaited:
            self._review(shelf, hashes)

    @property
    def _has_room(self) -> bool:
        return self._memory.store.transient_bytes <= _MAX_SHARE * self._memory.host.capacity_bytes

    def _leave_for_a_load(self, shelf: Shelf, hashes: list[bytes]) -> bool:
        stays = self._has_room and (self._is_needed(shelf, hashes[0]) or self._is_needed(shelf, hashes[-1]))
        if stays:
            self._awaited.append((shelf, hashes))
        return stays

    def _review(self, shelf: Shelf, hashes: list[bytes]) -> None:
        store = self._memory.store
        rows = shelf.find(hashes)
        rows = store.transient(rows[rows != ABSENT])
        if len(rows) and not self._leave_for_a_load(shelf, hashes):
            store.drop(rows[store.table.claims[rows] == 0])
