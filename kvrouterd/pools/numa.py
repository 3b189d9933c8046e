"""Binds a node's threads and memory to one NUMA node, and tells where memory lies."""

import contextlib
import ctypes
import os
import platform
import re
from collections import Counter
from pathlib import Path

from kvrouterd.errors import StartupError
from kvrouterd_client._protocol import pool_file
from kvrouterd_client._protocol.wire import Bytes

_NODES = Path("/sys/devices/system/node")
# The C library has no wrapper for it.
_MBIND_BY_MACHINE = {"x86_64": 237, "aarch64": 235}
_MPOL_BIND = 2
_MPOL_MF_MOVE = 2
# A NUMA node with less of a pool than this does not count as holding it.
_NOTABLE_SHARE = 0.1


def usable_cpus(numa_node: int, pool_bytes: int) -> set[int]:
    """The NUMA node's CPUs that this process may use. Raises StartupError if it cannot be bound there."""
    folder = _NODES / f"node{numa_node}"
    if not folder.exists():
        known = ", ".join(map(str, all_numa_nodes())) or "none"
        raise StartupError(f"--numa-node {numa_node}: there is no such NUMA node: this machine has {known}")
    cpus = {int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} & os.sched_getaffinity(0)
    if not cpus:
        raise StartupError(f"--numa-node {numa_node}: this process may use none of its CPUs")
    # Bound memory that runs out calls the OOM killer, however much the other NUMA nodes have free.
    memory_bytes = int(re.findall(r"MemTotal: +(\d+)", (folder / "meminfo").read_text())[0]) << 10
    if memory_bytes <= pool_bytes:
        raise StartupError(
            f"--numa-node {numa_node}: it has {memory_bytes} bytes, and the host pool needs {pool_bytes}"
        )
    return cpus


def bind_threads(cpus: set[int]) -> None:
    """Imports have started threads already. Later ones inherit the binding."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def bind_memory(memory: Bytes, numa_node: int, filled_bytes: int) -> None:
    """New pages of the mapping go to the NUMA node. Old ones move, unless another process has them mapped."""
    # The kernel moves only the pages that are in this process's page tables.
    if filled_bytes:
        pool_file.populate(memory[:filled_bytes])
    mask = (ctypes.c_uint64 * (numa_node // 64 + 1))()
    mask[-1] = 1 << numa_node % 64
    # The kernel reads one bit fewer than it is told to.
    mask_bits = 64 * len(mask) + 1
    call = _MBIND_BY_MACHINE[platform.machine()]
    words = (
        call,
        memory.ctypes.data,
        len(memory),
        _MPOL_BIND,
        ctypes.addressof(mask),
        mask_bits,
        _MPOL_MF_MOVE,
    )
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_ulong, words)):
        raise StartupError(
            f"--numa-node {numa_node}: cannot bind the host pool ({os.strerror(ctypes.get_errno())}): "
            "a container needs that node in its cpuset, and mbind allowed (Docker: --cap-add SYS_NICE)"
        )


def numa_nodes_of(memory: Bytes) -> list[int]:
    """Those that hold the mapping which `memory` lies in. It walks every page table, so ask once."""
    if len(known := all_numa_nodes()) < 2:
        return known
    lines = Path("/proc/self/numa_maps").read_text(errors="replace").splitlines()
    mapping = [line for line in lines if int(line.partition(" ")[0], 16) <= memory.ctypes.data][-1]
    pages = Counter({int(node): int(count) for node, count in re.findall(r" N(\d+)=(\d+)", mapping)})
    return sorted(node for node, count in pages.items() if count >= _NOTABLE_SHARE * pages.total())


def all_numa_nodes() -> list[int]:
    return sorted(int(folder.name[4:]) for folder in _NODES.glob("node[0-9]*"))
