"""Tagged two-sided messages through UCXX's core layer, driven by the event loop."""

import asyncio
import contextlib
import ctypes
import os
import re
import resource
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from xxhash import xxh3_64_digest

from kvrouterd.errors import StartupError
from kvrouterd.transport.rdma import rdma_ports
from kvrouterd.transport.sockets import cut_sockets
from kvrouterd_client._wire import Bytes

_DEFAULT_ENVIRONMENT = {
    # UCX's own segment sizes cost most of TCP's throughput.
    "UCX_TCP_TX_SEG_SIZE": "256K",
    "UCX_TCP_RX_SEG_SIZE": "256K",
    # Otherwise a peer that drops packets would block the event loop in connect().
    "UCX_TCP_CONN_NB": "y",
    # UCXX sets variables for CUDA, which UCX would warn of on every machine without a GPU.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_FILE": "stderr",
}
# Progress calls before the event loop gets a turn.
_PROGRESS_STEPS = 16
# Enough for UCX to read all that a socket can hold, and so reach its end.
_DRAIN_STEPS = 1024
_DIGEST_BYTES = 8
# A retired worker outlasts its links by this long, since a link that is being set up may have its address.
_RETIREMENT_S = 2.5
_MAX_WORKERS = 16
_CLOSED = SimpleNamespace(tag_send=None, tag_recv=None)

# Called once UCX has finished with every buffer of a batch, with the first error, if any.
Completion = Callable[[str | None], None]


class TransportError(Exception):
    pass


def is_rdma(transport: str) -> bool:
    return transport.startswith(("rc_", "dc_", "ud_", "srd"))


def is_tcp(transports: str) -> bool:
    return "tcp/" in transports


class _MemoryMapParameters(ctypes.Structure):
    """The head of ucp_mem_map_params_t. UCX reads only the fields that the mask names."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("address", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("unset", ctypes.c_uint64 * 8),
    )
    ADDRESS_AND_LENGTH = 0b11


class Transport:
    def __init__(self, loopback_only: bool) -> None:
        for name, value in _DEFAULT_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        if not rdma_ports():
            # Over TCP a message within one segment needs no handshake. UCXX's default is 8K.
            os.environ.setdefault("UCX_RNDV_THRESH", "128K")
        if loopback_only:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        # Imported late, because UCX reads the environment as it loads.
        from ucxx._lib import arr, libucxx

        self._registrations: list[ctypes.c_void_p] = []
        self.version = ".".join(map(str, libucxx.get_ucx_version()))
        try:
            self._context = libucxx.UCXContext({}, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
            # UCX pairs the endpoints of two workers in order of creation. With a worker for each
            # direction, closing the link from A to B cannot break the link from B to A.
            self._new_worker = partial(Worker, libucxx, arr.Array, self._context)
            self._current = {direction: self._new_worker() for direction in ("sender", "receiver")}
            self._retired: list[Worker] = []
        except libucxx.UCXError as error:
            raise StartupError(f"UCX cannot start ({error}): check UCX_TLS and UCX_NET_DEVICES") from None
        except OSError as error:
            raise StartupError(f"UCX cannot start ({error}): it needs a writable /tmp") from None
        # Such as `tcp/lo` or `rc_mlx5/mlx5_0:1`.
        self.resources: list[str] = re.findall(r"resource .* (\S+/\S+)", self._context.info)

    @property
    def sender(self) -> "Worker":
        """For a new link. Keep it for that link: the next may get another."""
        return self._fresh("sender")

    @property
    def receiver(self) -> "Worker":
        return self._fresh("receiver")

    def express(self, direction: str) -> "Worker":
        """A second "sender" or "receiver", whose messages do not queue behind the first's."""
        if (name := f"express {direction}") not in self._current:
            self._current[name] = self._new_worker()
            self._current[name].refuses_tcp = self._current[direction].refuses_tcp
        return self._fresh(name)

    def _fresh(self, direction: str) -> "Worker":
        """A closed link may leave a connection or messages behind, which go only with the worker."""
        if (worker := self._current[direction]).is_tainted:
            self._retired = [each for each in self._retired if not each.is_destroyed]
            if len(self._retired) + len(self._current) < _MAX_WORKERS:
                # Out of descriptors or memory, the old one is better than none.
                with contextlib.suppress(worker.ucx.UCXError, OSError, RuntimeError):
                    self._current[direction] = self._new_worker()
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

    def register(self, memory: Any) -> None:
        """Registers an array or tensor for good, so that an RDMA transfer finds it in UCX's cache."""
        address = memory.data_ptr() if hasattr(memory, "data_ptr") else memory.ctypes.data
        parameters = _MemoryMapParameters(_MemoryMapParameters.ADDRESS_AND_LENGTH, address, memory.nbytes)
        context, handle = ctypes.c_void_p(self._context.handle), ctypes.c_void_p()
        status = ctypes.c_int8(
            _ucp().ucp_mem_map(context, ctypes.byref(parameters), ctypes.byref(handle))
        ).value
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
            _ucp().ucp_mem_unmap(ctypes.c_void_p(self._context.handle), handle)


def _ucp() -> ctypes.CDLL:
    """The library that UCXX loaded, for the calls that it has no Python binding for."""
    return ctypes.CDLL("libucp.so.0")


def _forget_cancelled(endpoint: Any) -> None:
    """A cancelled send and its endpoint keep each other, and their worker, until UCXX counts such sends."""
    ctypes.CDLL("libucxx.so")["_ZNK4ucxx8Endpoint16getCancelingSizeEv"](ctypes.c_void_p(endpoint.ucxx_ptr))


@dataclass(eq=False, slots=True)
class _Batch:
    endpoint: "Endpoint"
    requests: deque[Any]
    buffers: Sequence[Bytes]  # Held so that they outlive the requests.
    on_done: Completion
    is_progress: bool
    error: str | None = None


class Worker:
    def __init__(self, ucx: Any, array: Any, context: Any) -> None:
        self.ucx, self.array = ucx, array
        self.refuses_tcp = self.is_tainted = self._is_retired = False
        self._endpoints = 0
        self._closing: dict[Endpoint, Any] = {}
        self._worker: Any = ucx.UCXWorker(context)
        self._worker.init_blocking_progress_mode()
        address = bytes(self._worker.address)
        self.address = address + xxh3_64_digest(address)
        self._batches: list[_Batch] = []
        self._loop = asyncio.get_running_loop()
        self._scheduled: asyncio.Handle | None = None
        self._loop.add_reader(self._worker.epoll_file_descriptor, self._progress)
        self.schedule()

    @property
    def is_destroyed(self) -> bool:
        return self._worker is None

    def connect(self, address: bytes) -> "Endpoint":
        if self.is_destroyed:
            raise TransportError("the link took too long to set up")
        address, digest = address[:-_DIGEST_BYTES], address[-_DIGEST_BYTES:]
        # UCX trusts an address's contents, and a damaged one can abort the process.
        if not address or xxh3_64_digest(address) != digest:
            raise TransportError("the UCX address is damaged")
        try:
            remote = self.ucx.UCXAddress.create_from_buffer(address)
            endpoint = Endpoint(self, self._worker.create_endpoint_from_worker_address(remote, True))
            self._endpoints += 1
            if self.refuses_tcp and is_tcp(chosen := endpoint.transports()):
                endpoint.close()
                raise TransportError(f"--require-rdma is set, but UCX chose {chosen} for this link")
            return endpoint
        except self.ucx.UCXError as error:
            raise TransportError(f"UCX cannot reach the peer: {error}") from None
        finally:
            self.schedule()

    def track(self, batch: _Batch) -> None:
        self._batches.append(batch)
        self.schedule()

    def close_endpoint(self, endpoint: "Endpoint", native: Any) -> None:
        if native.alive and cut_sockets(self._worker.epoll_file_descriptor, native.handle):
            for _ in range(_DRAIN_STEPS):
                self._worker.progress_once()
                if not native.alive:
                    break
        self.is_tainted |= native.alive or self._has_unclaimed_message(discard=False)
        native.close_blocking()
        self._closing[endpoint] = native
        # An endpoint that fails hands its requests to the worker, which cancels them only when told to.
        self._worker.cancel_inflight_requests()
        self.schedule()
        self._endpoints -= 1
        if self._is_retired:
            self.retire()

    def retire(self) -> None:
        self._is_retired = True
        if not self._endpoints:
            self._loop.call_later(_RETIREMENT_S, self._destroy)

    def _destroy(self) -> None:
        if self._batches:
            self.retire()
        elif not self._endpoints and not self.is_destroyed:
            self._worker.cancel_inflight_requests()
            self.close()
            # UCXX would receive each unexpected message, and block for as long as its sender is frozen.
            while self._has_unclaimed_message(discard=True):
                pass
            self._worker = self._scheduled = None

    def _has_unclaimed_message(self, discard: bool) -> bool:
        probe, details = _ucp().ucp_tag_probe_nb, ctypes.create_string_buffer(64)
        probe.restype, any_tag = ctypes.c_void_p, ctypes.c_uint64(0)
        return bool(probe(ctypes.c_void_p(self._worker.handle), any_tag, any_tag, int(discard), details))

    def schedule(self) -> None:
        if self._scheduled is None:
            self._scheduled = self._loop.call_soon(self._run_scheduled)

    def close(self) -> None:
        if not self.is_destroyed:
            self._loop.remove_reader(self._worker.epoll_file_descriptor)
        if self._scheduled:
            self._scheduled.cancel()

    def _run_scheduled(self) -> None:
        self._scheduled = None
        self._progress()

    def _progress(self) -> None:
        is_busy = False
        for _ in range(0 if self._worker is None else _PROGRESS_STEPS):
            if not (is_busy := self._worker.progress_once()):
                break
        try:
            for batch in list(filter(self._advance, self._batches)):
                self._batches.remove(batch)
                batch.on_done(batch.error)
        finally:
            # Sleeping on the descriptor is safe only once the worker is armed.
            if is_busy or not (self._scheduled or self._worker is None or self._worker.arm()):
                self.schedule()
        if self._closing:
            for endpoint in self._closing.keys() - {batch.endpoint for batch in self._batches}:
                _forget_cancelled(self._closing.pop(endpoint))

    def _advance(self, batch: _Batch) -> bool:
        while batch.requests and batch.requests[0].completed:
            try:
                batch.requests.popleft().check_error()
                if batch.is_progress:
                    batch.endpoint.progressed_at_s = self._loop.time()
            except self.ucx.UCXError as error:
                batch.error = batch.error or f"UCX: {error}"
        return not batch.requests


class Endpoint:
    def __init__(self, worker: Worker, endpoint: Any) -> None:
        self._worker, self._endpoint = worker, endpoint
        self._closed = False
        # When a message last completed, on the event loop's clock.
        self.progressed_at_s = 0.0

    def send(
        self, buffers: Sequence[Bytes], first_tag: int, on_done: Completion, is_progress: bool = True
    ) -> None:
        self._post(self._endpoint.tag_send, buffers, first_tag, on_done, is_progress)

    def receive(self, buffers: Sequence[Bytes], first_tag: int, on_done: Completion) -> None:
        self._post(self._endpoint.tag_recv, buffers, first_tag, on_done, True)

    def transports(self) -> str:
        """What UCX chose for this peer, such as `tcp/lo` or `rc_mlx5/mlx5_0:1`."""
        libc = ctypes.CDLL(None)
        libc.fmemopen.restype = ctypes.c_void_p
        report = ctypes.create_string_buffer(1 << 16)
        stream = ctypes.c_void_p(libc.fmemopen(report, ctypes.c_size_t(len(report) - 1), b"w"))
        _ucp().ucp_ep_print_info(ctypes.c_void_p(self._endpoint.handle), stream)
        libc.fclose(stream)
        # A lane that only sets the link up or keeps it alive carries no pages.
        lanes = re.findall(
            r"lane\[\d+\]:\s*\d+:(\S+?)\.\d+ .* (?:am|rma|tag)", report.value.decode(errors="replace")
        )
        return ",".join(sorted(set(lanes))) or "unknown"

    def close(self) -> None:
        """Ends every message in flight. Their completions still say when the buffers are free."""
        if not self._closed:
            self._closed = True
            self._worker.close_endpoint(self, self._endpoint)
            self._endpoint = _CLOSED  # The real one would keep its worker.

    def _post(
        self, post: Any, buffers: Sequence[Bytes], first_tag: int, on_done: Completion, is_progress: bool
    ) -> None:
        batch, ucx = _Batch(self, deque(), buffers, on_done, is_progress), self._worker.ucx
        if self._closed:
            batch.error, buffers = "the endpoint is closed", ()
        try:
            for tag, buffer in enumerate(buffers, first_tag):
                batch.requests.append(post(self._worker.array(buffer), ucx.UCXXTag(tag % (1 << 64))))
        except ucx.UCXError as error:
            batch.error = f"UCX: {error}"
            self.close()
        self._worker.track(batch)
