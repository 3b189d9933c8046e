"""Prefill-to-decode handoff, as stores and loads of held pages.

An offer stores its pages and then its record, so a record that can be found promises its pages. A take waits
for the records of all prefill ranks, checks them, loads the pages, and tells the owners that it has them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvrouterd_client._layout.layout import Leg
from kvrouterd_client._operations.handoff_record import Record, RecordPage
from kvrouterd_client._operations.leg_load import LoadOptions
from kvrouterd_client._operations.load import LegLoads
from kvrouterd_client._operations.lookup import Survey
from kvrouterd_client._operations.operation import Operation, Scope
from kvrouterd_client._operations.store import LegStore, StoreOperation
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.identity import Shard, difference, whole_pages
from kvrouterd_client._protocol.results import Result, Status, TakeResult, status_from_wire
from kvrouterd_client._protocol.wire import Integers


def _settle(operation: Operation[Any], page: RecordPage, **settlement: Any) -> None:
    """The node's answer ends the operation, if it has not ended."""

    def on_event(event: engine_pb2.Event) -> None:
        operation.stop(status_from_wire(event.end.status), event.end.detail)

    shelf = operation.session.shelf(page.leg.spec)
    request = engine_pb2.Settle(shelf=shelf, settlement=common_pb2.Settlement(name=page.name, **settlement))
    operation.session.send(operation.listen(on_event), settle=request)


def _writer(shard: Shard, ranks: int) -> int:
    """Of the ranks that hold a shard, the one that offers it."""
    return shard.rank * ranks // shard.ranks


class OfferOperation(StoreOperation):
    """Stores a request's pages under a hold, and then its record."""

    span_name = "client.offer"

    def __init__(
        self,
        scope: Scope,
        timeout_s: float,
        request_id: str,
        record: Record,
        slots: Sequence[Integers],
        ttl_s: float,
    ) -> None:
        layout = scope.layout
        legs = layout.own_legs(record.page_hashes(layout.pages_in(record.tokens)), slots, record.tokens)
        legs = [leg for leg in legs if _writer(leg.spec.shard, layout.ranks) == layout.rank]
        super().__init__(scope, timeout_s, legs, record.tokens, layerwise=False)
        self._page = RecordPage(layout, request_id, layout.rank, layout.ranks)
        self._page.write(record)
        self._offer_id = record.offer_id
        self._recorded = False
        self._hold = engine_pb2.Hold(
            name=self._page.name, offer_id=record.offer_id, ttl_ms=round(1000 * ttl_s)
        )

    def _begin(self) -> None:
        if self._leg_stores:
            super()._begin()
        else:
            self._on_legs_stored(Status.OK, "")

    def _on_legs_stored(self, status: Status, detail: str) -> None:
        if self._recorded or status is not Status.OK:
            self.stop(status, detail)
        else:
            self._recorded = True
            self._leg_stores.append(LegStore(self, self._page.leg, 1, self._on_end))
            self._leg_stores[-1].ask(self._hold)

    def _conclude(self, status: Status, detail: str) -> Result:
        result = super()._conclude(status, detail)
        if status is Status.OK:
            return result
        _settle(self, self._page, offer_ids=[self._offer_id])
        return replace(result, pages=0)


class WithdrawOperation(Operation[Result]):
    """Frees what is on offer under a request's id."""

    def __init__(self, scope: Scope, timeout_s: float, request_id: str) -> None:
        super().__init__(scope, timeout_s)
        self._page = RecordPage(scope.layout, request_id)

    def _begin(self) -> None:
        _settle(self, self._page)

    def _conclude(self, status: Status, detail: str) -> Result:
        return Result(pages=0, status=status, detail=detail)


class TakeOperation(Operation[TakeResult]):
    """Waits for an offer's records, checks them, and loads its pages."""

    uses_slots = True
    span_name = "client.take"

    def __init__(
        self,
        scope: Scope,
        timeout_s: float,
        request_id: str,
        slots: Sequence[Integers],
        tokens: int,
        metadata_version: int,
        attempt: int,
        first_page: int,
    ) -> None:
        super().__init__(scope, timeout_s)
        self._request_id = request_id
        self._slots = slots
        self._tokens = tokens
        self._metadata_version = metadata_version
        self._attempt = attempt
        self._first_page = first_page
        self._page = RecordPage(scope.layout, request_id)
        self._survey = Survey(self, self._page.layout, [self._page.name])
        self._record_pages: list[RecordPage] = []
        self._records: list[Record] = []
        self._leg_loads: LegLoads | None = None
        self._arrived = False

    def _begin(self) -> None:
        self._survey.present.clear()
        self._survey.ask(self._load_records, wait=True)

    def _load_records(self) -> None:
        offered_by = [
            ranks for ranks, found in whole_pages(self._survey.present, Shard()).items() if found[0]
        ]
        if not offered_by:
            status, detail = self._survey.outcome(0)
            self.stop(
                *(
                    (Status.TIMEOUT, "no complete offer came in time")
                    if status is Status.MISS
                    else (status, detail)
                )
            )
            return
        ranks = offered_by[0]
        self._record_pages = [RecordPage(self.layout, self._request_id, rank, ranks) for rank in range(ranks)]
        self._deliver([page.leg for page in self._record_pages])

    def _deliver(self, legs: list[Leg]) -> None:
        self._leg_loads = LegLoads(
            self, legs, LoadOptions(keep=False, linger=bool(self._records)), self._on_progress
        )
        self._leg_loads.ask()

    def _on_progress(self) -> None:
        assert self._leg_loads
        if self._stopped or not (outcome := self._leg_loads.outcome):
            return
        if outcome[0] is Status.MISS and not self._records:
            self._begin()  # The router still listed an earlier offer with this id.
        elif outcome[0] is not Status.OK:
            self.stop(*outcome)
        elif not self._records:
            self._load_pages()
        else:
            self._arrived = True
            _settle(
                self,
                self._page,
                offer_ids=[record.offer_id for record in self._records],
                taker=self.layout.rank,
                takers=self.layout.ranks,
                attempt=self._attempt,
            )

    def _load_pages(self) -> None:
        try:
            self._records = [page.read() for page in self._record_pages]
            self._check_records()
        except ValueError as error:
            self.stop(Status.INVALID, str(error))
            return
        layout = self.layout
        ranks = len(self._records)
        pages = self.layout.pages_in(self._tokens)

        def hashes(shard: Shard) -> list[bytes]:
            return self._records[_writer(shard, ranks)].page_hashes(pages)

        legs = []
        for index, first_page in enumerate(layout.first_pages(self._tokens, self._first_page)):
            shards = layout.groups[index].shards_among(ranks)
            legs += layout.legs(index, shards, range(first_page, pages), hashes, self._slots[index])
        self._deliver(legs)

    def _check_records(self) -> None:
        layout = self.layout
        for rank, record in enumerate(self._records):
            ours = {
                "tokens": str(self._tokens),
                "metadata_version": str(self._metadata_version),
                **layout.identity,
            }
            theirs = {
                "tokens": str(record.tokens),
                "metadata_version": str(record.metadata_version),
                **record.identity,
            }
            if rank == layout.rank and ours == theirs:
                ours = layout.shard_identity
                theirs = record.shard_identity
            if fields := difference(ours, theirs):
                raise ValueError(f"the offer of prefill rank {rank} does not fit: {fields}")
            if record.position != self._records[0].position:
                raise ValueError(f"prefill ranks 0 and {rank} differ in position")

    def _conclude(self, status: Status, detail: str) -> TakeResult:
        self._survey.abandon()
        if self._leg_loads:
            self._leg_loads.finish(status, detail)
        if not self._arrived:
            return TakeResult(pages=0, status=status, detail=detail)
        record = self._records[self.layout.rank * len(self._records) // self.layout.ranks]
        return TakeResult(
            pages=self.layout.pages_in(record.tokens),
            status=Status.OK,
            tokens=record.tokens,
            position=record.position,
            metadata=bytes.fromhex(record.metadata_hex),
        )
