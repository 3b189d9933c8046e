"""The memory limit that a container or a systemd unit puts on this process."""

from contextlib import suppress
from pathlib import Path


def memory_limit_bytes(root: Path = Path("/")) -> int | None:
    """The lowest limit of this process's cgroup and of those above it. It reads only cgroup v2."""
    own, limits = Path(), []
    with suppress(OSError):
        own = Path((root / "proc/self/cgroup").read_text().partition("0::/")[2].strip())
    for folder in (own, *own.parents):
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int((root / "sys/fs/cgroup" / folder / "memory.max").read_text()))
    return min(limits, default=None)
