"""The traces of SGLang's requests. Nothing here imports SGLang."""

from collections import OrderedDict
from contextlib import AbstractContextManager
from typing import Any

from kvrouterd_client import continue_trace

_MAX_REQUESTS = 1024


class Traces:
    """Remembers each request's trace, since SGLang gives a linker only the request's id."""

    def __init__(self) -> None:
        # By request id, and by the first key of a prefetch.
        self._headers: OrderedDict[str, dict[str, str]] = OrderedDict()

    def note(self, request: Any) -> None:
        """A request has a trace only if SGLang was started with `--enable-trace`."""
        self._keep(request.rid, _headers_of(request))

    def alias(self, key: str, request_id: str) -> None:
        self._keep(key, self._headers.get(request_id))

    def of(self, key: str) -> AbstractContextManager[None]:
        return continue_trace(self._headers.get(key))

    def _keep(self, key: str, headers: dict[str, str] | None) -> None:
        self._headers.pop(key, None)
        if headers:
            self._headers[key] = headers
        if len(self._headers) > _MAX_REQUESTS:
            self._headers.popitem(last=False)


def _headers_of(request: Any) -> dict[str, str]:
    headers: dict[str, str] = {}
    trace = request.time_stats.trace_ctx
    if trace.tracing_enable and trace.root_span_context:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers, trace.root_span_context)
    return headers
