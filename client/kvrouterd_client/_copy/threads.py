"""How many threads a copy may use."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from pathlib import Path

MAX_THREADS = 8
# The least that is worth starting a thread for.
MIN_THREAD_BYTES = 4 << 20


def threads_for(size_bytes: int, is_node_busy: bool = False) -> int:
    """One core cannot fill a fast link. A node that is receiving needs a core itself."""
    if size_bytes < 2 * MIN_THREAD_BYTES:
        return 1
    cores = min(len(os.sched_getaffinity(0)), quota_cores())
    return max(1, int(min(MAX_THREADS, size_bytes // MIN_THREAD_BYTES, cores - is_node_busy)))


@cache
def quota_cores(root: Path = Path("/")) -> float:
    """The lowest CPU quota of this process's cgroup and its parents. Going past it would stall the engine."""
    quotas = [math.inf]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 1 has a mount for each controller, and version 2 names none.
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = Path(name.lstrip("/"))
            quotas += [_quota_in(mount / folder, files) for folder in (group, *group.parents)]
    return min(quotas)


def side_by_side(jobs: Sequence[Callable[[], int]]) -> list[int]:
    """Runs each job on a thread, the first on this one. All have ended when it returns or raises.

    An executor would refuse work once the main thread has ended.
    """
    futures: list[Future[int]] = [Future() for _ in jobs]

    def run(index: int) -> None:
        try:
            futures[index].set_result(jobs[index]())
        except Exception as error:
            futures[index].set_exception(error)

    for index in range(1, len(jobs)):
        try:
            threading.Thread(target=run, args=(index,), name="kvrouterd-copy", daemon=True).start()
        except RuntimeError:  # The process may have no more threads.
            run(index)
    run(0)
    wait(futures)
    return [future.result() for future in futures]


def _quota_in(folder: Path, files: Sequence[str]) -> float:
    try:
        quota_us, period_us = " ".join((folder / name).read_text() for name in files).split()
    except OSError:  # A container does not see the groups above its own.
        return math.inf
    return math.inf if quota_us in ("max", "-1") else int(quota_us) / int(period_us)
