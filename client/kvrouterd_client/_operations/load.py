"""A load in the client: chooses its legs, and counts the pages that all of them have delivered."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kvrouterd_client._layout.layout import Leg
from kvrouterd_client._operations.leg_load import LegLoad, LoadOptions
from kvrouterd_client._operations.lookup import Survey
from kvrouterd_client._operations.operation import Operation, Scope
from kvrouterd_client._operations.retract import RetractOperation
from kvrouterd_client._protocol.arguments import check_layer
from kvrouterd_client._protocol.results import Result, Status
from kvrouterd_client._protocol.wire import Integers

_FENCE_S = 1.0
_FENCE_RETRY_S = 0.01
# A load of up to this much is copied at once, by the thread that reads the node's events.
_SMALL_LOAD_BYTES = 4 << 20


class LegLoads:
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
        self.each = [LegLoad(operation, leg, options, on_progress) for leg in legs]

    def ask(self) -> None:
        for leg_load in self.each:
            leg_load.ask()

    def finish(self, status: Status, detail: str) -> None:
        for leg_load in self.each:
            leg_load.finish(status, detail)

    @property
    def outcome(self) -> tuple[Status, str] | None:
        """None while any leg is running. Then that of the leg which stopped at the earliest page."""
        if not all(leg_load.outcome for leg_load in self.each):
            return None
        short = [leg_load for leg_load in self.each if leg_load.outcome != (Status.OK, "")]
        if not short:
            return Status.OK, ""
        return min(short, key=lambda leg_load: leg_load.leg.first_page + leg_load.valid_pages[-1]).outcome

    @property
    def is_short(self) -> bool:
        """Whether some leg's first band has ended before its last page."""
        return any(each.settled_bands and each.valid_pages[0] < len(each.leg.hashes) for each in self.each)

    def settled_through(self, layer: int) -> bool:
        return all(
            leg_load.settled_bands >= leg_load.leg.group.bands_begun_by(layer) for leg_load in self.each
        )

    def valid_through(self, layer: int) -> Iterator[tuple[Leg, int]]:
        for leg_load in self.each:
            if bands := leg_load.leg.group.bands_begun_by(layer):
                yield leg_load.leg, leg_load.valid_pages[bands - 1]


class LoadOperation(Operation[Result]):
    """A load of a prefix into the engine's slots."""

    uses_slots = True
    span_name = "client.load"

    def __init__(
        self,
        scope: Scope,
        timeout_s: float,
        hashes: list[bytes],
        slots: Sequence[Integers],
        options: LoadOptions,
    ) -> None:
        super().__init__(scope, timeout_s)
        self._hashes = hashes
        self._slots = slots
        self._options = options
        self._leg_loads: LegLoads | None = None
        # The prefix that the legs cover, and the outcome if they all arrive.
        self._tokens = 0
        self._at_best = Status.OK, ""
        # Made for the first `wait_layer`.
        self._progressed: threading.Condition | None = None
        self._fence: RetractOperation | None = None
        # True while this rank's own shelves are tried first, and a miss there is not yet the answer.
        self._is_tentative = False
        self._is_surveying = False

    def wait_layer(self, layer: int) -> int:
        check_layer(layer, self.layout.layer_count)
        with self._lock:
            self._progressed = self._progressed or threading.Condition()
        with self._progressed:
            self._progressed.wait_for(lambda: self._is_settled(layer))
        return self._pages_through(layer)

    def released(self, timeout_s: float) -> bool:
        deadline_s = time.monotonic() + timeout_s
        if not self.future.wait(timeout_s):
            return False
        assert self._leg_loads
        # The node writes a page's slot once, so those of valid pages are safe already.
        unsafe = [
            (each.leg.extent, each.leg.slots[each.valid_pages[-1] :])
            for each in self._leg_loads.each
            if each.is_direct and each.leg.extent and each.valid_pages[-1] < len(each.leg.slots)
        ]
        while unsafe:
            with self._lock:
                fence = self._fence
                if not fence or (fence.future.is_set and fence.future.result().status is not Status.OK):
                    fence = self._fence = RetractOperation(self._scope, _FENCE_S, unsafe)
                    fence.start()
            if not fence.future.wait(deadline_s - time.monotonic()):
                return False
            if fence.future.result().status is Status.OK:
                break
            if time.monotonic() + _FENCE_RETRY_S > deadline_s:
                return False
            time.sleep(_FENCE_RETRY_S)
        return True

    def _begin(self) -> None:
        layout = self.layout
        # A second set of legs writes the slots again, so nothing may be reading, holding or writing them.
        may_start_over = not (self._options.hold_s or layout.extents) and (
            len(layout.groups) == 1 or not self._options.layerwise
        )
        if not layout.keeps_every_page or (
            layout.has_heads and (layout.met_other_sharding or not may_start_over)
        ):
            self._survey()
            return
        self._is_tentative = layout.has_heads
        tokens = len(self._hashes) * layout.page_tokens
        self._deliver(tokens, layout.own_legs(self._hashes, self._slots, tokens))

    def _survey(self) -> None:
        self._is_surveying = True
        survey = Survey(self, self.layout, self._hashes, self._options.hint_json)
        survey.ask(lambda: self._choose_prefix(survey))

    def _choose_prefix(self, survey: Survey) -> None:
        layout = self.layout
        availability = survey.availability()
        prefixes = availability.prefixes()
        pages = prefixes[-1] if prefixes else 0
        first_pages = zip(layout.first_pages(pages * layout.page_tokens), self._slots, strict=True)
        # A shorter prefix has earlier windows, which the caller may have given no slots for.
        if any(first_page < len(self._hashes) - len(slots) for first_page, slots in first_pages):
            pages = 0
        legs = availability.legs(self._hashes, self._slots, pages)
        layout.met_other_sharding = any(leg.spec not in layout.specs for leg in legs)
        if self._leg_loads and not layout.met_other_sharding:
            # There is nothing more to be had, so the first attempt stands.
            self._is_tentative = False
            self._on_progress()
            return
        if self._leg_loads:
            self._leg_loads.finish(Status.MISS, "")
        self._at_best = survey.outcome(pages)
        self._deliver(pages * layout.page_tokens, legs)

    def _is_settled(self, layer: int) -> bool:
        leg_loads = self._leg_loads
        if not leg_loads or not leg_loads.settled_through(layer):
            return False
        if self._is_tentative and not self._options.layerwise and not leg_loads.outcome:
            return False  # Another group may yet fall short.
        return not (leg_loads.is_short and (self._is_tentative or leg_loads is not self._leg_loads))

    def _deliver(self, tokens: int, legs: list[Leg]) -> None:
        self._tokens = tokens
        self._leg_loads = LegLoads(self, legs, self._options, self._on_progress)
        self._is_tentative &= not self._is_surveying
        self._leg_loads.ask()
        if not legs:
            self._on_progress()

    def _on_progress(self) -> None:
        if self._progressed:
            with self._progressed:
                self._progressed.notify_all()
        if self._is_tentative and self._leg_loads and self._leg_loads.is_short:
            if not self._is_surveying:
                self._survey()
        elif self._leg_loads and (outcome := self._leg_loads.outcome):
            self.stop(*(self._at_best if outcome[0] is Status.OK else outcome))

    def _pages_through(self, layer: int) -> int:
        assert self._leg_loads
        return self.layout.counted_pages(self._tokens, self._leg_loads.valid_through(layer))

    def _conclude(self, status: Status, detail: str) -> Result:
        self._is_tentative = False
        if self._leg_loads is None:
            self._deliver(0, [])
        assert self._leg_loads
        self._leg_loads.finish(status, detail)
        self._on_progress()
        pages = self._pages_through(self.layout.layer_count - 1)
        if pages and pages == len(self._hashes):
            status = Status.OK
            detail = ""
        return Result(pages=pages, status=status, detail=detail)
