"""How an operation ended."""

from dataclasses import dataclass
from enum import Enum

from kvrouterd_client._proto import common_pb2


class Status(str, Enum):
    """Why an operation stopped. Equal to its string. Later releases may add values."""

    OK = "ok"
    MISS = "miss"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    UNAVAILABLE = "unavailable"
    FULL = "full"
    CORRUPT = "corrupt"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Result:
    pages: int
    """The leading pages that were loaded, are now held, or can be found."""
    status: Status
    """`ok` if that is all of them, and otherwise why not."""
    detail: str = ""
    """The cause in words, for logs. Its wording may change."""


WIRE_STATUS: dict[Status, common_pb2.Status] = {
    status: getattr(common_pb2, f"STATUS_{status.name}") for status in Status
}
_STATUS_BY_WIRE = {wire: status for status, wire in WIRE_STATUS.items()}


def status_from_wire(wire: common_pb2.Status) -> Status:
    return _STATUS_BY_WIRE.get(wire, Status.UNAVAILABLE)
