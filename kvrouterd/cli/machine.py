"""`doctor`'s checks of this machine."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from kvrouterd.cli.placement import Device, far_pool_problems, name_devices
from kvrouterd.errors import StartupError
from kvrouterd.pools import numa
from kvrouterd.pools.cgroup import memory_limit_bytes
from kvrouterd.pools.folders import unreachable_for_others
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.serving.settings.values import rounded_size
from kvrouterd.transport import memlock
from kvrouterd.transport.rdma import rdma_ports
from kvrouterd.transport.ucx import Transport, is_rdma

_SYSTEM_UCX = (
    "Install UCX from conda-forge or your vendor, put it on the library path, "
    "and set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=1."
)


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warn", "fail"]
    what: str
    fix: str = ""


def check_rdma(settings: NodeSettings, transport: Transport, root: Path) -> Finding:
    level: Literal["warn", "fail"] = "fail" if settings.require_rdma else "warn"
    ports = rdma_ports(root)
    if usable := list(filter(is_rdma, transport.resources)):
        return Finding("rdma", "ok", f"UCX can use {', '.join(usable)}")
    if not ports:
        what = "this machine has no RDMA device, so pages move over TCP"
        return (
            Finding("rdma", level, what, "Load the device's driver, or drop --require-rdma.")
            if settings.require_rdma
            else Finding("rdma", "ok", what)
        )
    listed = ", ".join(f"{port} {state}" for port, state in ports.items())
    if "ACTIVE" not in ports.values():
        return Finding(
            "rdma", level, f"no port is active: {listed}", "Check the cable, the link and the subnet manager."
        )
    if not any(os.access(path, os.R_OK | os.W_OK) for path in root.glob("dev/infiniband/uverbs*")):
        return Finding(
            "rdma",
            level,
            f"{listed}, but /dev/infiniband/uverbs* cannot be opened",
            "Pass the devices into the container, or let this user open them.",
        )
    if not transport.has_infiniband_modules:
        return Finding("rdma", level, f"{listed}, but this UCX has no InfiniBand modules", _SYSTEM_UCX)
    return Finding(
        "rdma",
        level,
        f"{listed}, but UCX does not use it",
        "Check UCX_TLS and UCX_NET_DEVICES. A loopback --listen limits UCX to lo.",
    )


def check_memlock(needed_bytes: int) -> Finding:
    try:
        memlock.check(needed_bytes)
    except memlock.MemlockError as error:
        fix = "Set LimitMEMLOCK=infinity in the unit or the container runtime, or `ulimit -l unlimited`."
        return Finding("memlock", "fail", error.what, fix)
    if not needed_bytes:
        return Finding("memlock", "ok", "UCX uses no RDMA device, and TCP pins nothing")
    return Finding("memlock", "ok", memlock.describe(needed_bytes, memlock.limit_bytes()))


def check_placement(
    settings: NodeSettings, devices: Sequence[Device], running_numa_nodes: Sequence[int]
) -> Iterator[Finding]:
    """The pool is where --numa-node puts it, or else where the running node has it, or else anywhere."""
    names = [name_devices(devices, kind) for kind in ("nic", "gpu")]
    yield Finding("devices", "ok", f"NICs: {names[0] or 'none'}; GPUs: {names[1] or 'none'}")
    pool_numa_nodes = running_numa_nodes or numa.all_numa_nodes()
    if settings.numa_node is not None:
        pool_numa_nodes = [settings.numa_node]
        try:
            numa.usable_cpus(settings.numa_node, settings.host_pool_bytes)
        except StartupError as error:
            yield Finding("numa", "fail", str(error), "Choose another --numa-node, or leave it out.")
            return
    is_known = running_numa_nodes or settings.numa_node is not None
    problems = list(far_pool_problems(pool_numa_nodes, devices, "has" if is_known else "may get"))
    for what, fix in problems:
        yield Finding("numa", "warn", what, fix)
    if not problems:
        yield Finding("numa", "ok", "no NIC or GPU is known to be far from the host pool")


def check_memory(settings: NodeSettings, root: Path) -> Iterator[Finding]:
    needed, folder = settings.host_pool_bytes, settings.state_dir
    nearest = _nearest(folder)
    if unwritable := _unwritable(folder, "host.p*"):
        yield Finding(
            "state-dir",
            "fail",
            f"this user cannot write in {unwritable}",
            "Run as the node's user, or choose another --state-dir.",
        )
        return
    space = os.statvfs(nearest)
    # A pool that is there already is reused or replaced.
    room = space.f_bavail * space.f_frsize + sum(pool.stat().st_size for pool in folder.glob("*.pool"))
    what = f"{folder} has room for {rounded_size(room)}, and the pool needs {rounded_size(needed)}"
    if space.f_blocks and room <= needed:
        yield Finding(
            "state-dir", "fail", what, "Lower --host-pool, or enlarge the tmpfs (Docker: --shm-size)."
        )
    elif (kind := _filesystem(nearest)) not in ("tmpfs", "hugetlbfs"):
        yield Finding(
            "state-dir",
            "warn",
            f"{folder} is on {kind}, so pages are written to disk",
            "Put --state-dir on tmpfs, such as /dev/shm.",
        )
    else:
        yield Finding("state-dir", "ok", what)
    if (limit := memory_limit_bytes(root)) is not None and limit <= needed:
        yield Finding(
            "memory",
            "fail",
            f"the container's limit of {rounded_size(limit)} does not cover the pool",
            "Raise it to the pool's size plus 1GiB.",
        )


def check_folders(settings: NodeSettings) -> Iterator[Finding]:
    for what, fix in unreachable_for_others([settings.state_dir, settings.socket.parent], settings.file_mode):
        yield Finding("file-mode", "warn", what, fix)
    for folder, size_bytes in settings.disk_pool_bytes.items():
        if unwritable := _unwritable(folder, "disk.p*"):
            what = (
                f"this user cannot write the disk pool: {unwritable} is read-only, not its own, or no folder"
            )
            yield Finding("disk-pool", "fail", what, "Run as the node's user, or choose another --disk-pool.")
            continue
        space = os.statvfs(_nearest(folder))
        room = space.f_bavail * space.f_frsize + sum(
            512 * each.stat().st_blocks for each in folder.glob("disk.p*")
        )
        what = (
            f"{folder} has room for {rounded_size(room)}, and the disk pool needs {rounded_size(size_bytes)}"
        )
        if space.f_blocks and room < size_bytes:
            yield Finding(
                "disk-pool", "warn", what, "Lower its size, or free space. A full disk takes no pages."
            )
        else:
            yield Finding("disk-pool", "ok", what)


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def _unwritable(folder: Path, pool_files: str) -> Path | None:
    """What would keep a node from making or opening a pool in `folder`."""
    nearest = _nearest(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return nearest
    files = folder.glob(pool_files)
    return next((each for each in files if not (each.is_file() and os.access(each, os.R_OK | os.W_OK))), None)


def check_gpu(root: Path, wanted: bool) -> Finding:
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        error = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        if count.value:
            return Finding("gpu", "ok", f"CUDA sees {count.value} device(s)")
        cause = f"the CUDA driver finds no device (error {error})"
    except OSError:
        cause = "there is no CUDA driver library"
    if not wanted and not (root / "proc/driver/nvidia").exists():
        return Finding("gpu", "ok", "there is no GPU, and the host pool needs none")
    return Finding(
        "gpu",
        "fail" if wanted else "warn",
        cause,
        "Install the driver, pass the GPU in (Docker: --gpus all), and check CUDA_VISIBLE_DEVICES.",
    )


def _filesystem(path: Path) -> str:
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in mounts}
    return next(
        (kinds[each] for each in (path.resolve(), *path.resolve().parents) if each in kinds), "unknown"
    )
