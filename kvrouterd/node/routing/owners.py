"""Another node as a source of pages."""

from dataclasses import dataclass

from kvrouterd_client._protocol.identity import Shard
from kvrouterd_client._protocol.wire import Flags

# Added to the distance of pages on disk, since any node's memory is nearer.
DISK_STEPS = 3
# The object store is an owner too, behind every node's disk. This is its incarnation.
OBJECT_STORE = (1 << 64) - 1
OBJECT_STORE_STEPS = 2 * DISK_STEPS


@dataclass(eq=False, slots=True)
class Owner:
    """Another node or the object store, and which pages of one request it is said to hold."""

    incarnation: int
    address: str
    shard: Shard
    holds: Flags
    distance: int
    # It has failed some load lately, so it is asked last.
    is_suspect: bool = False
