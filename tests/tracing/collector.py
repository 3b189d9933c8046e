"""An OTLP receiver on loopback, for both protocols."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from secrets import token_hex

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support import eventually

PROTOCOLS = ("grpc", "http/protobuf")


@dataclass
class Span:
    name: str
    service: str
    trace_id: str
    span_id: str
    parent_id: str
    # Without the prefix `kvrouterd.`.
    attributes: dict
    events: list
    is_error: bool


class Trace:
    """A caller's trace, and what has been collected of it."""

    def __init__(self, collector, is_sampled=True):
        self._collector = collector
        self.id, self.callers_span_id = token_hex(16), token_hex(8)
        self.headers = {"traceparent": f"00-{self.id}-{self.callers_span_id}-0{int(is_sampled)}"}

    @property
    def spans(self):
        return [span for span in self._collector.spans if span.trace_id == self.id]

    def find(self, *names):
        """The spans that are reached from the caller's span through children of these names."""
        spans, parent_ids = self.spans, {self.callers_span_id}
        for name in names:
            found = [span for span in spans if span.name == name and span.parent_id in parent_ids]
            parent_ids = {span.span_id for span in found}
        return found

    def wait_for(self, *names, count=1):
        try:
            eventually(lambda: len(self.find(*names)) >= count)
        except Exception:
            raise AssertionError(f"no {names} among {self.spans}") from None
        return self.find(*names)

    def one(self, *names):
        (span,) = self.wait_for(*names)
        return span


class Collector:
    def __init__(self):
        self.spans, self.received = [], b""
        # While it is clear, an export is taken and never answered.
        self.may_answer = threading.Event()
        self.may_answer.set()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(8)
        self._grpc = grpc.server(self._threads)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        grpc_port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.collector = self
        threading.Thread(target=self._http.serve_forever, args=(0.02,)).start()
        self._ports = dict(zip(PROTOCOLS, (grpc_port, self._http.server_port), strict=True))

    def endpoint(self, protocol="grpc"):
        return f"http://127.0.0.1:{self._ports[protocol]}"

    def variables(self, protocol="grpc", **others):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint(protocol),
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
            "no_proxy": "127.0.0.1",
            **others,
        }

    def Export(self, request, _=None):
        with self._lock:
            self.received += request.SerializeToString()
            self.spans = self.spans + list(_spans_in(request))
        self.may_answer.wait()
        return trace_service_pb2.ExportTraceServiceResponse()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.may_answer.set()
        self._grpc.stop(None).wait()
        self._threads.shutdown()
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
        try:
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()
        except ConnectionError:  # The exporter's process has ended.
            pass

    def log_message(self, *_):
        pass


def _spans_in(request):
    for group in request.resource_spans:
        service = _values(group.resource.attributes)["service.name"]
        for span in (span for scope in group.scope_spans for span in scope.spans):
            ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
            events = [event.name for event in span.events]
            is_error = span.status.code == span.status.STATUS_CODE_ERROR
            yield Span(span.name, service, *ids, _values(span.attributes), events, is_error)


def _values(attributes):
    return {
        each.key.removeprefix("kvrouterd."): getattr(each.value, each.value.WhichOneof("value"))
        for each in attributes
    }
