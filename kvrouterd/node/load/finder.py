"""Finds the owners of one load's pages."""

import random

from kvrouterd.node.load.messages import OwnersFound
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.peers.links import Links
from kvrouterd.node.routing.locator import Locator
from kvrouterd.node.routing.misses import explain_miss
from kvrouterd.node.routing.owners import Owner
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.identity import ShelfSpec


class OwnerFinder:
    """Turns the locator's answers into events for a load."""

    def __init__(self, memory: Memory, locator: Locator, links: Links) -> None:
        self._memory = memory
        self._locator = locator
        self._links = links

    def guess(self, spec: ShelfSpec, hashes: list[bytes]) -> OwnersFound | None:
        """The owners that a lookup has just found, which saves asking the router again."""
        owners = [
            owner
            for owner in self._locator.recent.guess(spec, hashes)
            if not self._links.is_suspect(owner.incarnation, owner.address)
        ]
        return OwnersFound(_shuffled(owners), is_partial=True) if owners else None

    async def locate(
        self,
        spec: ShelfSpec,
        hashes: list[bytes],
        timeout_s: float,
        hint_json: str,
        avoid: list[engine_pb2.Copy],
    ) -> OwnersFound:
        located = await self._locator.locate(spec, hashes, timeout_s, hint_json)
        owners = [owner for owner in located.owners if owner.shard == spec.shard]
        for owner in owners:
            owner.is_suspect = len(owners) > 1 and self._links.is_suspect(owner.incarnation, owner.address)
            for copy in avoid:
                if copy.source == owner.incarnation:
                    owner.holds[copy.page : copy.page + 1] = False
        found = OwnersFound(_shuffled(owners), located.hinted is not None, located.failure)
        if not any(owner.holds[0] for owner in owners):
            found.difference = explain_miss(self._memory, spec, hashes, located)
        return found


def _shuffled(owners: list[Owner]) -> list[Owner]:
    """So that the readers of a hot prefix spread over its owners."""
    return random.sample(owners, len(owners)) if len(owners) > 1 else owners
