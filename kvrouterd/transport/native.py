"""The calls of UCX that UCXX has no Python binding for."""

import ctypes
import re
from functools import cache
from typing import Any


class _MemoryMapParameters(ctypes.Structure):
    """The head of ucp_mem_map_params_t. UCX reads only the fields that the mask names."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("address", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
        ("unset", ctypes.c_uint64 * 8),
    )
    ADDRESS_AND_LENGTH = 0b11


class RequestParameters(ctypes.Structure):
    """ucp_request_param_t, of which only `memh` is used."""

    _fields_ = (
        ("field_mask", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("unset", ctypes.c_uint64 * 7),
        ("registration", ctypes.c_void_p),
        ("unset_after", ctypes.c_uint64 * 8),
    )
    REGISTRATION = 1 << 8


@cache
def message_calls() -> ctypes.PyDLL:
    """UCX's calls for one message, with their types. None of them waits, so they keep the GIL."""
    calls = ctypes.PyDLL("libucp.so.0")
    pointer = ctypes.c_void_p
    word = ctypes.c_uint64
    parameters = ctypes.POINTER(RequestParameters)
    signatures: tuple[tuple[Any, Any, list[Any]], ...] = (
        (calls.ucp_tag_send_nbx, pointer, [pointer, pointer, word, word, parameters]),
        (calls.ucp_tag_recv_nbx, pointer, [pointer, pointer, word, word, word, parameters]),
        (calls.ucp_request_check_status, ctypes.c_int8, [pointer]),
        (calls.ucp_request_cancel, None, [pointer, pointer]),
        (calls.ucp_request_free, None, [pointer]),
        (calls.ucs_status_string, ctypes.c_char_p, [ctypes.c_int8]),
    )
    for call, result, arguments in signatures:
        call.restype = result
        call.argtypes = arguments
    return calls


def map_memory(context: int, address: int, size_bytes: int) -> tuple[int, ctypes.c_void_p]:
    """Returns UCX's status, and the registration."""
    parameters = _MemoryMapParameters(_MemoryMapParameters.ADDRESS_AND_LENGTH, address, size_bytes)
    handle = ctypes.c_void_p()
    status = _ucp().ucp_mem_map(ctypes.c_void_p(context), ctypes.byref(parameters), ctypes.byref(handle))
    return ctypes.c_int8(status).value, handle


def unmap_memory(context: int, registration: int) -> None:
    _ucp().ucp_mem_unmap(ctypes.c_void_p(context), ctypes.c_void_p(registration))


def has_unclaimed_message(worker: int, discard: bool) -> bool:
    """Whether a message has come that no receive was posted for."""
    probe, details = _ucp().ucp_tag_probe_nb, ctypes.create_string_buffer(64)
    probe.restype, any_tag = ctypes.c_void_p, ctypes.c_uint64(0)
    return bool(probe(ctypes.c_void_p(worker), any_tag, any_tag, int(discard), details))


def transports_of(endpoint: int) -> str:
    """What UCX chose for a peer, such as `tcp/lo` or `rc_mlx5/mlx5_0:1`."""
    libc = ctypes.CDLL(None)
    libc.fmemopen.restype = ctypes.c_void_p
    report = ctypes.create_string_buffer(1 << 16)
    stream = ctypes.c_void_p(libc.fmemopen(report, ctypes.c_size_t(len(report) - 1), b"w"))
    _ucp().ucp_ep_print_info(ctypes.c_void_p(endpoint), stream)
    libc.fclose(stream)
    # A lane that only sets the link up or keeps it alive carries no pages.
    lanes = re.findall(
        r"lane\[\d+\]:\s*\d+:(\S+?)\.\d+ .* (?:am|rma|tag)", report.value.decode(errors="replace")
    )
    return ",".join(sorted(set(lanes))) or "unknown"


def forget_cancelled(endpoint: Any) -> None:
    """A cancelled send and its endpoint keep each other, and their worker, until UCXX counts such sends."""
    ctypes.CDLL("libucxx.so")["_ZNK4ucxx8Endpoint16getCancelingSizeEv"](ctypes.c_void_p(endpoint.ucxx_ptr))


def _ucp() -> ctypes.CDLL:
    """The library that UCXX loaded."""
    return ctypes.CDLL("libucp.so.0")
