"""What a link needs of a transport."""

from collections.abc import Sequence
from typing import Protocol

from kvrouterd.transport.worker import Buffer, Completion


class Endpoint(Protocol):
    """One end of a link. It moves batches of messages, and never calls a completion from within a method.

    Both ends post their batches in the same order, with equal tags and equally many buffers. A message may
    be shorter than the buffer that receives it.
    """

    # Such as `tcp` or, from UCX, `rc_mlx5/mlx5_0:1`.
    transports: str
    # When the peer last showed that it is alive, on the event loop's clock.
    progressed_at_s: float
    # Whether it can send from a GPU's memory.
    sends_from_devices: bool

    def send(
        self, buffers: Sequence[Buffer], first_tag: int, on_done: Completion, is_progress: bool = True
    ) -> None: ...

    def receive(
        self, buffers: Sequence[Buffer], first_tag: int, on_done: Completion, is_standing: bool = False
    ) -> None:
        """A standing receive is one that may wait for as long as the link is idle."""

    def close(self) -> None:
        """Ends every message in flight. Their completions still say when the buffers are free."""
