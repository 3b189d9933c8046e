"""Which pages exist, here or elsewhere."""

from collections.abc import Sequence

import numpy as np

from kvrouterd.node.context import NodeContext
from kvrouterd.node.locator import Locator, RouterUnavailableError
from kvrouterd.store.shelf import ABSENT, Shelf
from kvrouterd_client._identity import Shard, whole_pages
from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import Flags


async def look_up(
    node: NodeContext, locator: Locator, shelves: Sequence[Shelf], hashes: list[bytes], timeout_s: float
) -> tuple[engine_pb2.Coverage, int]:
    """Returns the answer, and its status for the metrics."""
    spec, answer = shelves[0].spec, engine_pb2.Coverage()
    present: dict[Shard, Flags] = {}

    def add(shard: Shard, flags: Flags) -> None:
        present[shard] = np.logical_or(present[shard], flags) if shard in present else flags

    def complete() -> bool:
        return all(whole_pages(present, shelf.spec.shard, len(hashes)).all() for shelf in shelves)

    for shard, shelf in node.shelves_in(spec.namespace):
        if shelf.row_by_hash:
            add(shard, shelf.find(hashes) != ABSENT)
    status = common_pb2.STATUS_OK
    if not complete():
        try:
            for owner in await locator.owners(spec, hashes, timeout_s):
                add(owner.shard, owner.holds)
            status = common_pb2.STATUS_OK if complete() else common_pb2.STATUS_MISS
        except RouterUnavailableError as error:
            answer.router_error, status = str(error), common_pb2.STATUS_UNAVAILABLE
    for shard, flags in present.items():
        if flags.any():
            answer.shards.add(shard=shard.to_message(), present=flags.tobytes())
    return answer, status
