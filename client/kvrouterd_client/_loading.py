"""A load in the client: chooses its legs, and counts the pages that all of them have delivered."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kvrouterd_client._arguments import check_layer
from kvrouterd_client._delivery import Delivery, LoadOptions
from kvrouterd_client._layout import Leg
from kvrouterd_client._looking import Survey
from kvrouterd_client._operation import Operation, Scope
from kvrouterd_client._results import Result, Status
from kvrouterd_client._retracting import Retracting
from kvrouterd_client._wire import Integers

_FENCE_S, _FENCE_RETRY_S = 1.0, 0.01
# A load of up to this much is copied at once, by the thread that reads the node's events.
_SMALL_LOAD_BYTES = 4 << 20


class Deliveries:
    """Legs that load side by side. `on_progress` runs whenever one of them settles a band or ends."""

    def __init__(
        self,
        operation: Operation[Any],
        legs: list[Leg],
        options: LoadOptions,
        on_progress: Callable[[], None],
    ) -> None:
        size_bytes = sum(len(leg.hashes) * leg.spec.page_bytes for leg in legs)
        # A copy on a device waits for the engine's work, which must not hold up lookups.
        operation.is_bulk |= size_bytes > _SMALL_LOAD_BYTES or bool(operation.layout.devices)
        self.each = [Delivery(operation, leg, options, on_progress) for leg in legs]

    def ask(self) -> None:
        for delivery in self.each:
            delivery.ask()

    def finish(self, status: Status, detail: str) -> None:
        for delivery in self.each:
            delivery.finish(status, detail)

    @property
    def outcome(self) -> tuple[Status, str] | None:
        """None while any leg is running. Then that of the leg which stopped at the earliest page."""
        if not all(delivery.outcome for delivery in self.each):
            return None
        short = [delivery for delivery in self.each if delivery.outcome != (Status.OK, "")]
        if not short:
            return Status.OK, ""
        return min(short, key=lambda delivery: delivery.leg.first_page + delivery.valid_pages[-1]).outcome

    def settled_through(self, layer: int) -> bool:
        return all(
            delivery.settled_bands >= delivery.leg.group.bands_begun_by(layer) for delivery in self.each
        )

    def valid_through(self, layer: int) -> Iterator[tuple[Leg, int]]:
        for delivery in self.each:
            if bands := delivery.leg.group.bands_begun_by(layer):
                yield delivery.leg, delivery.valid_pages[bands - 1]


class Loading(Operation[Result]):
    uses_slots = True

    def __init__(
        self,
        scope: Scope,
        timeout_s: float,
        hashes: list[bytes],
        slots: Sequence[Integers],
        options: LoadOptions,
    ) -> None:
        super().__init__(scope, timeout_s)
        self._hashes, self._slots, self._options = hashes, slots, options
        self._deliveries: Deliveries | None = None
        # The prefix that the legs cover, and the outcome if they all arrive.
        self._tokens = 0
        self._at_best = Status.OK, ""
        # Made for the first `wait_layer`.
        self._progressed: threading.Condition | None = None
        self._fence: Retracting | None = None

    def wait_layer(self, layer: int) -> int:
        check_layer(layer, self.layout.layer_count)
        with self._lock:
            self._progressed = self._progressed or threading.Condition()
        with self._progressed:
            self._progressed.wait_for(lambda: self._deliveries and self._deliveries.settled_through(layer))
        return self._pages_through(layer)

    def released(self, timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        if not self.ending.wait(timeout_s):
            return False
        assert self._deliveries
        # The node writes a page's slot once, so those of valid pages are safe already.
        unsafe = [
            (each.leg.extent, each.leg.slots[each.valid_pages[-1] :])
            for each in self._deliveries.each
            if each.is_direct and each.leg.extent and each.valid_pages[-1] < len(each.leg.slots)
        ]
        while unsafe:
            with self._lock:
                fence = self._fence
                if not fence or (fence.ending.is_set and fence.ending.result().status is not Status.OK):
                    fence = self._fence = Retracting(self._scope, _FENCE_S, unsafe)
                    fence.start()
            if not fence.ending.wait(deadline_s - time.monotonic()):
                return False
            if fence.ending.result().status is Status.OK:
                break
            if time.monotonic() + _FENCE_RETRY_S > deadline_s:
                return False
            time.sleep(_FENCE_RETRY_S)
        return True

    def _begin(self) -> None:
        if self.layout.needs_survey:
            survey = Survey(self, self.layout, self._hashes, self._options.hint_json)
            survey.ask(lambda: self._choose_prefix(survey))
        else:
            tokens = len(self._hashes) * self.layout.page_tokens
            self._deliver(tokens, self.layout.own_legs(self._hashes, self._slots, tokens))

    def _choose_prefix(self, survey: Survey) -> None:
        layout, availability = self.layout, survey.availability()
        prefixes = availability.prefixes()
        pages = prefixes[-1] if prefixes else 0
        first_pages = zip(layout.first_pages(pages * layout.page_tokens), self._slots, strict=True)
        # A shorter prefix has earlier windows, which the caller may have given no slots for.
        if any(first_page < len(self._hashes) - len(slots) for first_page, slots in first_pages):
            pages = 0
        self._at_best = survey.outcome(pages)
        self._deliver(pages * layout.page_tokens, availability.legs(self._hashes, self._slots, pages))

    def _deliver(self, tokens: int, legs: list[Leg]) -> None:
        self._tokens = tokens
        self._deliveries = Deliveries(self, legs, self._options, self._on_progress)
        self._deliveries.ask()
        if not legs:
            self._on_progress()

    def _on_progress(self) -> None:
        if self._progressed:
            with self._progressed:
                self._progressed.notify_all()
        if self._deliveries and (outcome := self._deliveries.outcome):
            self.stop(*(self._at_best if outcome[0] is Status.OK else outcome))

    def _pages_through(self, layer: int) -> int:
        assert self._deliveries
        return self.layout.counted_pages(self._tokens, self._deliveries.valid_through(layer))

    def _conclude(self, status: Status, detail: str) -> Result:
        if self._deliveries is None:
            self._deliver(0, [])
        assert self._deliveries
        self._deliveries.finish(status, detail)
        pages = self._pages_through(self.layout.layer_count - 1)
        if pages and pages == len(self._hashes):
            status, detail = Status.OK, ""
        return Result(pages=pages, status=status, detail=detail)
