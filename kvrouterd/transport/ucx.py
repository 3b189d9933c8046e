"""UCX's set-up through UCXX's core layer, and the workers that new links get."""

import asyncio
import contextlib
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from kvrouterd.errors import StartupError
from kvrouterd.transport import memlock
from kvrouterd.transport.pace import Pace
from kvrouterd.transport.pinned_buffers import PinnedBuffers
from kvrouterd.transport.rdma import rdma_ports
from kvrouterd.transport.registered import MessageError, RegisteredMemory
from kvrouterd.transport.worker import Worker, is_tcp

_DEFAULT_ENVIRONMENT = {
    # Otherwise a peer that drops packets would block the event loop in connect().
    "UCX_TCP_CONN_NB": "y",
    # UCXX sets variables for CUDA, which UCX would warn of on every machine without a GPU.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_FILE": "stderr",
    # Without GPUDirect, a GPU's pages must be staged in host memory. UCXX's default is the GPU's own.
    "UCX_RNDV_FRAG_MEM_TYPE": "host",
}
_RDMA_ENVIRONMENT = {
    **memlock.WORKER_ENVIRONMENT,
    # A worker pins its receive buffers as it starts, and not in the middle of its first link.
    "UCX_ADAPTIVE_PROGRESS": "n",
}
# Pinning makes an RDMA worker slow to start, so some are started ahead, at a moment without transfers.
_SPARE_WORKERS = 2
_SPARE_DELAY_S = 1.0
# UCX's own segment sizes cost most of TCP's throughput. It does not compare them with the peer's, and a
# segment that is too long overruns the receiver's buffer. So only a reader that says so gets the long ones.
# Its pulls fit in a short one.
_SEGMENT_VARIABLES = ("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE")
_LONG_SEGMENT, _SHORT_SEGMENT = "1M", "256K"
NO_NETWORK_FIX = "Correct or unset UCX_NET_DEVICES and UCX_TLS. `ip link` and `ibv_devices` list the devices."


def is_rdma(transport: str) -> bool:
    return transport.startswith(("rc_", "dc_", "ud_", "srd"))


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def load_library(loopback_only: bool, pools_bytes: int) -> tuple[Any, Any]:
    """Returns UCXX's modules. The first call takes long, so a node that is serving makes it on a thread."""
    _set_defaults(_DEFAULT_ENVIRONMENT)
    if not rdma_ports():
        # Over TCP a message within one segment needs no handshake. UCXX's default is 8K.
        os.environ.setdefault("UCX_RNDV_THRESH", "128K")
    # UCXX's default leaves one NIC to a transfer. Over TCP, one core cannot fill a second.
    active_ports = list(rdma_ports().values()).count("ACTIVE")
    os.environ.setdefault("UCX_MAX_RNDV_RAILS", "2" if active_ports > 1 else "1")
    if active_ports:
        cache_bytes = pools_bytes + memlock.PACKING_BYTES + memlock.CACHE_BYTES // 2
        _set_defaults(_RDMA_ENVIRONMENT | {"UCX_RCACHE_MAX_SIZE": str(cache_bytes)})
        if memlock.limit_bytes() is not None:
            _set_defaults(memlock.LIMITED_ENVIRONMENT)
    if loopback_only:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    # Imported late, because UCX reads the environment as it loads.
    try:
        from ucxx._lib import arr, libucxx
    except ImportError as error:
        raise StartupError(
            f"UCX cannot be loaded ({error}): install it, or give every node --transport tcp"
        ) from None
    return libucxx, arr


class Transport:
    """UCX's context and workers. `pools_bytes` is the size of all that will be given to `register`."""

    def __init__(self, loopback_only: bool, pools_bytes: int = 0, pace: Pace | None = None) -> None:
        libucxx, arr = load_library(loopback_only, pools_bytes)
        self.has_long_segments = not any(name in os.environ for name in _SEGMENT_VARIABLES)
        self.pace = pace or Pace()
        # Set with RDMA, once a pool is registered.
        self.pinned_buffers: PinnedBuffers | None = None
        self._spares: list[Worker] = []
        self._spare_timer: asyncio.TimerHandle | None = None
        self.version = ".".join(map(str, libucxx.get_ucx_version()))
        try:
            self._context = libucxx.UCXContext({}, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
            # Such as `tcp/lo` or `rc_mlx5/mlx5_0:1`.
            self.resources: list[str] = re.findall(r"resource .* (\S+/\S+)", self._context.info)
            self._rdma_resources = list(filter(is_rdma, self.resources))
            # The most that it will pin. 0 without RDMA.
            self.memlock_bytes = memlock.needed_bytes(pools_bytes, self._rdma_resources)
            memlock.check(self.memlock_bytes)
            # With RDMA all workers are alike, so that a spare can become any of them.
            self.has_long_segments &= not self._rdma_resources
            self._registered = RegisteredMemory(self._context.handle)
            registered = self._registered if self._rdma_resources else None
            # UCX pairs the endpoints of two workers in order of creation. With a worker for each
            # direction, closing the link from A to B cannot break the link from B to A.
            self._start_worker = partial(Worker, libucxx, arr.Array, self._context, self.pace, registered)
            self._current = {direction: self._new_worker(direction) for direction in ("sender", "receiver")}
            self._retired: list[Worker] = []
        except libucxx.UCXError as error:
            raise StartupError(f"UCX cannot start ({error}): check UCX_TLS and UCX_NET_DEVICES") from None
        except OSError as error:
            raise StartupError(f"UCX cannot start ({error}): it needs a writable /tmp") from None

    @property
    def nics(self) -> list[str]:
        """The RDMA ports that UCX may use, or without any, its TCP interfaces."""
        resources = self._rdma_resources or filter(is_tcp, self.resources)
        return sorted({each.partition("/")[2] for each in resources})

    @property
    def network_failure(self) -> str:
        """Empty if UCX can reach other machines. Without a network it still starts."""
        if self.nics:
            return ""
        given = [
            f"{name}={os.environ[name]}" for name in ("UCX_NET_DEVICES", "UCX_TLS") if name in os.environ
        ]
        return "UCX has no network transport" + (f" with {' and '.join(given)}" if given else "")

    @property
    def sender(self) -> Worker:
        """For a new link. Keep it for that link: the next may get another."""
        return self._fresh("sender")

    @property
    def receiver(self) -> Worker:
        return self._fresh("receiver")

    def express(self, direction: str) -> Worker:
        """A second "sender" or "receiver", whose messages do not queue behind the first's."""
        return self._extra("express", direction)

    def sender_for(self, is_express: bool, takes_long_segments: bool) -> Worker:
        if is_express:
            return self.express("sender")
        return (
            self._extra("short", "sender")
            if self.has_long_segments and not takes_long_segments
            else self.sender
        )

    def _extra(self, kind: str, direction: str) -> Worker:
        if (name := f"{kind} {direction}") not in self._current:
            # Only with RDMA can the first worker stand in: without it, its segments may be too long.
            worker = self._take_worker(name) if self._rdma_resources else self._new_worker(name)
            if not worker:
                return self._fresh(direction)
            self._current[name] = worker
            worker.refuses_tcp = self._current[direction].refuses_tcp
        return self._fresh(name)

    def _take_worker(self, name: str) -> Worker | None:
        if self.pinned_buffers:
            self._plan_spares()
        return self._spares.pop() if self._spares else self._add_worker(name)

    def _add_worker(self, name: str) -> Worker | None:
        """Returns None at the limit of workers, and when descriptors or memory have run out."""
        self._retired = [each for each in self._retired if not each.is_destroyed]
        if len(self._workers) >= memlock.MAX_WORKERS or not memlock.has_room_for_worker(self._rdma_resources):
            return None
        with contextlib.suppress(self._current["sender"].ucx.UCXError, OSError, RuntimeError):
            return self._new_worker(name)
        return None

    def _plan_spares(self) -> None:
        if not self._spare_timer:
            self._spare_timer = asyncio.get_running_loop().call_later(_SPARE_DELAY_S, self._add_spare_if_idle)

    def _add_spare_if_idle(self) -> None:
        self._spare_timer = None
        is_busy = any(worker.is_busy for worker in self._workers)
        if is_busy or self._add_spare():
            self._plan_spares()

    def _add_spare(self) -> bool:
        """Returns whether it added one."""
        if len(self._spares) >= _SPARE_WORKERS or not (worker := self._add_worker("spare")):
            return False
        self._spares.append(worker)
        return True

    @property
    def _workers(self) -> list[Worker]:
        return [*self._current.values(), *self._retired, *self._spares]

    def _new_worker(self, name: str) -> Worker:
        """UCX reads the segment sizes from the environment for each worker. Extra workers get short ones."""
        is_long = self.has_long_segments and name in ("sender", "receiver")
        unset = [variable for variable in _SEGMENT_VARIABLES if variable not in os.environ]
        for variable in unset:
            os.putenv(variable, _LONG_SEGMENT if is_long else _SHORT_SEGMENT)
        try:
            return self._start_worker()
        finally:
            # Overwritten and not removed, since other threads may be reading the environment.
            for variable in unset:
                os.putenv(variable, _SHORT_SEGMENT)

    def _fresh(self, direction: str) -> Worker:
        """A closed link may leave a connection or messages behind, which go only with the worker."""
        worker = self._current[direction]
        # Without a successor, the old one is better than none.
        if worker.is_tainted and (successor := self._take_worker(direction)):
            self._current[direction] = successor
            successor.refuses_tcp = worker.refuses_tcp
            self._retired.append(worker)
            worker.retire()
        return self._current[direction]

    @property
    def has_infiniband_modules(self) -> bool:
        return "/libuct_ib.so" in Path("/proc/self/maps").read_text()

    def require_rdma(self) -> None:
        self.sender.refuses_tcp = self.receiver.refuses_tcp = True
        if not any(map(is_rdma, self.resources)):
            raise StartupError(
                f"--require-rdma is set, but UCX has only {', '.join(self.resources)}: "
                "`kvrouterd doctor` says why"
            )

    def require_cuda(self) -> None:
        """UCXX claims to support CUDA even where UCX has found no driver."""
        if not any(resource.startswith("cuda_copy/") for resource in self.resources):
            raise StartupError(
                f"--gpu-pool needs UCX's cuda_copy transport, but UCX has only {', '.join(self.resources)}: "
                "check that UCX_TLS includes cuda, and that UCXX's build is for this driver's CUDA"
            )

    def register(self, memory: Any) -> None:
        """Registers a pool for good. With RDMA, the first also readies all else that serving pages pins."""
        try:
            self._registered.add(memory)
            if self._rdma_resources and not self.pinned_buffers:
                self.pinned_buffers = PinnedBuffers(memlock.PACKING_BYTES)
                self._registered.add(self.pinned_buffers.memory)
                while self._add_spare():
                    pass
        except (MessageError, OSError) as error:
            raise StartupError(
                f"UCX cannot register a pool of {memory.nbytes} bytes ({error}): "
                + memlock.describe(self.memlock_bytes, memlock.limit_bytes())
            ) from None

    def close(self) -> None:
        if self._spare_timer:
            self._spare_timer.cancel()
        for worker in self._workers:
            worker.close()
        self._registered.close()
