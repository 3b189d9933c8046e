"""Explains a miss of pages that do exist."""

from kvrouterd.node.memory import ABSENT
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.routing.locator import Located, probes
from kvrouterd_client._protocol.identity import ShelfSpec, difference


def explain_miss(memory: Memory, spec: ShelfSpec, hashes: list[bytes], located: Located) -> str:
    """Why pages that may exist cannot be had: another layout, or a hint's source. Otherwise empty."""
    here = [
        shelf.spec
        for shelf in memory.shelves.in_family(spec.family)
        if (shelf.find(probes(hashes)) != ABSENT).any()
    ]
    shards = [owner.shard for owner in located.owners]
    shards += [other.shard for other in here if other.namespace == spec.namespace]
    if any(shard[:3] == spec.shard[:3] and shard != spec.shard for shard in shards):
        return "they were stored with another layout: this shard's layers, parts or shapes differ"
    rival = located.rival or next((other.identity for other in here), None)
    if shards or not rival or not (fields := difference(spec.identity, rival)):
        return located.hint_failure
    return f"they were stored with another layout: {fields}"
