"""A lookup in the client."""

from functools import partial

import numpy as np

from kvrouterd_client._connection import Connection
from kvrouterd_client._identity import Shard, ShelfSpec, whole_pages
from kvrouterd_client._operation import Operation
from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._results import Result, Status, status_from_wire
from kvrouterd_client._wire import join_hashes, leading_true


class Looking(Operation):
    def __init__(
        self, connection: Connection, timeout_s: float, owner: object, spec: ShelfSpec, hashes: list[bytes]
    ) -> None:
        super().__init__(connection, timeout_s, owner)
        self._spec, self._hashes = spec, hashes
        self._operation_id = self._pages = 0

    def _begin(self) -> None:
        request = engine_pb2.Lookup(
            shelves=[self.session.shelf(self._spec)],
            hashes=join_hashes(self._hashes),
            timeout_ms=self.remaining_ms,
        )
        self._operation_id = self.session.new_id()
        self.session.open(self._operation_id, partial(self.step, self._on_event), lookup=request)

    def _on_event(self, event: engine_pb2.Event) -> None:
        if event.HasField("end"):
            return self.stop(status_from_wire(event.end.status), event.end.detail)
        present = {
            Shard.from_message(entry.shard): np.frombuffer(entry.present, np.bool_)
            for entry in event.coverage.shards
        }
        self._pages = leading_true(whole_pages(present, self._spec.shard, len(self._hashes)))
        if self._pages == len(self._hashes):
            return self.stop(Status.OK)
        if event.coverage.router_error:
            return self.stop(Status.UNAVAILABLE, event.coverage.router_error)
        return self.stop(Status.MISS, f"no node holds all of page {self._pages}")

    def _conclude(self, status: Status, detail: str) -> Result:
        self.session.forget(self._operation_id)
        return Result(pages=self._pages, status=status, detail=detail)
