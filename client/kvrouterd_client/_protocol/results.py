"""How an operation ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from kvrouterd_client._protocol.generated import common_pb2, control_pb2


class Status(str, Enum):
    """Why an operation stopped. Equal to its string. Later releases may add values."""

    OK = "ok"
    MISS = "miss"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    FULL = "full"
    CORRUPT = "corrupt"
    INVALID = "invalid"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Result:
    """How many pages an operation handled, and why it stopped."""

    pages: int
    """The leading pages that were loaded, are now held, or can be found."""
    status: Status
    """`ok` if that is all of them, and otherwise why not."""
    detail: str = ""
    """The cause in words, for logs. Its wording may change."""


@dataclass(frozen=True, kw_only=True)
class LookupResult(Result):
    """What a lookup found."""

    prefixes: Sequence[int] = ()
    """Every length, in pages, that is usable in all groups, ascending. `pages` is the last, or 0."""
    present: Sequence[bool] = ()
    """For each page, whether every group and shard of it exists, also after a gap. Empty with no answer."""


@dataclass(frozen=True, kw_only=True)
class TakeResult(Result):
    """What a take received. The rest is set only if `status` is `ok`."""

    tokens: int = 0
    """The valid length, which may end inside the last page."""
    position: int = 0
    """Where decoding resumes."""
    metadata: bytes = b""


@dataclass(frozen=True, kw_only=True)
class ControlResult(Result):
    """What a control call did. `pages` counts every page that the call was done for, leading or not."""

    unreached: tuple[str, ...] = ()
    """The addresses of nodes that were needed and did not answer."""


WIRE_STATUS: dict[Status, common_pb2.Status] = {
    status: getattr(common_pb2, f"STATUS_{status.name}") for status in Status
}
_STATUS_BY_WIRE: dict[int, Status] = {wire: status for status, wire in WIRE_STATUS.items()}


def status_from_wire(wire: int) -> Status:
    return _STATUS_BY_WIRE.get(wire, Status.UNAVAILABLE)


def from_outcome(outcome: control_pb2.Outcome) -> ControlResult:
    status = status_from_wire(outcome.status)
    return ControlResult(
        pages=outcome.pages, status=status, detail=outcome.detail, unreached=tuple(outcome.unreached)
    )
