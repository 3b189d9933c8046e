"""Consecutive pages that loads hold together: found here, or on their way from an owner."""

from dataclasses import dataclass, field
from typing import Protocol

from kvrouterd.node.owner_link import OwnerLink
from kvrouterd.store.shelf import Shelf
from kvrouterd_client._wire import Integers


class Holder(Protocol):
    """A load, as the fetcher sees it."""

    # Transient pages that were left in the pool because this load has yet to reach them.
    inherited: list[tuple[Shelf, list[bytes]]]

    @property
    def promised_bytes(self) -> int:
        """Free space that it has yet to take, for pages that it will keep."""

    def wake(self) -> None: ...

    def will_need(self, shelf: Shelf, page_hash: bytes) -> bool: ...


@dataclass(eq=False)
class Batch:
    """Owns one claim on each of its rows, until it has landed and its last holder has left."""

    shelf: Shelf
    hashes: list[bytes]
    # Once landed: the leading pages that arrived.
    rows: Integers
    landed: bool
    # Whether the pages were fetched for a load, as opposed to held here beforehand.
    remote: bool
    link: OwnerLink | None = None
    failure: str | None = None
    linger: bool = False
    holders: list[Holder] = field(default_factory=list)
