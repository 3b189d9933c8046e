"""Consecutive pages that loads hold together: found here, or on their way from an owner."""

from dataclasses import dataclass, field

from kvrouterd.node.holder import Holder
from kvrouterd.node.owner_link import OwnerLink
from kvrouterd.store.shelf import Shelf
from kvrouterd_client._wire import Integers


@dataclass(eq=False, slots=True)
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
    # The owner sent fewer pages than it has.
    may_have_more: bool = False
    linger: bool = False
    # The pool that it is landing in.
    pool: int = 0
    # The rows are an engine's slots. They are never sealed, and no other load shares them.
    in_place: bool = False
    # If the rows are private copies of pages on this node: those pages, on which it has a claim too.
    origin: Integers | None = None
    holders: list[Holder] = field(default_factory=list)
