"""Passes the end of a prefill-to-decode handoff to the nodes that hold it."""

import asyncio
from dataclasses import dataclass

from kvrouterd.node.peers.links import Links
from kvrouterd.node.routing.journal import ANNOUNCEMENT_S
from kvrouterd.node.routing.locator import Locator
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.identity import ShelfSpec
from kvrouterd_client._protocol.wire import MAX_TIMEOUT_S


@dataclass(frozen=True)
class Handoffs:
    """Tells an offer's owners that it has been taken or withdrawn."""

    locator: Locator
    links: Links

    async def tell_owners(
        self, spec: ShelfSpec, settlement: common_pb2.Settlement, held_here: bool
    ) -> engine_pb2.End:
        found = held_here
        # A withdrawal may come before the router has heard of the offer, so it looks twice.
        for delay_s in (0,) if settlement.takers or settlement.offer_ids else (0, ANNOUNCEMENT_S):
            await asyncio.sleep(delay_s)
            located = await self.locator.locate_nodes(spec, [settlement.name], MAX_TIMEOUT_S)
            for owner in located.owners:
                self.links.to(owner.incarnation, owner.address).notify(settlement)
            found |= bool(located.owners)
        if found:
            return engine_pb2.End(status=common_pb2.STATUS_OK)
        return engine_pb2.End(
            status=common_pb2.STATUS_UNAVAILABLE if located.failure else common_pb2.STATUS_MISS,
            detail=located.failure or "nothing is on offer under this id",
        )
