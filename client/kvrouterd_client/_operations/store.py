"""A store in the client: copies slots into reserved space, checksums the copies, and seals them."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kvrouterd_client._copy.devices import EngineEvents
from kvrouterd_client._copy.job import Direction, Job, Pages
from kvrouterd_client._copy.threads import threads_for
from kvrouterd_client._layout.layout import Leg
from kvrouterd_client._operations.operation import Operation, Scope
from kvrouterd_client._protocol.arguments import check_layer
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.results import WIRE_STATUS, Result, Status, status_from_wire
from kvrouterd_client._protocol.wire import join_hashes, pack, unpack_integers
from kvrouterd_client._session.mapping import LapsedError

# Copied in one step. Between steps, the pages are sealed and other stores get a turn.
_SLICE_BYTES = 256 << 20
_STREAMED_SLICE_BYTES = 2 << 20


class LegStore:
    """One leg of a store.

    It passes over its pages with whatever bands are ready, and seals them on the last pass.
    """

    def __init__(self, store: Operation[Any], leg: Leg, ready_bands: int, on_end: Callable[[], None]) -> None:
        self.leg = leg
        self.held_pages = 0
        self.outcome: tuple[Status, str] | None = None
        self._store = store
        self._ready_bands = ready_bands
        self._on_end = on_end
        self._operation_id: int | None = None
        self._reserved = False
        # A signal may overtake the stream, so it is sent only when no earlier command can still be there.
        self._has_arrived = self._has_used_stream = False
        # From here on, only the lane for stores uses them.
        self._pass = range(0)
        self._next_page = 0

    def ask(self, hold: engine_pb2.Hold | None, in_place: bool = False) -> None:
        session = self._store.session
        leg = self.leg
        request = engine_pb2.Store(
            shelf=session.shelf(leg.spec),
            hashes=join_hashes(leg.hashes),
            hold=hold,
            timeout_ms=self._store.remaining_ms,
            pool=session.pool_number(leg.group.device),
        )
        if in_place and leg.extent:
            leg.extent.published[leg.slots] = True
            request.slots.CopyFrom(session.slots(leg.extent, leg.slots))
        self._operation_id = self._store.listen(self._on_event)
        # A handoff must follow the stream's settlements, and a publication what it has said of the slots.
        may_overtake = session.socket_takes_all_commands and not (hold or in_place or session.registering)
        command = engine_pb2.Command(id=self._operation_id, store=request)
        if session.signal(engine_pb2.SessionRequest(commands=[command]), may_overtake):
            self._has_arrived = True

    def awaits_bands(self, bands: int) -> bool:
        return bands > self._ready_bands

    def bands_ready(self, bands: int) -> None:
        if self.awaits_bands(bands):
            self._ready_bands = bands
            self._store.in_background(self._write_slice)

    def finish(self, status: Status, *earlier: engine_pb2.Command) -> None:
        if operation_id := self._operation_id:
            self._operation_id = None
            finish = engine_pb2.Finish(status=WIRE_STATUS[status])
            self._send(*earlier, engine_pb2.Command(id=operation_id, finish=finish))

    def _send(self, *commands: engine_pb2.Command) -> None:
        session = self._store.session
        may_overtake = session.socket_takes_all_commands and self._has_arrived and not self._has_used_stream
        if not session.signal(engine_pb2.SessionRequest(commands=commands), may_overtake):
            self._has_used_stream = True

    def _on_event(self, event: engine_pb2.Event) -> None:
        if event.HasField("end"):
            if event.end.backpressure_ms:
                self._store.session.backpressure_until_s = time.monotonic() + event.end.backpressure_ms / 1000
            self.held_pages = max(self.held_pages, event.end.pages)
            self.outcome = status_from_wire(event.end.status), event.end.detail
            self._on_end()
            return
        self.held_pages = event.reserved.held_pages
        self._has_arrived = True
        positions = unpack_integers(event.reserved.positions)
        if not len(positions):
            self.finish(Status.OK)
            return
        self._offsets = unpack_integers(event.reserved.offsets)
        self._slots = self.leg.slots[positions]
        self._checksums = self.leg.spec.checksum_masks([self.leg.hashes[page] for page in positions.tolist()])
        self._generation = event.reserved.generation
        self._in_place = event.reserved.in_place
        self._reserved = True
        self._store.in_background(self._write_slice)

    def _write_slice(self) -> None:
        spec = self.leg.spec
        bands = len(self.leg.spec.band_bytes)
        pools = self._store.session.pools
        # A streamed page travels whole, so it waits for its last band.
        if not self._next_page and self._reserved and (pools or self._ready_bands == bands):
            self._pass = range(self._pass.stop, self._ready_bands)
        if not self._pass:
            return
        pass_bytes = spec.band_starts[self._pass.stop] - spec.band_starts[self._pass.start]
        slice_pages = max(1, (_SLICE_BYTES if pools else _STREAMED_SLICE_BYTES) // pass_bytes)
        taken = slice(self._next_page, self._next_page + slice_pages)
        seal = engine_pb2.Seal()
        offsets = self._offsets[taken]
        slots = self._slots[taken]
        if not pools:
            data = np.empty(len(offsets) * spec.page_bytes, np.uint8)
            pages = self._write([Pages(data, spec.page_bytes * np.arange(len(offsets)), slots)], 1)
            seal.data = data[: pages * spec.page_bytes].tobytes()
        else:
            try:
                with pools.writing(offsets, spec.page_bytes, self._generation):
                    by_pool = pools.pages(offsets + spec.band_starts[self._pass.start], slots)
                    pages = self._write(by_pool, threads_for(len(offsets) * pass_bytes))
            except LapsedError:
                self._store.stop(Status.UNAVAILABLE, "the node took its space back")
                return
        # Fewer pages than were taken means that the store is stopping. Those are still worth sealing.
        written = slice(taken.start, taken.start + pages)
        is_pass_done = written.stop == len(self._slots)
        self._next_page = 0 if is_pass_done else written.stop
        if self._pass.stop == bands and self._operation_id and pages:
            seal.checksums = pack(self._checksums[written])
            command = engine_pb2.Command(id=self._operation_id, seal=seal)
            if is_pass_done:
                self.finish(Status.OK, command)
                return
            self._send(command)
        self._store.in_background(self._write_slice)

    def _write(self, pages_by_pool: Iterable[Pages], threads: int) -> int:
        """Writes this pass's bands from `_next_page` on, and adds their digests. Returns the pages done."""
        store = self._store
        bands = self._pass
        job = Job(
            Direction.STORE,
            bands,
            in_place=self._in_place,
            threads=threads,
            stop=store.stop_flag,
            engine_events=store.engine_events,
        )
        digests = self.leg.plan.run(job, pages_by_pool)
        self._checksums[self._next_page : self._next_page + len(digests), bands.start : bands.stop] ^= digests
        return len(digests)


class StoreOperation(Operation[Result]):
    """A store of the engine's slots into the node's pool."""

    uses_slots = True
    span_name = "client.store"

    def __init__(
        self,
        scope: Scope,
        timeout_s: float,
        legs: list[Leg],
        tokens: int,
        layerwise: bool,
        in_place: bool = False,
    ) -> None:
        super().__init__(scope, timeout_s)
        self._tokens = tokens
        self._in_place = in_place
        self._hold: engine_pb2.Hold | None = None
        self._leg_stores = [
            LegStore(self, leg, 0 if layerwise else len(leg.group.bands), self._on_end) for leg in legs
        ]

    def layer_ready(self, layer: int) -> None:
        check_layer(layer, self.layout.layer_count)
        for leg_store in self._leg_stores:
            if leg_store.awaits_bands(bands := leg_store.leg.group.bands_ended_by(layer)):
                self.engine_events = EngineEvents(self.layout.devices)
                self.step(leg_store.bands_ready, bands)

    def _begin(self) -> None:
        for leg_store in list(self._leg_stores):
            leg_store.ask(self._hold, self._in_place)

    def _on_end(self) -> None:
        outcomes = [leg_store.outcome for leg_store in self._leg_stores if leg_store.outcome]
        if len(outcomes) == len(self._leg_stores):
            self._on_legs_stored(
                *next((outcome for outcome in outcomes if outcome[0] is not Status.OK), outcomes[0])
            )

    def _on_legs_stored(self, status: Status, detail: str) -> None:
        self.stop(status, detail)

    def _conclude(self, status: Status, detail: str) -> Result:
        for leg_store in self._leg_stores:
            leg_store.finish(status)
        progress = ((leg_store.leg, leg_store.held_pages) for leg_store in self._leg_stores)
        return Result(pages=self.layout.counted_pages(self._tokens, progress), status=status, detail=detail)
