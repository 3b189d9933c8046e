"""A load, as the rest of the node sees it."""

from typing import Protocol

from kvrouterd.store.shelf import Shelf


class Holder(Protocol):
    # It asks for no more pages, though it may still hold some.
    is_over: bool
    # Transient pages that were left in the pool because this load has yet to reach them.
    inherited: list[tuple[Shelf, list[bytes]]]

    @property
    def promised_bytes(self) -> int:
        """Free space that it has yet to take, for pages that it will keep."""

    def advance(self) -> None:
        """Not to be called from within itself."""

    def wake(self) -> None:
        """Has it advance on the next turn of the event loop."""

    def will_need(self, shelf: Shelf, page_hash: bytes) -> bool: ...
