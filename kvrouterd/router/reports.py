"""Reads a node's inventory stream, and notices when it falls silent."""

import asyncio
from collections.abc import Callable
from typing import Any

from kvrouterd.serving.streams import StreamError, read
from kvrouterd_client._protocol.generated import router_pb2


class Reports:
    """One task's reader of one stream. It has one timer, since a timeout for each message costs much more."""

    def __init__(self, stream: Any, expiry_s: float, on_silence: Callable[[], None]) -> None:
        self._stream = stream
        self._expiry_s = expiry_s
        self._on_silence = on_silence
        self._loop = asyncio.get_running_loop()
        self._reader = asyncio.current_task()
        # None while the router is busy with a report, which is no silence of the node's.
        self._deadline_s: float | None = None
        self._has_expired = False
        self._timer = self._loop.call_later(expiry_s, self._check)

    async def next(self) -> router_pb2.InventoryRequest:
        self._deadline_s = self._loop.time() + self._expiry_s
        try:
            report: router_pb2.InventoryRequest = await read(self._stream)
            return report
        except asyncio.CancelledError:
            # Unless somebody else has cancelled the task too.
            if self._has_expired and self._reader and not self._reader.uncancel():
                self._on_silence()
                raise StreamError(f"silent for {self._expiry_s:g} s") from None
            raise
        finally:
            self._deadline_s = None

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        left_s = self._expiry_s if self._deadline_s is None else self._deadline_s - self._loop.time()
        if left_s > 0:
            self._timer = self._loop.call_later(max(left_s, 0.001), self._check)
        elif self._reader:
            self._has_expired = True
            self._reader.cancel()
