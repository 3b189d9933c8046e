"""A store in the client: copies slots into reserved space, checksums the copies, and seals them."""

from functools import partial

import numpy as np

from kvrouterd_client._connection import Connection
from kvrouterd_client._copying import steps
from kvrouterd_client._identity import band_digests
from kvrouterd_client._leg import Leg
from kvrouterd_client._operation import Operation
from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._results import WIRE_STATUS, Result, Status, status_from_wire
from kvrouterd_client._wire import Integers, join_hashes, pack, unpack_integers

# Copied in one step. Between steps, a cancel takes effect and other stores get a turn.
_SLICE_BYTES = 32 << 20


class Storing(Operation):
    def __init__(self, connection: Connection, timeout_s: float, owner: object, leg: Leg) -> None:
        super().__init__(connection, timeout_s, owner)
        self._leg = leg
        self._operation_id = 0
        self._held_pages = 0
        self._open = False

    def _begin(self) -> None:
        request = engine_pb2.Store(
            shelf=self.session.shelf(self._leg.spec), hashes=join_hashes(self._leg.hashes)
        )
        self._operation_id, self._open = self.session.new_id(), True
        self.session.open(self._operation_id, partial(self.step, self._on_event), store=request)

    def _on_event(self, event: engine_pb2.Event) -> None:
        if event.HasField("end"):
            self._held_pages = max(self._held_pages, event.end.pages)
            self.stop(status_from_wire(event.end.status), event.end.detail)
        else:
            self._held_pages = event.reserved.held_pages
            self._go_on(unpack_integers(event.reserved.positions), unpack_integers(event.reserved.offsets))

    def _go_on(self, positions: Integers, offsets: Integers) -> None:
        if len(positions):
            self._connection.copier.submit(self.step, self._write_slice, positions, offsets)
        else:
            self._finish(Status.OK)

    def _write_slice(self, positions: Integers, offsets: Integers) -> None:
        leg, spec = self._leg, self._leg.spec
        count, bands = max(1, _SLICE_BYTES // spec.page_bytes), len(spec.band_bytes)
        slots = leg.slots[positions[:count]]
        checksums = spec.checksum_masks([leg.hashes[position] for position in positions[:count].tolist()])
        for first, last, pages in steps(self.session.pool.pages, offsets[:count], spec.page_bytes, bands):
            for band in range(bands):
                rows = pages[:, spec.band_starts[band] : spec.band_starts[band + 1]]
                leg.plan.gather(band, rows, slots[first:last])
                checksums[first:last, band] ^= np.array(band_digests(rows), np.uint64)
        self.session.send(self._operation_id, seal=engine_pb2.Seal(checksums=pack(checksums)))
        if not self._stopped:
            self._go_on(positions[count:], offsets[count:])

    def _finish(self, status: Status) -> None:
        if self._open:
            self._open = False
            self.session.send(self._operation_id, finish=engine_pb2.Finish(status=WIRE_STATUS[status]))

    def _conclude(self, status: Status, detail: str) -> Result:
        self._finish(status)
        self.session.forget(self._operation_id)
        return Result(pages=self._held_pages, status=status, detail=detail)
