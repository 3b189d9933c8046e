"""Which pages exist, here or elsewhere, and why none may."""

import asyncio
import time
from collections.abc import Mapping

from kvrouterd.node.context import NodeContext
from kvrouterd.node.locator import Located, Locator, probes
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._identity import Shard, ShelfSpec, any_of, difference, whole_pages
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import Flags

# A lookup that waits asks again after a tenth of the time that it has waited, within these bounds.
_MIN_RETRY_S, _MAX_RETRY_S = 0.002, 0.025


async def look_up(
    node: NodeContext,
    locator: Locator,
    first_pages: Mapping[Shelf, int],
    hashes: list[bytes],
    timeout_s: float,
    retry_turn: asyncio.Lock | None,
    hint_json: str,
) -> engine_pb2.Coverage:
    """With `retry_turn`, it waits for the pages to exist. Those that share one ask again in turn."""
    started_s = time.monotonic()
    while True:
        answer, status, found = await _survey(
            node, locator, first_pages, hashes, started_s + timeout_s - time.monotonic(), hint_json
        )
        waited_s = time.monotonic() - started_s
        if not retry_turn or status == common_pb2.STATUS_OK or waited_s + 2 * _MAX_RETRY_S > timeout_s:
            node.metrics.finished("lookup", status, waited_s)
            if not retry_turn:
                node.metrics.lookup_pages["found"] += found
                node.metrics.lookup_pages["missing"] += len(hashes) - found
            return answer
        await asyncio.sleep(min(max(waited_s / 10, _MIN_RETRY_S), _MAX_RETRY_S))
        async with retry_turn:
            await asyncio.sleep(0)


def explain_miss(node: NodeContext, spec: ShelfSpec, hashes: list[bytes], located: Located) -> str:
    """Why pages that may exist cannot be had: another layout, or a hint's source. Otherwise empty."""
    here = [
        shelf.spec for shelf in node.shelves_of(spec.family) if (shelf.find(probes(hashes)) != ABSENT).any()
    ]
    shards = [owner.shard for owner in located.owners]
    shards += [other.shard for other in here if other.namespace == spec.namespace]
    if any(shard[:3] == spec.shard[:3] and shard != spec.shard for shard in shards):
        return "they were stored with another layout: this shard's layers, parts or shapes differ"
    rival = located.rival or next((other.identity for other in here), None)
    if shards or not rival or not (fields := difference(spec.identity, rival)):
        return located.hint_failure
    return f"they were stored with another layout: {fields}"


async def _survey(
    node: NodeContext,
    locator: Locator,
    first_pages: Mapping[Shelf, int],
    hashes: list[bytes],
    timeout_s: float,
    hint_json: str,
) -> tuple[engine_pb2.Coverage, int, int]:
    """Also returns the status, and how many of the pages have a shard anywhere."""
    spec, answer = next(iter(first_pages)).spec, engine_pb2.Coverage()
    present: dict[Shard, Flags] = {}

    def add(shard: Shard, flags: Flags) -> None:
        present[shard] = present[shard] | flags if shard in present else flags

    def complete(among: Flags | None = None) -> bool:
        for shelf, first_page in first_pages.items():
            found = any_of(whole_pages(present, shelf.spec.shard).values(), len(hashes))
            if 0 in (found if among is None else found | ~among).tobytes()[first_page:]:
                return False
        return True

    for shard, flags, _ in node.present(spec.namespace, hashes):
        add(shard, flags)
    status = common_pb2.STATUS_OK
    if not complete():
        deadline_s = time.monotonic() + timeout_s
        # A hint names one source, but the other shards of its pages may be elsewhere.
        for hint in (hint_json, ""):
            located = await locator.locate(spec, hashes, deadline_s - time.monotonic(), hint)
            for owner in located.owners:
                add(owner.shard, owner.holds)
            if located.hinted is None or complete(among=located.hinted):
                break
        if not complete():
            answer.router_error, answer.difference = (
                located.failure,
                explain_miss(node, spec, hashes, located),
            )
            status = common_pb2.STATUS_UNAVAILABLE if located.failure else common_pb2.STATUS_MISS
    for shard, flags in present.items():
        answer.shards.add(shard=shard.to_message(), present=flags.tobytes())
    return answer, status, any_of(present.values(), len(hashes)).tobytes().count(1)
