"""The one place where loads, stores, owners and spills wait for pool space."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from kvrouterd.store.budgets import Region


@dataclass(eq=False, slots=True)
class SpaceRequest:
    """One waiter's place in the queue."""

    region: Region
    # Called whenever space may have come free.
    wake: Callable[[], None]
    # How much it wants a lower tier to free. 0 if it waits for a release.
    size_bytes: int = 0


class SpaceQueue:
    """Wakes its waiters at every release, and tells spillers how much space they want.

    A waiter that found every page claimed is blocked. Blocked waiters take turns in order of arrival, so
    that small pages cannot starve large ones.
    """

    def __init__(self) -> None:
        # For each region that has a tier below it: starts moving pages down.
        self.on_demand: dict[Region, Callable[[], None]] = {}
        self._waiting: dict[SpaceRequest, None] = {}
        self._blocked: dict[SpaceRequest, None] = {}

    @property
    def has_blocked(self) -> bool:
        return bool(self._blocked)

    def is_turn_of(self, request: SpaceRequest) -> bool:
        """True if this waiter is the first that is blocked, or none is."""
        return next(iter(self._blocked), request) is request

    def wanted_bytes(self, region: Region) -> int:
        return sum(each.size_bytes for each in self._waiting if each.region is region)

    def join(self, request: SpaceRequest, is_blocked: bool = False) -> None:
        """A waiter that joins again keeps its turn."""
        self._waiting[request] = None
        if is_blocked:
            self._blocked[request] = None
        elif request.region in self.on_demand:
            self.on_demand[request.region]()

    def leave(self, request: SpaceRequest) -> None:
        self._waiting.pop(request, None)
        if request in self._blocked:
            del self._blocked[request]
            self.wake()

    def wake(self) -> None:
        for request in self._waiting:
            request.wake()

    def wake_for_spill(self) -> None:
        """Leaves blocked waiters asleep, since each one's retry would start the spiller again."""
        for request in self._waiting:
            if request.size_bytes:
                request.wake()

    async def wait(
        self, region: Region, size_bytes: int, is_ready: Callable[[], bool], give_up_at_s: Callable[[], float]
    ) -> bool:
        """Stays in the queue until `is_ready`. Returns False if the event loop's clock ran out first."""
        woken = asyncio.Event()
        request = SpaceRequest(region, woken.set, size_bytes)
        self.join(request)
        try:
            while not is_ready():
                if give_up_at_s() <= asyncio.get_running_loop().time():
                    return False
                woken.clear()
                # Not wait_for, which on Python 3.11 can swallow a cancellation.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(give_up_at_s() + 0.001):
                        await woken.wait()
            return True
        finally:
            self.leave(request)
