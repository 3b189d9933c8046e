"""One stream to the node, with the pool that it maps. When it breaks, its operations end."""

import itertools
import logging
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import grpc

from kvrouterd_client._copy.devices import bind_thread
from kvrouterd_client._protocol.endpoint import Endpoint
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2, engine_pb2_grpc
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.pool_file import populate
from kvrouterd_client._protocol.results import Status
from kvrouterd_client._protocol.wire import (
    MAX_MESSAGE_BYTES,
    MAX_OPERATIONS,
    PROTOCOL_VERSION,
    Integers,
    pack,
)
from kvrouterd_client._session.allocated_slots import AllocatedSlots
from kvrouterd_client._session.future import LightFuture
from kvrouterd_client._session.mapping import MappedPools
from kvrouterd_client._session.signals import Signals
from kvrouterd_client._session.workers import Workers

log = logging.getLogger("kvrouterd_client")

_MAX_UNSENT_COMMANDS = 4 * MAX_OPERATIONS
_POPULATE_BYTES = 64 << 20
_KEPT_REGISTRATIONS = 16

Handler = Callable[[engine_pb2.Event], None]


class Stoppable(Protocol):
    """An operation, as its session sees it."""

    future: LightFuture[Any]

    def stop(self, status: Status, detail: str) -> None: ...


@dataclass(eq=False)
class _Registration:
    """A shelf that the node knows by a handle. The node is told when it is dropped."""

    handle: int


@dataclass
class Registered:
    """What a client's registrations use. Each new session takes it over."""

    kernels: set[str]
    devices: set[Any] = field(default_factory=set)
    engine: common_pb2.EngineReport | None = None
    busy_requests: int = 0


class Session:
    """One stream to the node.

    Commands may be sent from the start: they wait for Welcome. Handlers are called one at a time.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        workers: Workers,
        registered: Registered,
        on_change: Callable[[str | None], None],
    ) -> None:
        self.failure: str | None = None
        # Set once the pool is mapped and faulted in, or the session has failed.
        self.settled = threading.Event()
        self.backpressure_until_s = 0.0
        # Set once the node has answered, or the session has failed.
        self.greeted = threading.Event()
        # None until then, and for good if page bytes travel in the stream. It outlasts every operation.
        self.pools: MappedPools | None = None
        self.verify_checksums = True
        self.socket_takes_all_commands = False
        self._registered = registered
        self._workers = workers
        self.channel = endpoint.open_channel()
        self.endpoint = endpoint
        self._on_change = on_change
        self._extents: weakref.WeakKeyDictionary[AllocatedSlots, int] = weakref.WeakKeyDictionary()
        self._call: Any = None
        self._signals: Signals | None = None
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._unsent: queue.SimpleQueue[engine_pb2.Command | None] = queue.SimpleQueue()
        self._handlers: dict[int, Handler] = {}
        self._operations: set[Stoppable] = set()
        # A registration lasts as long as any spec that has used it. The newest also outlast that, since
        # some callers make an equal spec for each request.
        self._registrations: weakref.WeakValueDictionary[bytes, _Registration] = weakref.WeakValueDictionary()
        self._by_spec: weakref.WeakKeyDictionary[ShelfSpec, _Registration] = weakref.WeakKeyDictionary()
        self._newest: deque[_Registration] = deque(maxlen=_KEPT_REGISTRATIONS)
        # Registrations that the node has yet to answer.
        self.registering: set[int] = set()
        self._hello_id = self.listen(self._on_welcome)
        self._report_kernels()
        if registered.engine:
            self.send(0, engine=registered.engine)
            self.send(0, busy_requests=registered.busy_requests)
        self.thread = threading.Thread(target=self._run, name="kvrouterd-session", daemon=True)
        self.thread.start()

    def admit(self, operation: Stoppable) -> tuple[Status, str] | None:
        """Returns the refusal, if there is one."""
        with self._lock:
            if self.failure:
                return Status.UNAVAILABLE, self.failure
            if self._unsent.qsize() >= _MAX_UNSENT_COMMANDS:
                return Status.UNAVAILABLE, "the node has stopped reading commands"
            if len(self._operations) >= MAX_OPERATIONS:
                return Status.FULL, f"{MAX_OPERATIONS} operations are in flight"
            self._operations.add(operation)
        return None

    def dismiss(self, operation: Stoppable) -> None:
        with self._lock:
            self._operations.discard(operation)

    def shelf(self, spec: ShelfSpec) -> int:
        """The shelf's handle. The first use in a session registers it."""
        with self._lock:
            if not (registration := self._by_spec.get(spec)):
                registration = self._by_spec[spec] = self._registrations.get(spec.id) or self._register(spec)
            return registration.handle

    def open_device(self, device: Any) -> None:
        """Later sessions do so too, on their own thread."""
        if device is not None:
            self._registered.devices.add(device)
            if pools := self.pools:
                pools.open(device)

    def add_kernels(self, names: set[str]) -> None:
        """Tells this node and later ones, for their status."""
        with self._lock:
            if not names <= self._registered.kernels:
                self._registered.kernels = self._registered.kernels | names
                self._report_kernels()

    def pool_number(self, device: Any) -> int:
        """The node's pool that suits tensors on a torch device, or on the host for None."""
        return pools.number_for(device) if (pools := self.pools) else 0

    def slots(self, extent: AllocatedSlots, indexes: Integers) -> engine_pb2.Slots:
        """Names slots of an allocation. Its first use in a later session takes it up again."""
        with self._lock:
            if extent not in self._extents:
                request = engine_pb2.Allocate(
                    shelf=self.shelf(extent.spec), slots=extent.slots, resume=extent.place
                )
                self.send(self.adopt(extent, next(self._ids)), allocate=request)
            return engine_pb2.Slots(allocation=self._extents[extent], indexes=pack(indexes))

    def adopt(self, extent: AllocatedSlots, handle: int) -> int:
        self._extents[extent] = handle
        finish = engine_pb2.Command(id=handle, finish=engine_pb2.Finish())
        extent.give_back = partial(self._unsent.put, finish)
        return handle

    def listen(self, handler: Handler) -> int:
        operation_id = next(self._ids)
        self._handlers[operation_id] = handler
        return operation_id

    def send(self, operation_id: int, **command: Any) -> None:
        self._unsent.put(engine_pb2.Command(id=operation_id, **command))

    def signal(self, request: engine_pb2.SessionRequest, may_overtake: bool) -> bool:
        """Sends commands that the signal socket can carry. Returns whether they went that way."""
        if may_overtake and self._signals and self._signals.send(request):
            return True
        for command in request.commands:
            self._unsent.put(command)
        return False

    def send_if_room(self, **command: Any) -> None:
        if not self.failure and self._unsent.qsize() < MAX_OPERATIONS:
            self.send(0, **command)

    def is_listening(self, operation_id: int) -> bool:
        return operation_id in self._handlers

    def forget(self, operation_id: int) -> None:
        self._handlers.pop(operation_id, None)

    def close(self, cause: str, status: Status) -> None:
        with self._lock:
            self.failure = self.failure or cause
            operations = list(self._operations)
            call = self._call
        for operation in operations:
            operation.stop(status, cause)
        if call:
            call.cancel()
        if self._signals:
            self._signals.interrupt()

    def _run(self) -> None:
        cause = "it closed the stream"
        with self.channel:
            try:
                with self._lock:
                    if not self.failure:
                        self._call = engine_pb2_grpc.EngineServiceStub(self.channel).Session(
                            self._requests(), metadata=self.endpoint.metadata()
                        )
                for response in self._call or ():
                    self._dispatch(response)
                    # It ends with the session, and the stream then says why.
                    if self._signals:
                        self._signals.serve()
            except grpc.RpcError as error:
                cause = error.details() or error.code().name
            finally:
                self._wind_up(f"node {self.endpoint}: {cause}")

    def _dispatch(self, response: engine_pb2.SessionResponse) -> None:
        for event in response.events:
            if handler := self._handlers.get(event.id):
                handler(event)

    def _wind_up(self, cause: str) -> None:
        if not self.failure:
            self._on_change(cause)
        self.close(cause, Status.UNAVAILABLE)
        self._unsent.put(None)
        self.greeted.set()
        with self._lock:
            copying = list(self._operations)
        for operation in copying:
            operation.future.wait()
        if self._signals:
            self._signals.close()
        if self.pools:
            self.pools.close()
        # Unmapped now, or a dead node's pool would take memory from the next one.
        self.pools = self._call = None
        self._handlers.clear()
        self.settled.set()

    def _requests(self) -> Iterator[engine_pb2.SessionRequest]:
        hello = engine_pb2.Hello(protocol_version=PROTOCOL_VERSION)
        yield engine_pb2.SessionRequest(commands=[engine_pb2.Command(id=self._hello_id, hello=hello)])
        self.greeted.wait()
        if not self.pools and not self.failure:
            yield engine_pb2.SessionRequest(commands=[engine_pb2.Command(stream_pages=True)])
        while (command := self._unsent.get()) is not None:
            commands = [command]
            size_bytes = command.ByteSize()
            while size_bytes < MAX_MESSAGE_BYTES // 8 and not self._unsent.empty():
                if (command := self._unsent.get()) is None:
                    return
                commands.append(command)
                size_bytes += command.ByteSize()
            yield engine_pb2.SessionRequest(commands=commands)

    def _register(self, spec: ShelfSpec) -> _Registration:
        registration = self._registrations[spec.id] = _Registration(self.listen(self._on_registered))
        self._newest.append(registration)
        self.registering.add(registration.handle)
        self.send(registration.handle, register=spec.to_message())
        finish = engine_pb2.Command(id=registration.handle, finish=engine_pb2.Finish())
        weakref.finalize(registration, self._unsent.put, finish).atexit = False
        return registration

    def _report_kernels(self) -> None:
        report = engine_pb2.Kernels(process_id=os.getpid(), names=sorted(self._registered.kernels))
        self.send(0, kernels=report)

    def _on_registered(self, event: engine_pb2.Event) -> None:
        self.registering.discard(event.id)
        self.forget(event.id)

    def _on_welcome(self, event: engine_pb2.Event) -> None:
        self.verify_checksums = event.welcome.verify_checksums
        if self.endpoint.socket_path:
            try:
                self.pools = MappedPools(event.welcome, self.endpoint.socket_path)
            except (OSError, ValueError) as error:
                log.warning(
                    "cannot map the node's pool, so pages go through gRPC, which is slower: %s", error
                )
        for device in self._registered.devices.copy():
            try:
                bind_thread(device)
                self.open_device(device)
            except (OSError, RuntimeError) as error:
                log.warning("cannot use the node's pools from %s: %s", device, error)
        if self.pools and event.welcome.signal_path:
            self.socket_takes_all_commands = event.welcome.socket_takes_all_commands
            self._signals = Signals(self._workers, self._dispatch)
            self._signals.connect(
                self.pools.path.with_name(Path(event.welcome.signal_path).name),
                event.welcome.signal_key,
                lambda: self.failure is not None,
            )
        self._on_change(None)
        self.greeted.set()
        if self.pools:
            threading.Thread(
                target=self._populate, args=(self.pools,), name="kvrouterd-populate", daemon=True
            ).start()
        else:
            self.settled.set()

    def _populate(self, pools: MappedPools) -> None:
        for start in range(0, len(pools.host), _POPULATE_BYTES):
            if not self.failure:
                populate(pools.host[start : start + _POPULATE_BYTES])
        self.settled.set()
