"""What each holder stands for, in an array, so that a query can look up thousands at once."""

import numpy as np

from kvrouterd_client._protocol.generated import common_pb2
from kvrouterd_client._protocol.identity import Shard
from kvrouterd_client._protocol.wire import Integers

# A tier's layer. An engine's own cache comes last, since no other node can load from it.
GPU, HOST, DISK, ENGINE = range(4)
LAYERS: dict[int, int] = {
    common_pb2.TIER_GPU: GPU,
    common_pb2.TIER_HOST: HOST,
    common_pb2.TIER_DISK: DISK,
    common_pb2.TIER_ENGINE: ENGINE,
}
# The rows of the facts, which have a column for each holder. A slot is a node's number in the roster.
HOLDER, SLOT, LAYER, GROUP, RANKS, RANK = range(6)


class HolderTable:
    """Changes wait for the next lookup, since they come in bursts."""

    def __init__(self) -> None:
        # In order of holder. The last column is no holder's, so that every search ends on a column.
        self._facts: Integers = np.full((RANK + 1, 1), np.iinfo(np.int64).max)
        self._added: dict[int, tuple[int, ...]] = {}
        self._removed: set[int] = set()

    def add(self, holder: int, slot: int, shard: Shard, tier: int) -> None:
        self._added[holder] = (holder, slot, LAYERS[tier], shard.group, shard.ranks, shard.rank)

    def remove(self, holder: int) -> None:
        if not self._added.pop(holder, None):
            self._removed.add(holder)

    def facts(self, holders: Integers) -> Integers:
        """A column for each. That of an unknown holder names another holder."""
        if self._removed:
            self._facts = np.delete(
                self._facts, self._facts[HOLDER].searchsorted(list(self._removed)), axis=1
            )
            self._removed.clear()
        if self._added:
            joined = np.hstack([self._facts, np.array(list(self._added.values())).T])
            self._facts = joined.take(joined[HOLDER].argsort(kind="stable"), axis=1)
            self._added.clear()
        places: Integers = self._facts[HOLDER].searchsorted(holders)
        return self._facts.take(places, axis=1)
