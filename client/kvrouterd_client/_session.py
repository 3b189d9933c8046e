"""One stream to the node, with the pool that it maps. When it breaks, its operations end."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Protocol

import grpc

from kvrouterd_client._identity import ShelfSpec
from kvrouterd_client._pool import MappedPool, populate
from kvrouterd_client._proto import engine_pb2, engine_pb2_grpc
from kvrouterd_client._results import Status
from kvrouterd_client._wire import (
    GRPC_OPTIONS,
    MAX_MESSAGE_BYTES,
    MAX_OPERATIONS,
    PROTOCOL_VERSION,
    unix_target,
)

_MAX_UNSENT_COMMANDS = 4 * MAX_OPERATIONS
_POPULATE_BYTES = 64 << 20

Handler = Callable[[engine_pb2.Event], None]


class Stoppable(Protocol):
    future: Future[Any]

    def stop(self, status: Status, detail: str) -> None: ...


class Session:
    """Commands may be sent from the start: they queue behind Hello. Handlers run on the session's thread."""

    def __init__(self, socket_path: Path, on_change: Callable[[str | None], None]) -> None:
        self.failure: str | None = None
        # Set once the pool is mapped and faulted in, or the session has failed.
        self.settled = threading.Event()
        self.backpressure_until_s = 0.0
        self._socket_path, self._on_change = socket_path, on_change
        self._pool: MappedPool | None = None
        self._call: Any = None
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._unsent: queue.SimpleQueue[engine_pb2.Command | None] = queue.SimpleQueue()
        self._handlers: dict[int, Handler] = {}
        self._operations: set[Stoppable] = set()
        self._shelves: dict[bytes, int] = {}
        self.send(self.listen(self._on_welcome), hello=engine_pb2.Hello(protocol_version=PROTOCOL_VERSION))
        self.thread = threading.Thread(target=self._run, name="kvrouterd-session", daemon=True)
        self.thread.start()

    @property
    def pool(self) -> MappedPool:
        assert self._pool, "the node sends Welcome first, and the mapping outlasts every operation"
        return self._pool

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
            if spec.id not in self._shelves:
                self._shelves[spec.id] = next(self._ids)
                self.send(self._shelves[spec.id], register=spec.to_message())
            return self._shelves[spec.id]

    def listen(self, handler: Handler) -> int:
        operation_id = next(self._ids)
        self._handlers[operation_id] = handler
        return operation_id

    def send(self, operation_id: int, **command: Any) -> None:
        self._unsent.put(engine_pb2.Command(id=operation_id, **command))

    def send_if_room(self, **command: Any) -> None:
        if not self.failure and self._unsent.qsize() < MAX_OPERATIONS:
            self.send(0, **command)

    def forget(self, operation_id: int) -> None:
        self._handlers.pop(operation_id, None)

    def close(self, cause: str, status: Status) -> None:
        with self._lock:
            self.failure = self.failure or cause
            operations, call = list(self._operations), self._call
        for operation in operations:
            operation.stop(status, cause)
        if call:
            call.cancel()

    def _run(self) -> None:
        cause = "it closed the stream"
        with grpc.insecure_channel(unix_target(self._socket_path), options=GRPC_OPTIONS) as channel:
            try:
                with self._lock:
                    if not self.failure:
                        self._call = engine_pb2_grpc.EngineServiceStub(channel).Session(self._requests())
                for response in self._call or ():
                    self._dispatch(response)
            except grpc.RpcError as error:
                cause = error.details() or error.code().name
            except (OSError, ValueError) as error:
                cause = f"cannot map its pool: {error}"
            finally:
                self._wind_up(f"node unix:{self._socket_path}: {cause}")

    def _dispatch(self, response: engine_pb2.SessionResponse) -> None:
        for event in response.events:
            if handler := self._handlers.get(event.id):
                handler(event)

    def _wind_up(self, cause: str) -> None:
        if not self.failure:
            self._on_change(cause)
        self.close(cause, Status.UNAVAILABLE)
        self._unsent.put(None)
        with self._lock:
            copying = [operation.future for operation in self._operations]
        wait(copying)
        if self._pool:
            self._pool.unlock()
        # Unmapped now, or a dead node's pool would take memory from the next one.
        self._pool = self._call = None
        self._handlers.clear()
        self.settled.set()

    def _requests(self) -> Iterator[engine_pb2.SessionRequest]:
        while (command := self._unsent.get()) is not None:
            commands, size_bytes = [command], command.ByteSize()
            while size_bytes < MAX_MESSAGE_BYTES // 4 and not self._unsent.empty():
                if (command := self._unsent.get()) is None:
                    return
                commands.append(command)
                size_bytes += command.ByteSize()
            yield engine_pb2.SessionRequest(commands=commands)

    def _on_welcome(self, event: engine_pb2.Event) -> None:
        self._pool = pool = MappedPool(event.welcome, self._socket_path)
        self._on_change(None)
        threading.Thread(target=self._populate, args=(pool,), name="kvrouterd-populate", daemon=True).start()

    def _populate(self, pool: MappedPool) -> None:
        for start in range(0, len(pool.pages), _POPULATE_BYTES):
            if not self.failure:
                populate(pool.pages[start : start + _POPULATE_BYTES])
        self.settled.set()
