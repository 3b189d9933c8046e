"""A claim in the client: a load that checks its pages where they lie, and holds them until told."""

import time
from bisect import bisect_right
from typing import Any

import numpy as np

from kvrouterd_client._operations.leg_load import LegLoad, LoadOptions
from kvrouterd_client._operations.load import LoadOperation
from kvrouterd_client._operations.operation import Scope
from kvrouterd_client._protocol.arguments import check_layer
from kvrouterd_client._protocol.results import Result, Status
from kvrouterd_client._protocol.wire import unpack_integers


class ClaimOperation(LoadOperation):
    """A load whose pages stay in the node's pool, held until they are released."""

    uses_slots = False
    span_name = "client.claim"

    def __init__(self, scope: Scope, timeout_s: float, hashes: list[bytes], options: LoadOptions) -> None:
        no_slots = [np.zeros(len(hashes), np.int64)] * len(scope.layout.groups)
        super().__init__(scope, timeout_s, hashes, no_slots, options)
        self._released = False

    @property
    def _each(self) -> list[LegLoad]:
        return self._leg_loads.each if self._leg_loads else []

    def view(self, page: int, layer: int) -> Any:
        check_layer(layer, self.layout.layer_count)
        if not 0 <= page < (pages := self.future.result().pages):
            raise IndexError(f"page {page} is out of range: the claim has {pages} pages")
        if self._released:
            raise ValueError("the claim has been released, or its hold has passed")
        found = [
            leg_load
            for leg_load in self._each
            if layer in leg_load.leg.group.layers
            and 0 <= page - leg_load.leg.first_page < len(leg_load.leg.hashes)
        ]
        if not found:
            raise IndexError(f"page {page} of layer {layer} is before the layer's window")
        leg = found[0].leg
        chunks = found[0].chunks
        if leg.spec.band_bytes != leg.group.band_bytes:
            raise ValueError("these pages were stored at another tensor-parallel size, so load them instead")
        index = page - leg.first_page
        chunk = chunks[bisect_right(chunks, index, key=lambda each: each.first_page) - 1]
        in_chunk = index - chunk.first_page
        page_bytes = leg.spec.page_bytes
        if self._pools:
            rows = self._pools.rows(unpack_integers(chunk.offsets).item(in_chunk), 1, page_bytes, page_bytes)
        else:
            rows = np.frombuffer(chunk.data, np.uint8, page_bytes, in_chunk * page_bytes)[None].copy()
        return leg.group.layer_in(rows, layer, index=0)

    def release(self) -> bool:
        self.stop(Status.CANCELLED, "released by the caller")
        self.future.wait()
        return self._let_go()

    def _let_go(self) -> bool:
        with self._lock:
            was_held = not self._released
            self._released = True
        if not was_held:
            return False
        self._connection.deadlines.discard(self._lapse)
        chunks = [chunk for leg_load in self._each for chunk in leg_load.chunks]
        intact = not chunks or (
            not self.session.failure
            and all(not self._pools or chunk.generation == self._pools.generation for chunk in chunks)
        )
        for leg_load in self._each:
            leg_load.let_go()
        return intact

    def _lapse(self) -> None:
        self._let_go()

    def _conclude(self, status: Status, detail: str) -> Result:
        result = super()._conclude(status, detail)
        if any(leg_load.chunks for leg_load in self._each):
            self._pools = self.session.pools
            self._connection.deadlines.add(time.monotonic() + self._options.hold_s, self._lapse)
        return result
