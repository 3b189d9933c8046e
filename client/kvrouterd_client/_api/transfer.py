"""The caller's handle on an operation in progress."""

import asyncio
from collections.abc import Generator
from typing import Any, Generic

from kvrouterd_client._operations.claim import ClaimOperation
from kvrouterd_client._operations.load import LoadOperation
from kvrouterd_client._operations.operation import Operation, Outcome
from kvrouterd_client._operations.store import StoreOperation
from kvrouterd_client._protocol.arguments import seconds
from kvrouterd_client._protocol.results import Result, Status


class Transfer(Generic[Outcome]):
    """An operation in progress.

    Block on it, poll it or await it, from any thread. Leave its slots alone until it is done.
    """

    def __init__(self, operation: Operation[Outcome]) -> None:
        self._operation = operation
        operation.start()

    def done(self) -> bool:
        return self._operation.future.is_set

    def result(self) -> Outcome:
        """Waits for the end, which comes by the operation's timeout. A cache failure never raises."""
        return self._operation.future.result()

    def cancel(self) -> None:
        """Asks for an early end, without waiting for it."""
        self._operation.stop(Status.CANCELLED, "cancelled by the caller")

    def __await__(self) -> Generator[Any, None, Outcome]:
        try:
            return (yield from self._operation.future.await_result().__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise


class Load(Transfer[Result]):
    """A load in progress."""

    _operation: LoadOperation

    def wait_layer(self, layer: int) -> int:
        """Waits for a layer, and returns the leading pages that are valid in it and all before it.

        Fewer than were asked for means that the load has fallen short. Later layers may have fewer still.
        """
        return self._operation.wait_layer(layer)

    def released(self, timeout: float = 0.0) -> bool:
        """Whether nothing can write the slots any more. It waits for that up to `timeout` seconds.

        It is the same as `done`, except after a direct delivery that fell short. Poll it then.
        """
        return self._operation.released(seconds("timeout", timeout))


class Store(Transfer[Result]):
    """A store in progress."""

    _operation: StoreOperation

    def layer_ready(self, layer: int) -> None:
        """For a layer-wise store: this layer and all before it are final. It does not block."""
        self._operation.layer_ready(layer)


class Claim(Transfer[Result]):
    """A claim in progress. Its result counts the leading pages that are here, checked and held."""

    _operation: ClaimOperation

    def view(self, page: int, layer: int) -> Any:
        """One layer of one page, in place: the layer's tensors as registered, without their slot axis.

        It waits for the result. Never write to them, and trust what was read only if `release` returns True.
        """
        return self._operation.view(page, layer)

    def release(self) -> bool:
        """Lets the pages go. Returns whether they were held until now."""
        return self._operation.release()

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
