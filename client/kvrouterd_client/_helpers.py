"""Threads that copy beside the session's. An executor would refuse work once the main thread has ended."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

Answer = TypeVar("Answer")

MAX_HELPERS = 3


class Crew:
    """Threads that take jobs from one queue."""

    def __init__(self, name: str) -> None:
        self.threads, self._name = 0, name
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def grow_to(self, threads: int) -> None:
        while self.threads < threads:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self.threads += 1

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        for _ in range(self.threads):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It would keep its client, and the pool, alive.


class Helpers(Crew):
    """They share the checking and copying of a large chunk, since one core cannot fill a fast link."""

    def __init__(self) -> None:
        super().__init__("kvrouterd-copy")
        self._cores = len(os.sched_getaffinity(0))

    def width(self, is_node_busy: bool) -> int:
        """How many jobs are worth running at once. A node that is receiving needs a core itself."""
        return min(1 + MAX_HELPERS, self._cores - is_node_busy) or 1

    def run(self, jobs: Sequence[Callable[[], Answer]]) -> list[Answer]:
        """Does the first itself. All have ended when it returns or raises. One thread calls it."""
        try:
            self.grow_to(len(jobs) - 1)
        except RuntimeError:  # The process may have no more threads.
            self._cores = 1 + self.threads
            return [job() for job in jobs]
        others = list(map(self._submit, jobs[1:]))
        try:
            first = jobs[0]()
        finally:
            wait(others)
        return [first, *(each.result() for each in others)]

    def _submit(self, job: Callable[[], Answer]) -> Future[Answer]:
        def run() -> None:
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        future: Future[Answer] = Future()
        self.put(run)
        return future
