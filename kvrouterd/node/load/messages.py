"""What a load's state machine is told, and what it asks for."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from kvrouterd.node.routing.owners import Owner
from kvrouterd_client._protocol.generated import common_pb2


@dataclass(eq=False, slots=True)
class Piece:
    """Consecutive pages of a load, or one band of them, that reach the receiver together."""

    band: int
    first_page: int
    pages: int


class Obstacle(Enum):
    """Why no piece could be acquired."""

    # The page is not here or on its way, and no owner was named.
    NO_SOURCE = auto()
    # Space can be had only by evicting pages that could move to a lower tier.
    SPILLING = auto()
    # All space is claimed, or an earlier load waits for it.
    POOL_FULL = auto()
    # An abandoned transfer may still write the load's slots.
    SLOTS_BUSY = auto()


class Shortfall(Enum):
    """What an owner has said about the first page that it did not send."""

    LACKS = auto()
    BUSY = auto()
    FAILED = auto()


@dataclass(slots=True)
class Acquired:
    """Event: answers Acquire. The piece's pages are claimed, and `Landed` follows."""

    piece: Piece


@dataclass(slots=True)
class Refused:
    """Event: answers Acquire."""

    obstacle: Obstacle
    # With POOL_FULL: the cause in words, whether no other load is ahead, and whether waiting could help.
    cause: str = ""
    is_first: bool = False
    could_fit: bool = True


@dataclass(slots=True)
class Landed:
    """Event: a piece's leading pages are ready to read."""

    piece: Piece
    pages: int
    # Without one, pages that did not come may simply be asked for again.
    shortfall: Shortfall | None = None
    owner: int = 0
    cause: str = ""


@dataclass(slots=True)
class OwnerSilent:
    """Event: a piece's link has made no progress for a while, or has failed but not yet let go."""

    piece: Piece
    owner: int
    address: str
    silent_s: float
    failure: str | None


@dataclass(slots=True)
class OwnersFound:
    """Event: answers Locate, or gives a guess before that."""

    owners: list[Owner]
    # True for a guess or a hint's source, since the router may know others.
    is_partial: bool
    # Why the router did not answer, and why pages that exist cannot be used.
    failure: str = ""
    difference: str = ""


@dataclass(slots=True)
class SpaceChanged:
    """Event: space or slots may have come free."""

    is_spilling: bool


@dataclass(slots=True)
class Tick:
    """Event: time has passed. The first one starts the load."""


@dataclass(slots=True)
class Sent:
    """Event: a receiver that confirms its pieces has passed on the oldest."""


@dataclass(slots=True)
class Released:
    """Event: the receiver has finished with its oldest piece."""


@dataclass(slots=True)
class FoundCorrupt:
    """Event: a receiver that confirms its pieces could not pass this page on."""

    page: int


@dataclass(slots=True)
class Closed:
    """Event: the receiver is gone, or has outstayed its deadline."""

    has_lapsed: bool = False


@dataclass(slots=True)
class Acquire:
    """Instruction: claim or start to fetch a piece. The answer must be the very next event."""

    band: int
    first_page: int
    end_page: int
    owner: Owner | None
    # True once the load has waited long enough for a lower tier.
    may_evict: bool


@dataclass(slots=True)
class Locate:
    """Instruction: find the owners of the load's pages."""


@dataclass(slots=True)
class WaitForSpace:
    """Instruction: join the space queue, until a piece is acquired or the load stops."""

    is_blocked: bool


@dataclass(slots=True)
class Deliver:
    """Instruction: hand a piece to the receiver."""

    piece: Piece


@dataclass(slots=True)
class Drop:
    """Instruction: end the load's claim on a piece."""

    piece: Piece


@dataclass(slots=True)
class GiveUp:
    """Instruction: treat a piece's owner as failed."""

    piece: Piece


@dataclass(slots=True)
class Stop:
    """Instruction: no more pieces will be acquired, so stop locating and waiting."""


@dataclass(slots=True)
class End:
    """Instruction: tell the receiver how the load ended. It comes at most once."""

    status: common_pb2.Status
    pages: int
    detail: str


Event: TypeAlias = (
    Acquired | Refused | Landed | OwnerSilent | OwnersFound | SpaceChanged | Tick | Sent | Released
    | FoundCorrupt | Closed
)  # fmt: skip
Instruction: TypeAlias = Acquire | Locate | WaitForSpace | Deliver | Drop | GiveUp | Stop | End
