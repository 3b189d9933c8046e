"""A reader's links to owners, and which owners have failed lately."""

import time
from collections.abc import Callable

from kvrouterd.node.peers.reader import LinkToOwner, Source
from kvrouterd.transport.pace import Pace

# After a failure, an owner is asked last for this long, and then until it has greeted a link.
_SUSPICION_S = 10.0
_PROBE_S = 1.0
_MAX_SUSPECTS = 4096
# For the status: how many owners' last failures are kept, and for how long.
_MAX_FAILURES = 16
_FAILURE_S = 60.0
# A link's messages go in order, so behind this much a small load takes a link of its own.
_BUSY_LINK_BYTES = 4 << 20

# Opens a link, given the owner's incarnation and address, whether it is express, and what to call at its end.
OpenLink = Callable[[int, str, bool, Callable[[LinkToOwner], None]], LinkToOwner]


class Links:
    """Opens a link when it is first needed, and forgets it when it fails or has long been idle."""

    def __init__(self, open_link: OpenLink, pace: Pace, object_store: Source | None = None) -> None:
        self._object_store = object_store
        self._open_link = open_link
        self._pace = pace
        self._links: dict[tuple[int, bool], LinkToOwner] = {}
        self._suspect_until_s: dict[int, float] = {}
        # By address: the cause, and when.
        self._failures: dict[str, tuple[str, float]] = {}

    def live(self) -> list[LinkToOwner]:
        return [link for link in self._links.values() if link.transports and not link.is_express]

    def failures(self) -> list[str]:
        """Why links have lately failed with pages in flight, to owners that have not delivered since."""
        return [cause for cause, at_s in self._failures.values() if time.monotonic() - at_s < _FAILURE_S]

    def to(self, incarnation: int, address: str, is_express: bool = False) -> Source:
        if self._object_store and incarnation == self._object_store.incarnation:
            return self._object_store
        key = incarnation, is_express
        if key not in self._links:
            self._links[key] = self._open_link(incarnation, address, is_express, self._on_end)
        return self._links[key]

    def for_pull(self, incarnation: int, address: str, is_small_load: bool) -> Source:
        link = self.to(incarnation, address)
        if is_small_load and link.in_flight_bytes > _BUSY_LINK_BYTES:
            self._pace.hurry()
            return self.to(incarnation, address, is_express=True)
        return link

    def is_suspect(self, incarnation: int, address: str) -> bool:
        """Asking may open a link to it, so that no load has to find out whether it has recovered."""
        if time.monotonic() < self._suspect_until_s.get(incarnation, 0):
            return True
        if self._suspect_until_s.pop(incarnation, 0) and not self.to(incarnation, address).transports:
            self._suspect_until_s[incarnation] = time.monotonic() + _PROBE_S
        return incarnation in self._suspect_until_s

    def suspect(self, incarnation: int) -> None:
        self._suspect_until_s[incarnation] = time.monotonic() + _SUSPICION_S
        if len(self._suspect_until_s) > _MAX_SUSPECTS:
            del self._suspect_until_s[next(iter(self._suspect_until_s))]

    def trust(self, link: Source) -> None:
        """It has delivered in time. Otherwise it would rank no better than an owner that is still failing."""
        self._suspect_until_s.pop(link.incarnation, None)
        self._failures.pop(link.address, None)

    def _on_end(self, link: LinkToOwner) -> None:
        del self._links[link.incarnation, link.is_express]
        if link.in_flight_bytes:
            self.suspect(link.incarnation)
            self._failures.pop(link.address, None)
            self._failures[link.address] = link.failure or "", time.monotonic()
            if len(self._failures) > _MAX_FAILURES:
                del self._failures[next(iter(self._failures))]
