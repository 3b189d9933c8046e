"""The threads that read a client's signal socket, and run its bulk copies.

The thread that reads an event also runs the copy that the event starts, and another takes over the socket.
Passing the copy on instead would cost a further wait for the GIL: 5 ms or more beside a busy engine.
"""

import contextlib
import os
import select
import threading
from collections import deque
from collections.abc import Callable

from kvrouterd_client._protocol.syscalls import modify_watch

# One for each lane, and one that is always free to read.
_THREADS = 3
_READ_ONCE = select.EPOLLIN | select.EPOLLONESHOT


class Lane:
    """Runs jobs one at a time, in order, on any of the workers."""

    def __init__(self, schedule: Callable[["Lane"], None]) -> None:
        self._schedule = schedule
        # The first one is running, or about to. It stays here until it ends.
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._jobs)

    def put(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.append(job)
            was_idle = len(self._jobs) == 1
        if was_idle:
            self._schedule(self)

    def drain(self) -> None:
        while True:
            self._jobs[0]()
            with self._lock:
                finished = self._jobs.popleft()
                is_idle = not self._jobs
            del finished  # It may be all that keeps a client open.
            if is_idle:
                return


class Workers:
    """Three threads that wait on one epoll, for a socket to read or a lane to run."""

    def __init__(self) -> None:
        # Loads and stores have a lane each, so that neither holds up the other, lookups or small loads.
        self.loads = Lane(self._schedule)
        self.stores = Lane(self._schedule)
        self._poll = select.epoll()
        # It counts the lanes in `_ready`.
        self._doorbell = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll.register(self._doorbell, select.EPOLLIN)
        self._ready: deque[Lane] = deque()
        self._readers: dict[int, Callable[[], bool]] = {}
        # For each thread that is reading: the lane that it will run next, if any.
        self._next_lanes: dict[int, Lane | None] = {}
        self._lock = threading.RLock()
        self._is_closed = False
        self._running = _THREADS
        for _ in range(_THREADS):
            threading.Thread(target=self._work, name="kvrouterd-worker", daemon=True).start()

    def watch(self, descriptor: int, read: Callable[[], bool]) -> None:
        """Calls `read` whenever the descriptor is readable, until that returns False."""
        with self._lock:
            if not self._is_closed:
                self._readers[descriptor] = read
                self._poll.register(descriptor, _READ_ONCE)

    def unwatch(self, descriptor: int) -> None:
        """Call it before closing the descriptor."""
        with self._lock:
            if self._readers.pop(descriptor, None) and not self._is_closed:
                self._poll.unregister(descriptor)

    def close(self) -> None:
        """Jobs that have not started may never run."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                os.eventfd_write(self._doorbell, _THREADS)

    def _schedule(self, lane: Lane) -> None:
        thread = threading.get_ident()
        if thread in self._next_lanes and self._next_lanes[thread] is None:
            self._next_lanes[thread] = lane
            return
        with self._lock:
            if not self._is_closed:
                self._ready.append(lane)
                os.eventfd_write(self._doorbell, 1)

    def _work(self) -> None:
        while not self._is_closed:
            for descriptor, _ in self._poll.poll(maxevents=1):
                lane = self._answer_doorbell() if descriptor == self._doorbell else self._read(descriptor)
                if lane is not None:
                    lane.drain()
        with self._lock:
            self._running -= 1
            if not self._running:
                self._poll.close()
                os.close(self._doorbell)

    def _answer_doorbell(self) -> Lane | None:
        # Another thread may have answered first. After a close it stays readable, and so wakes them all.
        with self._lock, contextlib.suppress(BlockingIOError):
            if not self._is_closed:
                os.eventfd_read(self._doorbell)
                return self._ready.popleft()
        return None

    def _read(self, descriptor: int) -> Lane | None:
        thread = threading.get_ident()
        self._next_lanes[thread] = None
        if (read := self._readers.get(descriptor)) and read():
            with self._lock:
                if self._readers.get(descriptor) is read:
                    modify_watch(self._poll, descriptor, _READ_ONCE)
        return self._next_lanes.pop(thread)
