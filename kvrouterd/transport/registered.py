"""Memory that is registered with UCX for good, and messages that name their registration.

UCXX leaves it to UCX's cache to find one. When a link fails in the middle of a message, UCX drops the
whole pool from that cache, and from then on registers the memory of each message.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

from kvrouterd.transport import native

_IN_PROGRESS = 1
# UCX returns an error in place of a pointer, as a small negative number.
_FIRST_ERROR_POINTER = (1 << 64) - 100
_WHOLE_TAG = (1 << 64) - 1


class MessageError(Exception):
    pass


@dataclass(frozen=True)
class _Registration:
    memory: Any  # Held so that it stays mapped.
    start: int
    end: int
    parameters: native.RequestParameters


class Request:
    """A message in flight, with the interface of UCXX's requests."""

    __slots__ = ("_pointer", "_status")

    def __init__(self, pointer: int | None) -> None:
        self._pointer = pointer or 0
        self._status = _IN_PROGRESS
        if not 0 < self._pointer < _FIRST_ERROR_POINTER:
            self._status = ctypes.c_int64(self._pointer).value

    @property
    def completed(self) -> bool:
        if self._status == _IN_PROGRESS:
            self._status = native.message_calls().ucp_request_check_status(self._pointer)
            if self._status != _IN_PROGRESS:
                native.message_calls().ucp_request_free(self._pointer)
        return self._status != _IN_PROGRESS

    def check_error(self) -> None:
        if self._status:
            raise MessageError(native.message_calls().ucs_status_string(self._status).decode())

    def cancel(self, worker: int) -> None:
        """Ends a receive that no message has matched. Any other request ends with its endpoint."""
        if not self.completed:
            native.message_calls().ucp_request_cancel(worker, self._pointer)


class RegisteredMemory:
    """A context's registrations. A buffer is an array, a tensor or a memoryview."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._registrations: list[_Registration] = []

    def add(self, memory: Any) -> None:
        start = _address_of(memory)
        status, handle = native.map_memory(self._context, start, memory.nbytes)
        if status:
            raise MessageError(native.message_calls().ucs_status_string(status).decode())
        parameters = native.RequestParameters(native.RequestParameters.REGISTRATION, registration=handle)
        self._registrations.append(_Registration(memory, start, start + memory.nbytes, parameters))

    def post(self, worker: int, endpoint: int, buffer: Any, tag: int, is_send: bool) -> Request | None:
        """Returns None, and posts nothing, if the buffer is not in registered memory."""
        if isinstance(buffer, memoryview):
            return None
        address = _address_of(buffer)
        size_bytes = buffer.nbytes
        calls = native.message_calls()
        for each in self._registrations:
            if each.start <= address < address + size_bytes <= each.end:
                if is_send:
                    return Request(
                        calls.ucp_tag_send_nbx(endpoint, address, size_bytes, tag, each.parameters)
                    )
                return Request(
                    calls.ucp_tag_recv_nbx(worker, address, size_bytes, tag, _WHOLE_TAG, each.parameters)
                )
        return None

    def close(self) -> None:
        while self._registrations:
            native.unmap_memory(self._context, self._registrations.pop().parameters.registration)


def _address_of(memory: Any) -> int:
    return int(memory.data_ptr() if hasattr(memory, "data_ptr") else memory.ctypes.data)
