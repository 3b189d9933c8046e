"""What every kernel is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from kvrouterd_client._protocol import kernel
from kvrouterd_client._protocol.wire import Bytes, Digests, Integers

# A band in page order: tensors [slot, ...], and the sizes of gaps that belong to other ranks.
BandParts: TypeAlias = tuple[Any, ...]


class Direction(Enum):
    """Whether pages go to the engine or come from it."""

    LOAD = "load"
    STORE = "store"


class Action(IntEnum):
    """What a kernel does with each page, beside hashing it."""

    HASH = kernel.HASH
    SCATTER = kernel.SCATTER
    GATHER = kernel.GATHER


class Pages(NamedTuple):
    """Pages in one pool, and their slots."""

    # A numpy array of bytes, or a torch tensor for a GPU pool.
    memory: Any
    # Where each page's first band of the job starts.
    offsets: Integers
    slots: Integers
    is_pinned: bool = False

    def cut(self, start: int, stop: int) -> "Pages":
        return Pages(self.memory, self.offsets[start:stop], self.slots[start:stop], self.is_pinned)


def new_stop_flag() -> Bytes:
    """A flag that native code can read without the GIL."""
    return np.zeros(1, np.uint8)


@dataclass(eq=False, slots=True)
class Job:
    """What to do with each page."""

    direction: Direction
    bands: range
    # If true, the pages are only hashed where they lie.
    in_place: bool = False
    # If false, a kernel may skip the hash, and its digests mean nothing.
    wants_digests: bool = True
    threads: int = 1
    # Once it is set, the kernel returns the pages that it has done.
    stop: Bytes = field(default_factory=new_stop_flag)
    # For each device, the point in the engine's work from which the slots may be used.
    engine_events: Mapping[Any, Any] = field(default_factory=dict)

    @property
    def action(self) -> Action:
        if self.in_place:
            return Action.HASH
        return Action.SCATTER if self.direction is Direction.LOAD else Action.GATHER


class Kernel(Protocol):
    """One way to hash and copy pages."""

    name: str

    def run(self, job: Job, pages: Pages) -> Digests:
        """Returns a row for each leading page that it did, with each band's digest.

        A page is copied whether or not it is intact. Nothing is written after the return.
        """
