"""Loads that wait for pool space, first come first served, so that small pages cannot starve large ones."""

import asyncio
import contextlib
import time


class RoomQueue:
    def __init__(self) -> None:
        # Each waiter's wake-up, and when it became the first in line.
        self._waiters: dict[asyncio.Event, float | None] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    def is_next(self, waiter: asyncio.Event) -> bool:
        """Whether it may reserve now. That is also so when nobody waits."""
        return next(iter(self._waiters), waiter) is waiter

    def join(self, waiter: asyncio.Event) -> None:
        """From now on, a release ends its next `wait`."""
        waiter.clear()
        self._waiters.setdefault(waiter, None)

    def wake(self) -> None:
        for waiter in self._waiters:
            waiter.set()

    async def wait(self, waiter: asyncio.Event, patience_s: float) -> bool:
        """Returns whether to try again. False after `patience_s` with no release, or first in line."""
        first_since_s = self._waiters[waiter]
        if self.is_next(waiter):
            self._waiters[waiter] = first_since_s = first_since_s or time.monotonic()
            patience_s -= time.monotonic() - first_since_s
        if patience_s > 0:
            # Not wait_for, which on Python 3.11 can swallow a cancellation.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    return await waiter.wait()
        return False

    def leave(self, waiter: asyncio.Event) -> None:
        if waiter in self._waiters:
            del self._waiters[waiter]
            self.wake()
