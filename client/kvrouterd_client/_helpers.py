"""Threads that share the checking and copying of a large chunk, since one core cannot fill a fast link."""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

Answer = TypeVar("Answer")

MAX_HELPERS = 3


class Helpers:
    """They start at the first need. They are no executor, which refuses work after the main thread's end."""

    def __init__(self) -> None:
        self.count = min(MAX_HELPERS, len(os.sched_getaffinity(0)) - 1)
        self._started = 0
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self, jobs: Sequence[Callable[[], Answer]]) -> list[Answer]:
        """Does the first itself. All have ended when it returns or raises. One thread calls it."""
        try:
            while self._started < len(jobs) - 1:
                threading.Thread(target=self._work, name="kvrouterd-copy", daemon=True).start()
                self._started += 1
        except RuntimeError:  # The process may have no more threads.
            self.count = self._started
            return [job() for job in jobs]
        others = list(map(self._submit, jobs[1:]))
        try:
            first = jobs[0]()
        finally:
            wait(others)
        return [first, *(each.result() for each in others)]

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)

    def _submit(self, job: Callable[[], Answer]) -> Future[Answer]:
        def run() -> None:
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        future: Future[Answer] = Future()
        self._jobs.put(run)
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It would keep its client, and the pool, alive.
