"""An operation's result. It costs the engine's thread a fraction of what a standard future does."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LightFuture(Generic[Value]):
    """A value that is set once. Any number of threads and tasks may wait for it."""

    _value: Value

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: list[Callable[[], object]] = []

    def set(self, value: Value) -> None:
        self._value = value
        # A waiter adds its waker and then reads this, so one of the two sides sees the other.
        self.is_set = True
        for wake in self._wakers.copy():
            wake()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Returns whether it is set."""
        if not self.is_set:
            (gate := threading.Lock()).acquire()
            self._wakers.append(wake := gate.release)
            try:
                if not self.is_set:
                    gate.acquire(timeout=-1 if timeout_s is None else max(0, timeout_s))
            finally:
                self._wakers.remove(wake)
        return self.is_set

    def result(self) -> Value:
        self.wait()
        return self._value

    async def await_result(self) -> Value:
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(woken.set)

        self._wakers.append(wake)
        try:
            if not self.is_set:
                await woken.wait()
        finally:
            self._wakers.remove(wake)
        return self._value
