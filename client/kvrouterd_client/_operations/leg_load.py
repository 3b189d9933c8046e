"""One leg of a load: asks for it, takes each chunk in turn, and asks again after a corrupt page."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from kvrouterd_client._copy.devices import wait_for_engine
from kvrouterd_client._copy.job import Direction, Job, Pages
from kvrouterd_client._copy.threads import threads_for
from kvrouterd_client._layout.layout import Leg
from kvrouterd_client._operations.operation import Operation
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.results import WIRE_STATUS, Status, status_from_wire
from kvrouterd_client._protocol.wire import fill_hashes, leading_true, unpack_digests, unpack_integers

# Each corrupt page, or lapsed claim, costs one. The next attempt asks another source.
_MAX_ATTEMPTS = 4


class LoadOptions(NamedTuple):
    """What the caller has asked of a load, beside its pages."""

    keep: bool | None = None
    layerwise: bool = False
    hint_json: str = ""
    # Whether ranks that share a shard, and seldom ask at the same instant, should find it still here.
    linger: bool = False
    # If not 0, the pages are checked where they lie, and stay claimed for this long.
    hold_s: float = 0.0
    # Whether the node may write the slots itself, where it allocated them.
    direct: bool = False


class LegLoad:
    """One leg of a load. A band is settled once its count of valid pages can no longer change."""

    def __init__(
        self, load: Operation[Any], leg: Leg, options: LoadOptions, on_progress: Callable[[], None]
    ) -> None:
        self.leg = leg
        self.valid_pages = [0] * len(leg.spec.band_bytes)
        self.settled_bands = 0
        self.outcome: tuple[Status, str] | None = None
        self._load = load
        self._on_progress = on_progress
        self._options = options
        # Of a claim: the chunks that it holds.
        self.chunks: list[engine_pb2.Chunk] = []
        self._operation_id: int | None = None
        # An attempt that the node will have heard of before any later signal.
        self._arrived_id = 0
        self._attempts = self._first_page = 0
        self._bad_copies: list[tuple[int, int]] = []
        self._corrupt_page: int | None = None

    @property
    def is_direct(self) -> bool:
        return self._options.direct and self.leg.extent is not None

    def ask(self) -> None:
        if self.is_direct and self.leg.group.device is not None:
            self._load.in_background(self._ask_after_engine)
        else:
            self._ask()

    def _ask_after_engine(self) -> None:
        """The node cannot wait on the engine's stream, whose queued work may still use the slots."""
        if wait_for_engine(self._load.engine_events, self._load.stop_flag):
            self._ask()

    def _ask(self) -> None:
        load = self._load
        options = self._options
        leg = self.leg
        session = self._load.session
        self._attempts = self._attempts + 1
        self._first_page = self.valid_pages[-1]
        # Filled in place, since protobuf copies each message that it is given.
        message = engine_pb2.SessionRequest()
        hashes = leg.hashes[self._first_page :]
        request = (command := message.commands.add()).load
        request.shelf = session.shelf(leg.spec)
        request.timeout_ms = load.remaining_ms
        fill_hashes(request.hashes, hashes)
        request.layerwise = options.layerwise
        request.hint_json = options.hint_json
        request.linger = options.linger and leg.spec.shard.ranks < load.layout.ranks
        request.hold_ms = math.ceil(1000 * options.hold_s)
        request.pool = session.pool_number(leg.group.device)
        for source, page in self._bad_copies:
            if page >= self._first_page:
                request.avoid.add(source=source, page=page - self._first_page)
        if is_direct := options.direct and leg.extent:
            request.slots.CopyFrom(session.slots(leg.extent, leg.slots[self._first_page :]))
        if options.keep is not None:
            request.keep = options.keep
        if load.span.is_recording:
            request.traceparent = load.span.traceparent
        command.id = self._operation_id = load.listen(self._on_event)
        # A direct load must follow whatever the stream has said about its slots.
        if session.signal(message, may_overtake=not (is_direct or session.registering)):
            self._arrived_id = command.id

    def finish(self, status: Status, detail: str) -> None:
        if self.outcome:
            return
        if self.valid_pages[-1] == len(self.leg.hashes):
            status = Status.OK
            detail = ""
        elif self.valid_pages[-1] == self._corrupt_page and status is not Status.CANCELLED:
            status = Status.CORRUPT
            detail = f"page {self._in_request(self._corrupt_page)} did not match its checksum"
        elif status is Status.OK:
            status = Status.MISS
            detail = f"an earlier band lacked page {self.valid_pages[-1]}"
        self.outcome = status, detail
        if not self.chunks:
            self.let_go()
        self.settled_bands = len(self.valid_pages)
        self._on_progress()

    def let_go(self) -> None:
        assert self.outcome
        self._close_attempt(Status.MISS if self.outcome[0] is Status.CORRUPT else self.outcome[0])

    def _on_event(self, event: engine_pb2.Event) -> None:
        self._arrived_id = event.id
        if self.outcome:
            return
        if event.end.status == common_pb2.STATUS_CORRUPT:  # Found by the node, as it streamed the page.
            self._corrupt_page = self._first_page + event.end.pages
            self._try_again(Status.CORRUPT, "")
        elif event.HasField("end"):
            self.finish(status_from_wire(event.end.status), event.end.detail)
        else:
            self._on_chunk(event.chunk)

    def _on_chunk(self, chunk: engine_pb2.Chunk) -> None:
        session = self._load.session
        band = chunk.first_band
        if band > self.settled_bands:
            self.settled_bands = band
            self._on_progress()
        # A later attempt repeats bands and pages that the engine may be reading by now.
        first_page = self._first_page + chunk.first_page
        limit = self.valid_pages[band - 1] if band else len(self.leg.hashes)
        start = self.valid_pages[band]
        stop = min(first_page + len(chunk.offsets) // 8, limit)
        if band == self.settled_bands and first_page <= start < stop:
            copy = self._traced_copy if self._load.span.is_recording else self._copy
            intact_pages, is_corrupt = copy(chunk, start - first_page, start, stop)
            intact_stop = start + intact_pages
            if session.pools and not chunk.in_place and session.pools.generation != chunk.generation:
                return self._try_again(Status.UNAVAILABLE, "the node took its pages back during the copy")
            self.valid_pages[band : band + chunk.bands] = [intact_stop] * chunk.bands
            if self._options.hold_s and intact_stop > start:
                self.chunks.append(chunk)
            if intact_stop < stop:
                if not is_corrupt:
                    return None
                self._corrupt_page = intact_stop
                was_here = chunk.were_here and chunk.were_here[intact_stop - first_page]
                self._bad_copies.append((0 if was_here else _peer_of(chunk), intact_stop))
                return self._try_again(Status.CORRUPT, "")
            if self.valid_pages[-1] == len(self.leg.hashes):
                return self.finish(Status.OK, "")
            if stop == limit:
                self.settled_bands = band + chunk.bands
                self._on_progress()
        if self._operation_id and session.pools and not self._options.hold_s:
            message = engine_pb2.SessionRequest()
            message.commands.add(id=self._operation_id).release.SetInParent()
            session.signal(message, may_overtake=True)
        return None

    def _traced_copy(
        self, chunk: engine_pb2.Chunk, skipped_pages: int, start: int, stop: int
    ) -> tuple[int, bool]:
        with self._load.span.child("client.copy") as span:
            pages, is_corrupt = self._copy(chunk, skipped_pages, start, stop)
            row_bytes = sum(self.leg.spec.band_bytes[chunk.first_band : chunk.first_band + chunk.bands])
            span.set(first_page=start, band=chunk.first_band, pages=pages, bytes=pages * row_bytes)
            span.end("corrupt" if is_corrupt else "ok" if pages == stop - start else "cancelled")
        return pages, is_corrupt

    def _copy(self, chunk: engine_pb2.Chunk, skipped_pages: int, start: int, stop: int) -> tuple[int, bool]:
        """Copies the leg's pages from `start` to `stop`, unless the load stops first.

        Returns how many leading ones arrived intact, and whether the next is corrupt.
        """
        load = self._load
        leg = self.leg
        session = self._load.session
        bands = range(chunk.first_band, chunk.first_band + chunk.bands)
        row_bytes = leg.spec.band_starts[bands.stop] - leg.spec.band_starts[bands.start]
        is_last = stop == len(leg.hashes) and bands.stop == len(self.valid_pages)
        job = Job(
            Direction.LOAD,
            bands,
            in_place=bool(self._options.hold_s) or chunk.in_place,
            wants_digests=session.verify_checksums,
            threads=threads_for(
                (stop - start) * row_bytes, is_node_busy=bool(_peer_of(chunk)) and not is_last
            ),
            stop=load.stop_flag,
            engine_events=load.engine_events,
        )
        if job.in_place and not job.wants_digests:
            return stop - start, False
        taken = range(skipped_pages, skipped_pages + stop - start)
        slots = leg.slots[start:stop]
        pages: Iterable[Pages]
        if session.pools:
            pages = session.pools.pages(unpack_integers(chunk.offsets)[taken.start : taken.stop], slots)
        else:
            pages = [Pages(np.frombuffer(chunk.data, np.uint8), row_bytes * np.array(taken), slots)]
        digests = leg.plan.run(job, pages)
        if not job.wants_digests:
            return len(digests), False
        checksums = unpack_digests(chunk.checksums)[taken.start * len(bands) :][: digests.size].tolist()
        expected = leg.spec.unmask(leg.hashes[start : start + len(digests)], bands, checksums)
        if digests.T.tolist() == expected:
            return len(digests), False
        return leading_true((np.array(expected, np.uint64) == digests.T).all(axis=0)), True

    def _try_again(self, status: Status, detail: str) -> None:
        self._close_attempt(status)
        if self._options.hold_s:  # Its claims went with the attempt.
            self.valid_pages = [0] * len(self.valid_pages)
            self.settled_bands = 0
            self.chunks = []
        # A new attempt writes every band again, and the engine may be reading the early ones in place.
        if self._attempts < _MAX_ATTEMPTS and not (self.is_direct and self._options.layerwise):
            self.ask()
        else:
            self.finish(
                status, detail or f"page {self._in_request(self._corrupt_page)} did not match its checksum"
            )

    def _in_request(self, page: int | None) -> int:
        return self.leg.first_page + (page or 0)

    def _close_attempt(self, status: Status) -> None:
        if self._operation_id is not None:
            finish = (message := engine_pb2.SessionRequest()).commands.add(id=self._operation_id).finish
            finish.status = WIRE_STATUS[status]
            if status is Status.CORRUPT and self._corrupt_page is not None:
                finish.corrupt_page = self._corrupt_page - self._first_page
            self._load.session.signal(message, may_overtake=self._arrived_id == self._operation_id)
            self._load.session.forget(self._operation_id)
            self._operation_id = None


def _peer_of(chunk: engine_pb2.Chunk) -> int:
    """The incarnation that sent any of the chunk's pages, or 0."""
    return chunk.source or chunk.source_of_others
