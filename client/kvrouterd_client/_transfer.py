"""The caller's handle on an operation in progress."""

import asyncio
from collections.abc import Generator
from typing import Any

from kvrouterd_client._loading import Loading
from kvrouterd_client._operation import Operation
from kvrouterd_client._results import Result, Status


class Transfer:
    """Block on it, poll it or await it, from any thread. Leave its slots alone until it is done."""

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def done(self) -> bool:
        return self._operation.future.done()

    def result(self) -> Result:
        """Waits for the end, which comes by the operation's timeout. A cache failure never raises."""
        return self._operation.future.result()

    def cancel(self) -> None:
        """Asks for an early end, without waiting for it."""
        self._operation.stop(Status.CANCELLED, "cancelled by the caller")

    def __await__(self) -> Generator[Any, None, Result]:
        try:
            return (yield from asyncio.wrap_future(self._operation.future).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise


class Load(Transfer):
    _operation: Loading

    def wait_layer(self, layer: int) -> int:
        """Waits for a layer, and returns the leading pages that are valid in it and all before it.

        Fewer than were asked for means that the load has fallen short. Later layers may have fewer still.
        """
        return self._operation.wait_layer(layer)
