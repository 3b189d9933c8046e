"""Calls of the node's control service. Like any other, one that fails has a status and does not raise."""

from typing import Any

import grpc

from kvrouterd_client._operations.operation import Operation, Scope
from kvrouterd_client._protocol.generated import control_pb2_grpc
from kvrouterd_client._protocol.results import ControlResult, Status, from_outcome
from kvrouterd_client._session.session import Session

_STATUS_BY_CODE = {
    grpc.StatusCode.DEADLINE_EXCEEDED: Status.TIMEOUT,
    grpc.StatusCode.INVALID_ARGUMENT: Status.INVALID,
}


def start_call(session: Session, method: str, request: Any, timeout_s: float) -> Any:
    """None if the session has ended."""
    try:
        stub = control_pb2_grpc.ControlServiceStub(session.channel)
        return getattr(stub, method).future(request, timeout=timeout_s, metadata=session.endpoint.metadata())
    except ValueError:
        return None


def result_of(session: Session, call: Any) -> ControlResult:
    """Waits for the call."""
    try:
        if call:
            return from_outcome(call.result().outcome)
    except grpc.RpcError as error:
        status = _STATUS_BY_CODE.get(error.code(), Status.UNAVAILABLE)
        return ControlResult(pages=0, status=status, detail=error.details() or error.code().name)
    except grpc.FutureCancelledError:
        pass
    return ControlResult(pages=0, status=Status.UNAVAILABLE, detail=session.failure or "")


class ControlOperation(Operation[ControlResult]):
    """One call of the node's control service."""

    def __init__(self, scope: Scope, timeout_s: float, method: str, request: Any) -> None:
        super().__init__(scope, timeout_s)
        self._method = method
        self._request = request
        self._call: Any = None
        self._result: ControlResult | None = None

    def _begin(self) -> None:
        self._call = start_call(self.session, self._method, self._request, self._timeout_s)
        if self._call:
            self._call.add_done_callback(lambda _: self.step(self._on_answer))
        else:
            self._on_answer()

    def _on_answer(self) -> None:
        self._result = result_of(self.session, self._call)
        self.stop(self._result.status)

    def _conclude(self, status: Status, detail: str) -> ControlResult:
        if self._call:
            self._call.cancel()
        return self._result or ControlResult(pages=0, status=status, detail=detail)
