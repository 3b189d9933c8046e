"""Passes the end of a handoff to the nodes that hold it."""

import asyncio

from kvrouterd.node.fetcher import Fetcher
from kvrouterd.node.journal import ANNOUNCEMENT_S
from kvrouterd.node.locator import Locator
from kvrouterd_client._identity import ShelfSpec
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import MAX_TIMEOUT_S


async def tell_owners(
    locator: Locator, fetcher: Fetcher, spec: ShelfSpec, settlement: common_pb2.Settlement, held_here: bool
) -> engine_pb2.End:
    found = held_here
    # A withdrawal may come before the router has heard of the offer, so it looks twice.
    for delay_s in (0,) if settlement.takers or settlement.offer_ids else (0, ANNOUNCEMENT_S):
        await asyncio.sleep(delay_s)
        located = await locator.locate(spec, [settlement.name], MAX_TIMEOUT_S)
        for owner in located.owners:
            fetcher.link(owner).notify(settlement)
        found |= bool(located.owners)
    if found:
        return engine_pb2.End(status=common_pb2.STATUS_OK)
    return engine_pb2.End(
        status=common_pb2.STATUS_UNAVAILABLE if located.failure else common_pb2.STATUS_MISS,
        detail=located.failure or "nothing is on offer under this id",
    )
