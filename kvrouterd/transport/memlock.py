"""How much memory a node pins for RDMA, and how much it may.

UCX retries a registration that the limit refuses at every progress, and never reports it. So all that a
node pins has a bound, and their sum is checked before the first worker starts.
"""

import re
import resource
from collections.abc import Sequence
from pathlib import Path

from kvrouterd.errors import StartupError

_MIB = 1 << 20
_CAP_IPC_LOCK = 14

MAX_WORKERS = 16
PACKING_BYTES = 128 * _MIB
# For the registrations that UCX makes and caches by itself, which are those of long pulls and answers.
CACHE_BYTES = 32 * _MIB
# The most that a worker pins for one transport on one port, with the variables below.
_WORKER_BYTES = 32 * _MIB
# A buffer is about 8 KiB. By default a worker starts with 9,000 of them, and adds more without limit.
WORKER_ENVIRONMENT = {
    "UCX_IB_RX_QUEUE_LEN": "1024",
    "UCX_IB_RX_BUFS_GROW": "240",
    "UCX_IB_TX_BUFS_GROW": "240",
    # This bounds the send buffers. A limit on those themselves could deadlock.
    "UCX_RC_TX_CQ_LEN": "1024",
}
# Each message that waits to be read keeps a buffer, and a worker without any hears nothing until its links
# stall. So they are bounded only where a memlock limit would do worse.
LIMITED_ENVIRONMENT = {"UCX_IB_RX_MAX_BUFS": "2048"}


class MemlockError(StartupError):
    """The memlock limit does not cover what the node would pin."""

    def __init__(self, needed: int, limit: int) -> None:
        self.needed_bytes = needed
        self.what = describe(needed, limit)
        fix = "set LimitMEMLOCK=infinity in the unit or the container runtime, or `ulimit -l unlimited`"
        super().__init__(f"{self.what}: {fix}")


def describe(needed: int, limit: int | None) -> str:
    allowed = "unlimited" if limit is None else f"{limit} bytes"
    return f"RDMA pins up to {needed} bytes ({needed // _MIB} MiB), and the memlock limit is {allowed}"


def needed_bytes(pools_bytes: int, rdma_resources: Sequence[str]) -> int:
    """In whole MiB. A resource is a transport on a port, such as `rc_mlx5/mlx5_0:1`."""
    # The kernel counts the same memory once for each device that it is registered with.
    devices = {re.split("[/:]", each)[1] for each in rdma_resources}
    device_bytes = pools_bytes + -pools_bytes % _MIB + PACKING_BYTES + CACHE_BYTES
    return len(devices) * device_bytes + MAX_WORKERS * len(rdma_resources) * _WORKER_BYTES


def limit_bytes() -> int | None:
    """None if no limit applies to this process."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY or _is_exempt() else limit


def check(needed: int) -> None:
    if (limit := limit_bytes()) is not None and limit < needed:
        raise MemlockError(needed, limit)


def has_room_for_worker(rdma_resources: Sequence[str]) -> bool:
    """True after `check`, unless the operator's variables make workers larger, or the limit was lowered."""
    if not rdma_resources or (limit := limit_bytes()) is None:
        return True
    pinned_bytes = int(_status_field("VmPin")) << 10
    return pinned_bytes + len(rdma_resources) * _WORKER_BYTES <= limit


def _is_exempt() -> bool:
    """The capability counts only in the machine's own user namespace, which maps every user."""
    if not int(_status_field("CapEff"), 16) >> _CAP_IPC_LOCK & 1:
        return False
    users = Path("/proc/self/uid_map")
    return not users.exists() or users.read_text().split() == ["0", "0", "4294967295"]


def _status_field(name: str) -> str:
    return str(re.findall(rf"^{name}:\s*(\w+)", Path("/proc/self/status").read_text(), re.MULTILINE)[0])
