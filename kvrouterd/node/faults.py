"""What is wrong with a node's files and transport now. Each check looks when it is asked."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from kvrouterd.node.peers.transports import Transports
from kvrouterd.pools.folders import unreachable_for_others
from kvrouterd.pools.objects import OBJECT_STORE_FIX
from kvrouterd.pools.pools import Pools
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.transport.ucx import NO_NETWORK_FIX
from kvrouterd_client._protocol.generated.status_pb2 import GatewayStatus

Problem = GatewayStatus.Problem


class Faults:
    """Call `watch_files` once the node's socket exists."""

    def __init__(
        self,
        settings: NodeSettings,
        pools: Pools,
        transports: Transports,
        object_failures: Callable[[], Iterable[str]],
    ) -> None:
        self._object_failures = object_failures
        self._settings = settings
        self._pools = pools
        self._transports = transports
        self._inodes: dict[Path, int | None] = {}
        self._restart_inodes: dict[Path, int | None] = {}

    def watch_files(self) -> None:
        self._inodes = {path: _inode(path) for path in (self._settings.socket, self._pools.host.path)}
        # The node has these open, so only its next run would miss them.
        paths = [ledger.path for ledger in self._pools.ledgers.values()]
        paths += [self._pools.disk.ledger.path.with_suffix(".pool")] if self._pools.disk else []
        self._restart_inodes = {path: _inode(path) for path in paths}

    def lost_file(self) -> str:
        """Only a restart mends this, so it also fails the health checks."""
        for path, inode in self._inodes.items():
            if _inode(path) != inode:
                return f"{path} was deleted or replaced, so no engine can connect"
        return ""

    def problems(self) -> Iterator[Problem]:
        settings, pools = self._settings, self._pools
        if what := self.lost_file():
            fix = "Restart the node. If a logout empties /dev/shm, use a system user, or RemoveIPC=no."
            yield Problem(kind="state_deleted", what=what, fix=fix)
        for path, inode in self._restart_inodes.items():
            if _inode(path) != inode:
                what = f"{path} was deleted or replaced, so that pool's pages will not survive a restart"
                fix = "Drain the node before its next restart, and keep cleaners out of that folder."
                yield Problem(kind="state_deleted", what=what, fix=fix)
        for what, fix in unreachable_for_others(
            [settings.state_dir, settings.socket.parent], settings.file_mode
        ):
            yield Problem(kind="file_mode", what=what, fix=fix)
        if pools.disk and pools.disk.failure:
            what = f"the disk pool takes no pages: {pools.disk.failure}"
            yield Problem(kind="disk_degraded", what=what, fix="Free space there, or check the disk.")
        if pools.ledger_failure:
            what = f"some pages or pins will not survive a restart: --state-dir: {pools.ledger_failure}"
            yield Problem(kind="state_unwritable", what=what, fix=f"Free space in {settings.state_dir}.")
        for what in self._object_failures():
            yield Problem(
                kind="object_store", what=f"the object store is failing: {what}", fix=OBJECT_STORE_FIX
            )
        if what := self._transports.network_failure:
            yield Problem(kind="no_network", what=what, fix=NO_NETWORK_FIX)


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
