"""Turns tracing on for a process if the OTEL_* variables ask for it, and finds each span's parent."""

import atexit
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from kvrouterd_client._protocol.spans import NO_SPAN, Kind, Span

if TYPE_CHECKING:
    from kvrouterd_client._protocol.otlp import Tracer

log = logging.getLogger("kvrouterd_client")

# None while tracing is off.
tracer: "Tracer | None" = None
_starting = threading.Lock()
_traceparent: ContextVar[str | None] = ContextVar("kvrouterd_trace", default=None)
_NOTHING = nullcontext()


def start(service: str, package: str) -> None:
    """`service` is the default service name, and `package` is the one whose extra has the libraries.

    A failure is only a warning: platforms set these variables for every process, and the cache must work.
    """
    global tracer
    with _starting:
        if tracer or not _is_asked_for():
            return
        try:
            from kvrouterd_client._protocol.otlp import Tracer

            tracer = Tracer(service, _otlp_variable("PROTOCOL") or "grpc")
        except ImportError as error:
            _warn_once(f"{error}. Install it with: pip install '{package}[tracing]'")
        except Exception as error:
            _warn_once(str(error))
        else:
            atexit.register(stop)


def stop() -> None:
    global tracer
    if stopping := tracer:
        tracer = None
        stopping.stop()


def continue_trace(headers: Mapping[str, str] | None) -> AbstractContextManager[None]:
    """Operations that start inside this context belong to the trace that a request's headers name.

    `headers` has the W3C `traceparent`, in lower case. Without one, an operation's parent is
    OpenTelemetry's current span. With tracing off, this does nothing.
    """
    return _under(headers.get("traceparent")) if tracer and headers else _NOTHING


def operation_span(name: str) -> Span:
    """For what the client's caller has asked."""
    return tracer.span(name, "client", _traceparent.get()) if tracer else NO_SPAN


def request_span(name: str, headers: Mapping[str, str]) -> Span:
    """For an HTTP request. It begins a trace unless the headers name one."""
    return tracer.span(name, "server", headers.get("traceparent", "")) if tracer else NO_SPAN


def span_under(traceparent: str, name: str, kind: Kind = "server") -> Span:
    """For a message of our protocol. One that belongs to no trace gets no span."""
    return tracer.span(name, kind, traceparent) if tracer and traceparent else NO_SPAN


@contextmanager
def _under(traceparent: str | None) -> Iterator[None]:
    token = _traceparent.set(traceparent)
    try:
        yield
    finally:
        _traceparent.reset(token)


def _is_asked_for() -> bool:
    if _variable("OTEL_SDK_DISABLED").lower() == "true":
        return False
    if exporters := _variable("OTEL_TRACES_EXPORTER"):
        return "otlp" in map(str.strip, exporters.lower().split(","))
    return bool(_otlp_variable("ENDPOINT"))


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


@cache
def _warn_once(cause: str) -> None:
    log.warning("the OTEL_* variables ask for tracing, but kvrouterd's tracing is off: %s", cause)


def _forget_after_fork() -> None:
    """The exporter's connection is the parent's. The child's first client starts another."""
    global tracer, _starting
    tracer = None
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
