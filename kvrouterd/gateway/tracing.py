"""What the gateway's spans say. None of it is text that a caller chose."""

from collections.abc import Mapping

from kvrouterd.gateway.choice import Option
from kvrouterd.gateway.request import POSTED_ROUTES, Request
from kvrouterd_client._protocol import tracing
from kvrouterd_client._protocol.spans import Span


def request_span(path: str, headers: Mapping[str, str]) -> Span:
    span = tracing.request_span("gateway.request", headers)
    if span.is_recording and path in POSTED_ROUTES:
        span.set(route=path)
    return span


def engine_span(name: str, request: Request, option: Option) -> Span:
    """For one call of an engine, which must be sent the span's `headers`."""
    span = request.span.child(name, "client")
    if span.is_recording:
        describe_engine(span, option)
    return span


def describe_engine(span: Span, option: Option) -> None:
    span.set(engine=option.engine.name, reason=option.reason, cached_tokens=option.cached_tokens)
