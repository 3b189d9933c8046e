"""A UCX worker and its endpoints: tagged two-sided messages, driven by the event loop."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from xxhash import xxh3_64_digest

from kvrouterd.transport import native
from kvrouterd.transport.interface import Buffer, Completion, Gathered, TransportError
from kvrouterd.transport.pace import Pace
from kvrouterd.transport.registered import MessageError, RegisteredMemory, Request
from kvrouterd.transport.sockets import cut_sockets

log = logging.getLogger(__name__)

# Enough for UCX to read all that a socket can hold, and so reach its end.
_DRAIN_STEPS = 1024
_DIGEST_BYTES = 8
# A retired worker outlasts its links by this long, since a link that is being set up may have its address.
_RETIREMENT_S = 2.5
# A worker starts no further progress call after this long, so that the node's own engines get their turn.
_TURN_S = 0.001
# Every link has a standing receive, and UCXX can only be asked about each in turn. Past this many, they are
# looked at less often than at every progress, so that idle links take a tenth of a busy loop's time at most.
_FEW_STANDING = 32
_STANDING_PAUSE_S = 10e-6


def is_tcp(transports: str) -> bool:
    return "tcp/" in transports


@dataclass(eq=False, slots=True)
class _Batch:
    endpoint: "Endpoint"
    buffers: Sequence[Buffer]  # Held so that they outlive the requests.
    first_tag: int
    on_done: Completion
    is_send: bool
    is_progress: bool
    # Those of the last buffers before `posted`.
    requests: deque[Any] = field(default_factory=deque)
    posted: int = 0
    error: str | None = None


class Worker:
    def __init__(
        self, ucx: Any, array: Any, context: Any, pace: Pace, registered: RegisteredMemory | None
    ) -> None:
        """`registered` is given with RDMA, where messages must name their registration."""
        self.registered = registered
        self.ucx, self.array, self.pace = ucx, array, pace
        self.refuses_tcp = self.is_tainted = self._is_retired = False
        self._endpoints = 0
        # The endpoints that have sends posted.
        self.sending: set[Endpoint] = set()
        self._closing: dict[Endpoint, Any] = {}
        self._worker: Any = ucx.UCXWorker(context)
        self._worker.init_blocking_progress_mode()
        address = bytes(self._worker.address)
        self.address = address + xxh3_64_digest(address)
        self._batches: list[_Batch] = []
        self._standing: list[_Batch] = []
        self._pause: asyncio.TimerHandle | None = None
        self._skipped_standing = False
        self.loop = asyncio.get_running_loop()
        self._scheduled: asyncio.Handle | None = None
        self.loop.add_reader(self._worker.epoll_file_descriptor, self._progress)
        self.schedule()

    @property
    def is_destroyed(self) -> bool:
        return self._worker is None

    @property
    def is_busy(self) -> bool:
        return bool(self._batches)

    @property
    def handle(self) -> int:
        return int(self._worker.handle)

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
            if self.refuses_tcp and is_tcp(chosen := endpoint.transports):
                endpoint.close()
                raise TransportError(f"--require-rdma is set, but UCX chose {chosen} for this link")
            return endpoint
        except self.ucx.UCXError as error:
            raise TransportError(f"UCX cannot reach the peer: {error}") from None
        finally:
            self.schedule()

    def track(self, batch: _Batch, is_standing: bool = False) -> None:
        (self._standing if is_standing else self._batches).append(batch)
        self.schedule()

    def close_endpoint(self, endpoint: "Endpoint", inner: Any) -> None:
        if inner.alive and cut_sockets(self._worker.epoll_file_descriptor, inner.handle):
            for _ in range(_DRAIN_STEPS):
                self._worker.progress_once()
                if not inner.alive:
                    break
        if inner.alive and endpoint.progressed_at_s and is_tcp(endpoint.transports):
            log.warning("could not cut a link's socket, so UCX may crash if the peer has stopped reading")
        self.is_tainted |= inner.alive or native.has_unclaimed_message(self._worker.handle, discard=False)
        inner.close_blocking()
        self._closing[endpoint] = inner
        # An endpoint that fails hands its requests to the worker, which cancels them only when told to.
        self._worker.cancel_inflight_requests()
        for batch in self._batches:
            if batch.endpoint is endpoint:
                self.cancel_receives(batch)
        self.schedule()
        self._endpoints -= 1
        if self._is_retired:
            self.retire()

    def cancel_receives(self, batch: _Batch) -> None:
        """Those into registered memory, which UCXX does not know of."""
        if self.registered and not batch.is_send:
            for request in batch.requests:
                if isinstance(request, Request):
                    request.cancel(self.handle)

    def retire(self) -> None:
        self._is_retired = True
        if not self._endpoints:
            self.loop.call_later(_RETIREMENT_S, self._destroy)

    def _destroy(self) -> None:
        if self._batches or self._standing:
            self.retire()
        elif not self._endpoints and not self.is_destroyed:
            self._worker.cancel_inflight_requests()
            self.close()
            # UCXX would receive each unexpected message, and block for as long as its sender is frozen.
            while native.has_unclaimed_message(self._worker.handle, discard=True):
                pass
            self._worker = self._scheduled = None

    def schedule(self) -> None:
        if self._scheduled is None:
            self._scheduled = self.loop.call_soon(self._run_scheduled)

    def close(self) -> None:
        if not self.is_destroyed:
            self.loop.remove_reader(self._worker.epoll_file_descriptor)
        for handle in filter(None, (self._scheduled, self._pause)):
            handle.cancel()

    def _run_scheduled(self) -> None:
        self._scheduled = None
        self._progress()

    def _progress(self) -> None:
        is_busy = False
        end_of_turn_s = time.monotonic() + _TURN_S
        for _ in range(0 if self._worker is None else self.pace.progress_steps):
            is_busy = self._worker.progress_once()
            if not is_busy or time.monotonic() > end_of_turn_s:
                break
        self._complete(self._batches)
        self._skipped_standing = self._pause is not None
        if not self._pause:
            self._complete(self._standing)
            if len(self._standing) > _FEW_STANDING:
                self._pause = self.loop.call_later(len(self._standing) * _STANDING_PAUSE_S, self._end_pause)
        if is_busy or not (self._scheduled or self._worker is None or self._arm()):
            self.schedule()
        if self._closing:
            for endpoint in self._closing.keys() - {
                batch.endpoint for batch in (*self._batches, *self._standing)
            }:
                native.forget_cancelled(self._closing.pop(endpoint))

    def _arm(self) -> bool:
        """Returns whether it is safe to sleep on the descriptor."""
        if not self._worker.arm():
            return False
        # Verbs signal only what completes after the arming, so look once more for what came just before.
        return not (self.registered and self._worker.progress_once())

    def _end_pause(self) -> None:
        self._pause = None
        if self._skipped_standing:
            self.schedule()

    def _complete(self, batches: list[_Batch]) -> None:
        for batch in [each for each in batches if each.endpoint.advance(each)]:
            batches.remove(batch)
            try:
                batch.on_done(batch.error)
            except Exception:  # Other links share this worker.
                log.exception("a transfer's completion failed")
                batch.endpoint.close()


class Endpoint:
    sends_from_devices = True
    gathers = False

    def __init__(self, worker: Worker, endpoint: Any) -> None:
        self._worker, self._endpoint = worker, endpoint
        self.transports = native.transports_of(endpoint.handle)
        # When a message last completed, on the event loop's clock.
        self.progressed_at_s = 0.0
        self.opened_at_s = worker.loop.time()
        self._is_tcp, self._sending_bytes = is_tcp(self.transports), 0
        self._unsent: deque[_Batch] = deque()

    def send(
        self,
        buffers: Sequence[Buffer | Gathered],
        first_tag: int,
        on_done: Completion,
        is_progress: bool = True,
    ) -> None:
        whole = cast(Sequence[Buffer], buffers)  # It does not gather.
        self._unsent.append(batch := _Batch(self, whole, first_tag, on_done, True, is_progress))
        self._send_more()
        self._worker.track(batch)

    def receive(
        self, buffers: Sequence[Buffer], first_tag: int, on_done: Completion, is_standing: bool = False
    ) -> None:
        """A standing receive is one that may wait for as long as the link is idle."""
        self._post(batch := _Batch(self, buffers, first_tag, on_done, False, True))
        self._worker.track(batch, is_standing)

    def close(self) -> None:
        """Ends every message in flight. Their completions still say when the buffers are free."""
        if endpoint := self._endpoint:
            self._endpoint = None  # It would keep its worker.
            self._worker.close_endpoint(self, endpoint)
            self._send_more()

    def advance(self, batch: _Batch) -> bool:
        """Returns whether UCX has finished with the batch."""
        requests = batch.requests
        while requests and requests[0].completed:
            if batch.is_send:
                self._count_sending(-batch.buffers[batch.posted - len(requests)].nbytes)
            try:
                requests.popleft().check_error()
                if batch.is_progress:
                    self.progressed_at_s = self._worker.loop.time()
            except (self._worker.ucx.UCXError, MessageError) as error:
                if not batch.error:
                    batch.error = f"UCX: {error}"
                    self._worker.cancel_receives(batch)
        if self._unsent and self._has_room:
            self._send_more()
            self._worker.schedule()
        return not requests and batch not in self._unsent

    @property
    def _has_room(self) -> bool:
        """Each link may always have one message posted, so a frozen reader holds up no other."""
        worker = self._worker
        return self._sending_bytes * len(worker.sending) < worker.pace.tcp_window_bytes or not self._is_tcp

    def _count_sending(self, change_bytes: int) -> None:
        self._sending_bytes += change_bytes
        if self._sending_bytes:
            self._worker.sending.add(self)
        else:
            self._worker.sending.discard(self)

    def _send_more(self) -> None:
        while self._unsent and self._post(batch := self._unsent[0]):
            if self._unsent and self._unsent[0] is batch:
                self._unsent.popleft()

    def _post(self, batch: _Batch) -> bool:
        """Returns False if the rest must wait for room."""
        if not (endpoint := self._endpoint):
            batch.error = batch.error or "the endpoint is closed"
            return True
        ucx = self._worker.ucx
        try:
            for buffer in batch.buffers[batch.posted :]:
                if batch.is_send and not self._has_room:
                    return False
                tag = (batch.first_tag + batch.posted) % (1 << 64)
                batch.requests.append(self._post_message(endpoint, buffer, tag, batch.is_send))
                batch.posted += 1
                if batch.is_send:
                    self._count_sending(buffer.nbytes)
        # UCXX raises ValueError for a buffer in memory that it cannot use.
        except (ucx.UCXError, ValueError) as error:
            batch.error = f"UCX: {error}"
            self.close()
            # Closing has missed this batch if it is not tracked yet.
            self._worker.cancel_receives(batch)
        return True

    def _post_message(self, endpoint: Any, buffer: Buffer, tag: int, is_send: bool) -> Any:
        worker = self._worker
        # On an endpoint that has failed, UCXX raises the cause.
        registered = worker.registered if worker.registered and endpoint.alive else None
        if registered and (request := registered.post(worker.handle, endpoint.handle, buffer, tag, is_send)):
            return request
        post = endpoint.tag_send if is_send else endpoint.tag_recv
        return post(worker.array(buffer), worker.ucx.UCXXTag(tag))
