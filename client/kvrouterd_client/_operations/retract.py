"""Asks the node to leave slots of an allocation alone, and waits until it does."""

from kvrouterd_client._operations.operation import Operation, Scope
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.results import Result, Status, status_from_wire
from kvrouterd_client._protocol.wire import Integers
from kvrouterd_client._session.allocated_slots import AllocatedSlots


class RetractOperation(Operation[Result]):
    """Ends when the node no longer reads or writes some allocated slots."""

    def __init__(self, scope: Scope, timeout_s: float, slots: list[tuple[AllocatedSlots, Integers]]) -> None:
        super().__init__(scope, timeout_s)
        self._slots = slots
        self._unanswered = set[int]()

    def _begin(self) -> None:
        operation_ids = [self.listen(self._on_event) for _ in self._slots]
        self._unanswered.update(operation_ids)
        for operation_id, (extent, slots) in zip(operation_ids, self._slots, strict=True):
            self.session.send(operation_id, retract=self.session.slots(extent, slots))
        if not self._slots:
            self.stop(Status.OK)

    def _on_event(self, event: engine_pb2.Event) -> None:
        self._unanswered.discard(event.id)
        if (status := status_from_wire(event.end.status)) is not Status.OK or not self._unanswered:
            self.stop(status, event.end.detail)

    def _conclude(self, status: Status, detail: str) -> Result:
        for operation_id in self._unanswered:
            self.session.send(operation_id, finish=engine_pb2.Finish())
        if status is not Status.OK and not all(extent.outlived_its_node() for extent, _ in self._slots):
            return Result(pages=0, status=status, detail=detail)
        for extent, slots in self._slots:
            extent.published[slots] = False
        return Result(pages=max((len(slots) for _, slots in self._slots), default=0), status=Status.OK)
