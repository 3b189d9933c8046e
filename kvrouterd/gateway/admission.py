"""The limits on requests in flight, and the count of how each ends. All listeners share them."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kvrouterd.gateway.metrics import GatewayMetrics
from kvrouterd.gateway.request import RefusalError
from kvrouterd_client._protocol.spans import NO_SPAN, Span

log = logging.getLogger(__name__)

BODY_TIMEOUT_S = 60.0
# The bodies in flight may together be this many of the largest.
_LARGEST_BODIES = 32
_OUTCOMES = {429: "overloaded", 502: "unavailable", 503: "unavailable", 504: "unavailable"}


@dataclass
class Ticket:
    """One request's share of the limits."""

    # For the metrics.
    outcome: str = "cancelled"
    body_bytes: int = 0
    # It ends with the ticket, and its status is the outcome.
    span: Span = NO_SPAN


class Admission:
    def __init__(self, max_requests: int, max_body_bytes: int, metrics: GatewayMetrics) -> None:
        self.max_body_bytes = max_body_bytes
        self._max_requests = max_requests
        self._metrics = metrics
        self._requests = 0
        self._body_bytes = 0
        metrics.in_flight.set_function(lambda: self._requests)

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        """Raises RefusalError."""
        ticket = Ticket()
        self._requests += 1
        try:
            if self._requests > self._max_requests:
                raise RefusalError(429, "overloaded", f"{self._max_requests} requests are in flight")
            yield ticket
        except RefusalError as refusal:
            ticket.outcome = _OUTCOMES.get(refusal.status, "refused")
            raise
        except Exception as error:
            # Its words could quote the prompt, so only its place is logged.
            ticket.outcome = "broken"
            log.error(
                "a request raised %s at %s", type(error).__name__, traceback.format_tb(error.__traceback__)
            )
            raise
        finally:
            self._requests -= 1
            self._body_bytes -= ticket.body_bytes
            self._metrics.requests[ticket.outcome] += 1
            ticket.span.end(ticket.outcome)

    def hold(self, ticket: Ticket, body_bytes: int) -> None:
        """Sets the size of the ticket's body. Raises RefusalError."""
        if body_bytes > self.max_body_bytes:
            raise self.too_large()
        added_bytes = body_bytes - ticket.body_bytes
        if self._body_bytes + added_bytes > _LARGEST_BODIES * self.max_body_bytes:
            raise RefusalError(429, "overloaded", "too many large requests are in flight")
        self._body_bytes += added_bytes
        ticket.body_bytes = body_bytes

    def too_large(self) -> RefusalError:
        return RefusalError(413, "body_too_large", f"a body is limited to {self.max_body_bytes} bytes")


def too_slow() -> RefusalError:
    return RefusalError(408, "timeout", f"the body took over {BODY_TIMEOUT_S:g} s to arrive")
