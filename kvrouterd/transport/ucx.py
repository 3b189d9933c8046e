"""UCX's set-up through UCXX's core layer, and the workers that new links get."""

import contextlib
import ctypes
import os
import re
import resource
from functools import partial
from pathlib import Path
from typing import Any

from kvrouterd.errors import StartupError
from kvrouterd.transport import native
from kvrouterd.transport.rdma import rdma_ports
from kvrouterd.transport.worker import Pace, Worker

_DEFAULT_ENVIRONMENT = {
    # Otherwise a peer that drops packets would block the event loop in connect().
    "UCX_TCP_CONN_NB": "y",
    # UCXX sets variables for CUDA, which UCX would warn of on every machine without a GPU.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_FILE": "stderr",
    # Without GPUDirect, a GPU's pages must be staged in host memory. UCXX's default is the GPU's own.
    "UCX_RNDV_FRAG_MEM_TYPE": "host",
}
_MAX_WORKERS = 16
# UCX's own segment sizes cost most of TCP's throughput. It does not compare them with the peer's, and a
# segment that is too long overruns the receiver's buffer. So only a reader that says so gets the long ones.
# Its pulls fit in a short one.
_SEGMENT_VARIABLES = ("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE")
_LONG_SEGMENT, _SHORT_SEGMENT = "1M", "256K"


def is_rdma(transport: str) -> bool:
    return transport.startswith(("rc_", "dc_", "ud_", "srd"))


class Transport:
    def __init__(self, loopback_only: bool, pace: Pace | None = None) -> None:
        for name, value in _DEFAULT_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self.has_long_segments = not any(name in os.environ for name in _SEGMENT_VARIABLES)
        if not rdma_ports():
            # Over TCP a message within one segment needs no handshake. UCXX's default is 8K.
            os.environ.setdefault("UCX_RNDV_THRESH", "128K")
        # UCXX's default leaves one NIC to a transfer. Over TCP, one core cannot fill a second.
        active_ports = list(rdma_ports().values()).count("ACTIVE")
        os.environ.setdefault("UCX_MAX_RNDV_RAILS", "2" if active_ports > 1 else "1")
        if loopback_only:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        # Imported late, because UCX reads the environment as it loads.
        try:
            from ucxx._lib import arr, libucxx
        except ImportError as error:
            raise StartupError(
                f"UCX cannot be loaded ({error}): install it, or give every node --transport tcp"
            ) from None

        self.pace = pace or Pace()
        self._registrations: list[ctypes.c_void_p] = []
        self.version = ".".join(map(str, libucxx.get_ucx_version()))
        try:
            self._context = libucxx.UCXContext({}, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
            # UCX pairs the endpoints of two workers in order of creation. With a worker for each
            # direction, closing the link from A to B cannot break the link from B to A.
            self._start_worker = partial(Worker, libucxx, arr.Array, self._context, self.pace)
            self._current = {direction: self._new_worker(direction) for direction in ("sender", "receiver")}
            self._retired: list[Worker] = []
        except libucxx.UCXError as error:
            raise StartupError(f"UCX cannot start ({error}): check UCX_TLS and UCX_NET_DEVICES") from None
        except OSError as error:
            raise StartupError(f"UCX cannot start ({error}): it needs a writable /tmp") from None
        # Such as `tcp/lo` or `rc_mlx5/mlx5_0:1`.
        self.resources: list[str] = re.findall(r"resource .* (\S+/\S+)", self._context.info)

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
            self._current[name] = self._new_worker(name)
            self._current[name].refuses_tcp = self._current[direction].refuses_tcp
        return self._fresh(name)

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
        if (worker := self._current[direction]).is_tainted:
            self._retired = [each for each in self._retired if not each.is_destroyed]
            if len(self._retired) + len(self._current) < _MAX_WORKERS:
                # Out of descriptors or memory, the old one is better than none.
                with contextlib.suppress(worker.ucx.UCXError, OSError, RuntimeError):
                    self._current[direction] = self._new_worker(direction)
                    self._current[direction].refuses_tcp = worker.refuses_tcp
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
        """Registers an array or tensor for good, so that an RDMA transfer finds it in UCX's cache."""
        address = memory.data_ptr() if hasattr(memory, "data_ptr") else memory.ctypes.data
        status, handle = native.map_memory(self._context.handle, address, memory.nbytes)
        if status:
            limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
            raise StartupError(
                f"UCX cannot register the pool (status {status}): it needs {memory.nbytes} bytes locked, "
                f"and the memlock limit is {'unlimited' if limit == resource.RLIM_INFINITY else limit}"
            )
        self._registrations.append(handle)

    def close(self) -> None:
        for worker in (*self._current.values(), *self._retired):
            worker.close()
        for handle in self._registrations:
            native.unmap_memory(self._context.handle, handle)
