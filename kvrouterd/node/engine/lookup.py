"""Answers which pages exist, here or elsewhere."""

import asyncio
import time
from collections.abc import Mapping

from kvrouterd.node.memory import Shelf
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.routing.locator import Locator
from kvrouterd.node.routing.misses import explain_miss
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.identity import Shard, any_of, whole_pages
from kvrouterd_client._protocol.results import status_from_wire
from kvrouterd_client._protocol.spans import NO_SPAN, Span
from kvrouterd_client._protocol.wire import Flags

# A lookup that waits asks again after a tenth of the time that it has waited, within these bounds.
_MIN_RETRY_S = 0.002
_MAX_RETRY_S = 0.025


class Lookups:
    """Answers lookups, and asks the router only for what this node lacks."""

    def __init__(self, memory: Memory, locator: Locator, metrics: NodeMetrics) -> None:
        self._memory = memory
        self._locator = locator
        self._metrics = metrics

    async def look_up(
        self,
        first_pages: Mapping[Shelf, int],
        hashes: list[bytes],
        timeout_s: float,
        retry_turn: asyncio.Lock | None,
        hint_json: str,
        span: Span,
    ) -> engine_pb2.Coverage:
        """With `retry_turn`, it waits for the pages to exist. Those that share one ask again in turn."""
        started_s = time.monotonic()
        # A lookup that waits may ask the router a thousand times.
        survey_span = NO_SPAN if retry_turn else span
        while True:
            answer, status, found = await self._survey(
                first_pages, hashes, started_s + timeout_s - time.monotonic(), hint_json, survey_span
            )
            waited_s = time.monotonic() - started_s
            if not retry_turn or status == common_pb2.STATUS_OK or waited_s + 2 * _MAX_RETRY_S > timeout_s:
                self._metrics.finished("lookup", status, waited_s)
                if not retry_turn:
                    self._metrics.lookup_pages["found"] += found.count(1)
                    self._metrics.lookup_pages["missing"] += found.count(0)
                    # Only the tail counts, since a windowed group has no use for its leading pages.
                    missing_pages = len(found) - len(found.rstrip(b"\0"))
                    self._metrics.hits.looked_up(next(iter(first_pages)).spec, hashes, missing_pages)
                if span.is_recording:
                    span.end(status_from_wire(status).value, asked_pages=len(hashes), pages=found.count(1))
                return answer
            await asyncio.sleep(min(max(waited_s / 10, _MIN_RETRY_S), _MAX_RETRY_S))
            async with retry_turn:
                await asyncio.sleep(0)

    async def _survey(
        self,
        first_pages: Mapping[Shelf, int],
        hashes: list[bytes],
        timeout_s: float,
        hint_json: str,
        span: Span,
    ) -> tuple[engine_pb2.Coverage, int, bytes]:
        """Also returns the status, and for each page a 1 if it has a shard anywhere."""
        spec = next(iter(first_pages)).spec
        answer = engine_pb2.Coverage()
        present: dict[Shard, Flags] = {}

        def add(shard: Shard, flags: Flags) -> None:
            present[shard] = present[shard] | flags if shard in present else flags

        def complete(among: Flags | None = None) -> bool:
            for shelf, first_page in first_pages.items():
                found = any_of(whole_pages(present, shelf.spec.shard).values(), len(hashes))
                if 0 in (found if among is None else found | ~among).tobytes()[first_page:]:
                    return False
            return True

        for shard, flags, _ in self._memory.present(spec.namespace, hashes):
            add(shard, flags)
        status = common_pb2.STATUS_OK
        if hashes and not (present and complete()):
            deadline_s = time.monotonic() + timeout_s
            # A hint names one source, but the other shards of its pages may be elsewhere.
            for hint in (hint_json, ""):
                with span.child("node.locate", "client") as locating:
                    located = await self._locator.locate(spec, hashes, deadline_s - time.monotonic(), hint)
                    locating.end("unavailable" if located.failure else "ok", owners=len(located.owners))
                for owner in located.owners:
                    add(owner.shard, owner.holds)
                if located.hinted is None or complete(among=located.hinted):
                    break
            if not complete():
                answer.router_error = located.failure
                answer.difference = explain_miss(self._memory, spec, hashes, located)
                status = common_pb2.STATUS_UNAVAILABLE if located.failure else common_pb2.STATUS_MISS
        for shard, flags in present.items():
            entry = answer.shards.add()
            shard.fill(entry.shard)
            entry.present = flags.tobytes()
        return answer, status, any_of(present.values(), len(hashes)).tobytes()
