"""Records spans with OpenTelemetry's SDK, and exports them over OTLP. Imported only when tracing is on."""

import threading

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrouterd_client._protocol.spans import Kind, Span, Value
from kvrouterd_client._protocol.version import __version__

# The most that a process waits at its exit for the collector to take the last spans.
_LAST_EXPORT_S = 0.25
# A cache that lacks a page, and a caller that leaves or is refused, are not errors of this process.
_NOT_ERRORS = frozenset({"ok", "miss", "cancelled", "refused"})
_PROPAGATOR = TraceContextTextMapPropagator()


class Tracer:
    """A provider of its own, so that an engine's global provider stays the engine's."""

    def __init__(self, service: str, protocol: str) -> None:
        """Raises ImportError without the protocol's exporter, and ValueError for a bad variable."""
        processor = BatchSpanProcessor(_exporter(protocol))
        defaults = Resource.create({"service.name": service})
        self._provider = TracerProvider(
            resource=defaults.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("kvrouterd", __version__)
        # It is started now, because Python 3.12 refuses to start a thread at exit.
        self._stopping = threading.Event()
        self._closer = threading.Thread(target=self._close, name="kvrouterd-tracing", daemon=True)
        self._closer.start()

    def span(self, name: str, kind: Kind, traceparent: str | None) -> Span:
        """With None, its parent is the current span. With an empty or malformed one, it begins a trace."""
        parent = None if traceparent is None else _PROPAGATOR.extract({"traceparent": traceparent}, Context())
        return _Span(self._tracer, name, kind, parent)

    def stop(self) -> None:
        """The SDK's own shutdown would wait 30 s for a collector that does not answer."""
        self._stopping.set()
        self._closer.join(_LAST_EXPORT_S)

    def _close(self) -> None:
        self._stopping.wait()
        self._provider.shutdown()


class _Span(Span):
    """A span of the SDK. It never becomes the current span, since callbacks of many requests interleave."""

    def __init__(self, tracer: trace.Tracer, name: str, kind: Kind, parent: Context | None) -> None:
        self._tracer = tracer
        self._span = tracer.start_span(name, parent, trace.SpanKind[kind.upper()])
        self.is_recording = self._span.is_recording()

    @property
    def traceparent(self) -> str:
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, self._context)
        return headers.get("traceparent", "")

    @property
    def _context(self) -> Context:
        return trace.set_span_in_context(self._span, Context())

    def child(self, name: str, kind: Kind = "internal") -> Span:
        return _Span(self._tracer, name, kind, self._context) if self.is_recording else self

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def set(self, **attributes: Value) -> None:
        self._span.set_attributes({f"kvrouterd.{name}": value for name, value in attributes.items()})

    def mark(self, event: str) -> None:
        self._span.add_event(event)

    def end(self, status: str = "ok", **attributes: Value) -> None:
        if self._span.is_recording():
            self.set(status=status, **attributes)
            if status not in _NOT_ERRORS:
                self._span.set_status(trace.StatusCode.ERROR, status)
            self._span.end()


def _exporter(protocol: str) -> SpanExporter:
    """Each exporter reads the endpoint, headers, timeout and certificates from the variables itself."""
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
