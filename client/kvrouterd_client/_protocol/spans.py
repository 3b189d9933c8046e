"""A span, as the client and the daemons use it. Nothing here imports OpenTelemetry."""

import asyncio
from typing import Literal

Kind = Literal["internal", "client", "server"]
# Counts, addresses and fixed words only. An error's own words may quote a prompt or name a page.
Value = str | int


class Span:
    """One timed step of a request. This base class records nothing, and stands in while tracing is off."""

    # Test it before any work that only a span needs.
    is_recording = False

    @property
    def traceparent(self) -> str:
        """The W3C header that makes another process's span a child of this one."""
        return ""

    @property
    def headers(self) -> dict[str, str]:
        """A span that is not sampled has them too, so that the next process does not begin a trace."""
        return {"traceparent": traceparent} if (traceparent := self.traceparent) else {}

    def child(self, name: str, kind: Kind = "internal") -> "Span":
        return self

    def rename(self, name: str) -> None:
        pass

    def set(self, **attributes: Value) -> None:
        """Each name gets the prefix `kvrouterd.`."""

    def mark(self, event: str) -> None:
        pass

    def end(self, status: str = "ok", **attributes: Value) -> None:
        """Only the first call counts. A span that never ends is never exported."""

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised:
            self.end("cancelled" if issubclass(raised, asyncio.CancelledError) else "failed")
        else:
            self.end()


NO_SPAN = Span()
