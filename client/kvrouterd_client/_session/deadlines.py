"""Enforces deadlines in the client, so that they hold even when the node is frozen."""

import math
import threading
import time
from collections.abc import Callable


class Deadlines:
    """Runs callbacks when they are due, on a thread that sleeps for good when none is."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._due_s: dict[Callable[[], None], float] = {}
        self._wake_at_s = math.inf
        self._closed = False
        threading.Thread(target=self._run, name="kvrouterd-deadlines", daemon=True).start()

    def add(self, due_s: float, expire: Callable[[], None]) -> None:
        with self._lock:
            self._due_s[expire] = due_s
            # Most deadlines are later than the one being slept on, and cost no wake-up.
            if due_s < self._wake_at_s:
                self._wake_at_s = due_s
                self._changed.notify()

    def discard(self, expire: Callable[[], None]) -> None:
        with self._lock:
            self._due_s.pop(expire, None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while self._expire_next():
            pass

    def _expire_next(self) -> bool:
        with self._lock:
            while not self._closed and (wait_s := self._wake_at_s - time.monotonic()) > 0:
                self._changed.wait(None if wait_s == math.inf else wait_s)
            now_s = time.monotonic()
            expired = [expire for expire, due_s in self._due_s.items() if due_s <= now_s]
            for expire in expired:
                del self._due_s[expire]
            self._wake_at_s = min(self._due_s.values(), default=math.inf)
        for expire in expired:
            expire()
        return not self._closed
