"""What a link needs of a transport."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from google.protobuf.message import Message

from kvrouterd_client._protocol.wire import Bytes

Buffer: TypeAlias = Bytes | memoryview
# Called once the transport has finished with every buffer of a batch, with the first error, if any.
Completion = Callable[[str | None], None]


class Gathered(NamedTuple):
    """One message that lies in several runs, for an endpoint that `gathers`."""

    runs: Sequence[Bytes]

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes for run in self.runs)


class TransportError(Exception):
    """A link cannot be opened, or cannot go on. The message names the cause."""


class Endpoint(Protocol):
    """One end of a link. It moves batches of messages, and never calls a completion from within a method.

    Both ends post their batches in the same order, with equal tags and equally many buffers. A message may
    be shorter than the buffer that receives it.
    """

    # Such as `tcp` or, from UCX, `rc_mlx5/mlx5_0:1`.
    transports: str
    # When it was opened, and when the peer last showed that it is alive, on the event loop's clock.
    opened_at_s: float
    progressed_at_s: float
    # Whether it can send from a GPU's memory.
    sends_from_devices: bool
    # Whether it can send a `Gathered` message.
    gathers: bool

    def send(
        self,
        buffers: Sequence[Buffer | Gathered],
        first_tag: int,
        on_done: Completion,
        is_progress: bool = True,
    ) -> None: ...

    def receive(
        self, buffers: Sequence[Buffer], first_tag: int, on_done: Completion, is_standing: bool = False
    ) -> None:
        """A standing receive is one that may wait for as long as the link is idle."""

    def close(self) -> None:
        """Ends every message in flight. Their completions still say when the buffers are free."""


def frame(message: Message) -> memoryview:
    """The message after its length, since a receive does not say how much of its buffer was filled."""
    body = message.SerializeToString()
    return memoryview(len(body).to_bytes(4, "little") + body)


def unframe(buffer: memoryview) -> bytes:
    return bytes(buffer[4 : 4 + int.from_bytes(buffer[:4], "little")])
