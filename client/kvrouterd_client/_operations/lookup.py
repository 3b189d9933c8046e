"""Asking the node which pages exist."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvrouterd_client._layout.layout import Availability, Layout
from kvrouterd_client._operations.operation import Operation, Scope
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.identity import Shard
from kvrouterd_client._protocol.results import LookupResult, Status, status_from_wire
from kvrouterd_client._protocol.wire import Flags, fill_hashes


class Survey:
    """One Lookup command, as a stage of any operation. `on_answer` runs once the fields are set."""

    def __init__(
        self, operation: Operation[Any], layout: Layout, hashes: list[bytes], hint_json: str = ""
    ) -> None:
        self._hint_json = hint_json
        self.present: dict[Shard, Flags] = {}
        self._operation = operation
        self._layout = layout
        self._hashes = hashes
        self._answer = engine_pb2.Coverage()
        self._waiting_id: int | None = None

    def ask(self, on_answer: Callable[[], None], wait: bool = False) -> None:
        operation = self._operation
        layout = self._layout

        def on_event(event: engine_pb2.Event) -> None:
            self._waiting_id = None
            if event.HasField("end"):
                operation.stop(status_from_wire(event.end.status), event.end.detail)
                return
            self._answer = event.coverage
            for entry in event.coverage.shards:
                self.present[Shard.from_message(entry.shard)] = np.frombuffer(entry.present, np.bool_)
            on_answer()

        session = operation.session
        message = engine_pb2.SessionRequest()
        request = (command := message.commands.add(id=operation.listen(on_event))).lookup
        request.shelves.extend(map(session.shelf, layout.specs))
        request.first_pages.extend(layout.first_pages(len(self._hashes) * layout.page_tokens))
        fill_hashes(request.hashes, self._hashes)
        request.timeout_ms = operation.remaining_ms
        request.wait = wait
        request.hint_json = self._hint_json
        if operation.span.is_recording:
            request.traceparent = operation.span.traceparent
        self._waiting_id = command.id if wait else None
        session.signal(message, may_overtake=not session.registering)

    def abandon(self) -> None:
        if self._waiting_id:
            self._operation.session.send(
                self._waiting_id, finish=engine_pb2.Finish(status=common_pb2.STATUS_CANCELLED)
            )

    def availability(self) -> Availability:
        return Availability(self._layout, self.present, len(self._hashes))

    def outcome(self, usable_pages: int) -> tuple[Status, str]:
        if usable_pages == len(self._hashes):
            return Status.OK, ""
        if self._answer.router_error:
            return Status.UNAVAILABLE, self._answer.router_error
        return (
            Status.MISS,
            self._answer.difference or f"no longer prefix than {usable_pages} pages is held in full",
        )


class LookupOperation(Operation[LookupResult]):
    """A lookup of the longest prefix that exists."""

    span_name = "client.lookup"

    def __init__(self, scope: Scope, timeout_s: float, hashes: list[bytes], hint_json: str) -> None:
        super().__init__(scope, timeout_s)
        self._survey = Survey(self, scope.layout, hashes, hint_json)
        self._prefixes: Sequence[int] = ()
        self._present: Sequence[bool] = ()

    def _begin(self) -> None:
        self._survey.ask(self._on_answer)

    def _on_answer(self) -> None:
        availability = self._survey.availability()
        self._prefixes = availability.prefixes()
        self._present = availability.present()
        self.stop(*self._survey.outcome(self._pages))

    @property
    def _pages(self) -> int:
        return self._prefixes[-1] if self._prefixes else 0

    def _conclude(self, status: Status, detail: str) -> LookupResult:
        return LookupResult(
            pages=self._pages, status=status, detail=detail, prefixes=self._prefixes, present=self._present
        )
