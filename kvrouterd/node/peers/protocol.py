"""What the two ends of a link between nodes share."""

import asyncio
import logging
from collections.abc import Callable

from kvrouterd.serving.streams import StreamError
from kvrouterd.transport.interface import TransportError
from kvrouterd.transport.worker import Endpoint, Worker
from kvrouterd_client._protocol.generated import peer_pb2

log = logging.getLogger(__name__)

# A link with work in flight and no progress for this long is closed. UCX never notices a frozen peer.
STALL_S = 2.0
# A timer that is this late shows that the event loop was not running.
_PAUSE_S = 0.5
# The most that one pull may ask for, unless a single page is larger.
MAX_PULL_BYTES = 64 << 20
MAX_PULL_PAGES = 4096


def frame_buffer(pages: int) -> memoryview:
    """Room for the largest Pull or Pulled of that many pages."""
    return memoryview(bytearray(256 + 40 * pages))


def connect(worker: Worker, theirs: peer_pb2.Greeting) -> Endpoint:
    try:
        return worker.connect(theirs.ucx_address)
    except TransportError as error:
        raise ValueError(str(error)) from None


class Watchdog:
    """Counts a link's work in flight, and sleeps while there is none."""

    def __init__(self, stall_s: float, progressed_at_s: Callable[[], float]) -> None:
        self.in_flight = 0
        self._stall_s = stall_s
        self._progressed_at_s = progressed_at_s
        self._loop = asyncio.get_running_loop()
        self._busy = asyncio.Event()
        self._busy_since_s = 0.0

    @property
    def quiet_s(self) -> float:
        """How long work has been in flight without progress."""
        return self._loop.time() - max(self._busy_since_s, self._progressed_at_s()) if self.in_flight else 0

    def began(self) -> None:
        if not self.in_flight:
            self._busy_since_s = self._loop.time()
            self._busy.set()
        self.in_flight += 1

    def ended(self) -> None:
        self.in_flight -= 1
        if not self.in_flight:
            self._busy.clear()

    async def watch(self) -> None:
        excused_progress_s = None
        while (quiet_s := self.quiet_s) < self._stall_s:
            due_s = self._loop.time() + self._stall_s - quiet_s
            await asyncio.sleep(self._stall_s - quiet_s)
            # The peer is not to blame for a silence in which this end was not listening. That counts once.
            if self.in_flight and (late_s := self._loop.time() - due_s) > _PAUSE_S:
                log.warning(
                    "this node was frozen or overloaded for at least %.1f s during a transfer", late_s
                )
                if excused_progress_s != self._progressed_at_s():
                    excused_progress_s = self._progressed_at_s()
                    self._busy_since_s = max(self._busy_since_s, self._loop.time() - self._stall_s / 2)
            await self._busy.wait()
        raise StreamError(f"no progress for {self._stall_s:g} s")
