"""What lookups, stores and loads share: a deadline, and one end after which nothing touches the tensors."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from kvrouterd_client._copy.devices import EngineEvents
from kvrouterd_client._copy.job import new_stop_flag
from kvrouterd_client._layout.layout import Layout
from kvrouterd_client._protocol import tracing
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.results import Result, Status
from kvrouterd_client._protocol.spans import NO_SPAN
from kvrouterd_client._session.connection import Connection
from kvrouterd_client._session.future import LightFuture
from kvrouterd_client._session.session import Handler, Session

log = logging.getLogger("kvrouterd_client")


Outcome = TypeVar("Outcome", bound=Result)


@dataclass(frozen=True, eq=False)
class Scope:
    """What the operations of one registration share."""

    client: object  # Held so that it stays open.
    connection: Connection
    layout: Layout


class Operation(ABC, Generic[Outcome]):
    """One request in flight.

    All work happens inside `step`. Any thread may call `stop`, which takes effect between steps.
    """

    session: Session
    # Set it from a step. Every later event then goes through the workers' lane for loads.
    is_bulk = False
    # Whether it reads or writes the engine's tensors, and so must follow the engine's queued work.
    uses_slots = False
    # An operation with no name has no span.
    span_name = ""
    span = NO_SPAN

    def __init__(self, scope: Scope, timeout_s: float) -> None:
        self.future: LightFuture[Outcome] = LightFuture()
        self._scope = scope
        self._connection = scope.connection
        self.layout = scope.layout
        self._timeout_s = timeout_s
        self._deadline_s = time.monotonic() + timeout_s
        self._lock = threading.RLock()
        self._steps_running = 0
        self._ids: list[int] = []
        self._stopped: tuple[Status, str] | None = None
        # Ends a long copy early.
        self.stop_flag = new_stop_flag()
        self.engine_events: dict[Any, Any] = {}

    def start(self) -> None:
        if tracing.tracer and self.span_name:
            self.span = tracing.operation_span(self.span_name)
        self.session = self._connection.session()
        if self.uses_slots and self.layout.devices:
            self.engine_events = EngineEvents(self.layout.devices)
        self.step(self._admit)

    def step(self, work: Callable[..., None], *arguments: object) -> None:
        with self._lock:
            if self._stopped:
                return
            self._steps_running += 1
        try:
            work(*arguments)
        except Exception as error:
            log.exception("a kvrouterd operation failed")
            self.stop(Status.UNAVAILABLE, f"{type(error).__name__}: {error}")
        finally:
            with self._lock:
                self._steps_running -= 1
                ends = self._stopped is not None and not self._steps_running
            if ends:
                self._end()

    def stop(self, status: Status, detail: str = "") -> None:
        with self._lock:
            if self._stopped:
                return
            self._stopped = status, detail
            if self._steps_running:
                self.stop_flag[0] = 1
                return
        self._end()

    def listen(self, handler: Handler) -> int:
        """Returns a new id for commands. Its events reach `handler`, each as a step, until the end."""
        operation_id = self.session.listen(partial(self._take_event, handler))
        self._ids.append(operation_id)
        return operation_id

    def in_background(self, work: Callable[[], None]) -> None:
        if not self._stopped:
            self._connection.workers.stores.put(partial(self.step, work))

    @property
    def remaining_ms(self) -> int:
        return max(0, round(1000 * (self._deadline_s - time.monotonic())))

    @abstractmethod
    def _begin(self) -> None:
        """Sends the first commands."""

    @abstractmethod
    def _conclude(self, status: Status, detail: str) -> Outcome:
        """Closes what is still open on the node. Called once, with no step running."""

    def _take_event(self, handler: Handler, event: engine_pb2.Event) -> None:
        # A streamed chunk carries its bytes, and only reading them slowly holds the node back.
        if self.is_bulk and self.session.pools:
            self._connection.workers.loads.put(partial(self._take_queued_event, handler, event))
        else:
            self.step(handler, event)

    def _take_queued_event(self, handler: Handler, event: engine_pb2.Event) -> None:
        # An earlier event may have closed its command, whose claims are then gone.
        if self.session.is_listening(event.id):
            self.step(handler, event)

    def _admit(self) -> None:
        if refusal := self.session.admit(self):
            self.stop(*refusal)
        else:
            self._connection.deadlines.add(self._deadline_s, self._expire)
            self._begin()

    def _expire(self) -> None:
        self.stop(Status.TIMEOUT, f"not done in {self._timeout_s:g} s")

    def _end(self) -> None:
        assert self._stopped
        result = self._conclude(*self._stopped)
        for operation_id in self._ids:
            self.session.forget(operation_id)
        self._connection.deadlines.discard(self._expire)
        self.session.dismiss(self)
        if self.span.is_recording:
            self.span.end(result.status.value, pages=result.pages, rank=self.layout.rank)
        self.future.set(result)
