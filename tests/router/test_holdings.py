from functools import reduce
from operator import and_, or_

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.router.holdings import by_member, holdings_of
from kvrouterd.router.index import Index
from kvrouterd.router.matches import leading_ones, set_bits
from kvrouterd.router.prefixes import prefixes_of
from kvrouterd.router.roster import Member, Roster
from kvrouterd_client import Match, NodePrefix
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec

ENGINE, GPU = common_pb2.TIER_ENGINE, common_pb2.TIER_GPU
HOST, DISK = common_pb2.TIER_HOST, common_pb2.TIER_DISK
PAGES, NODES, NAMESPACES, GROUPS = 5, range(4), range(2), (0, 2**32 - 1)
KEYS = np.arange(2, 2 + 2 * PAGES, dtype=np.uint64).reshape(2, PAGES)
SHARDS = [Shard(), Shard(GROUPS[1]), Shard(0, 0, 2), Shard(0, 1, 2)]
PLACES = st.tuples(*map(st.sampled_from, (NAMESPACES, NODES, SHARDS, [ENGINE, GPU, HOST, HOST, DISK])))


def pages_of(held, node, tier, group):
    """One node's pages, worked out alone."""
    found = 0
    for namespace in NAMESPACES:
        found |= held.get((namespace, node, Shard(group), tier), 0)
        halves = [Shard(group, rank, 2) for rank in range(2)]
        own = [held[place] for half in halves if (place := (namespace, node, half, tier)) in held]
        anywhere = [
            reduce(or_, (held.get((namespace, each, half, tier), 0) for each in NODES)) for half in halves
        ]
        found |= reduce(and_, own + anywhere) if own else 0
    return found


@pytest.mark.usefixtures("either_kernel")
@given(
    st.dictionaries(PLACES, st.integers(1, (1 << PAGES) - 1), max_size=24), st.sampled_from([None, *NODES])
)
def test_arrays_of_nodes_agree_with_each_node_alone(held, leaver):
    roster, index = Roster(), Index()
    members = [Member(router_pb2.Node(incarnation=1, address=f"node{number}:1")) for number in NODES]
    roster.members = {member.address: member for member in members}
    for (namespace, node, shard, tier), pages in held.items():
        if (shard, tier) not in members[node].holders:
            roster.add_holder(members[node], (shard, tier), index.add_holder())
        index.add(members[node].holders[shard, tier], KEYS[namespace, set_bits(pages)])
    matches = index.match(KEYS.ravel(), [PAGES, PAGES])
    if leaver is not None:
        holdings_of(roster, matches)
        # A shared index may still name its holders.
        roster.remove(members[leaver])
        held = {place: pages for place, pages in held.items() if place[1] != leaver}

    expected, prefixes, engine_prefixes, fetchable = {}, {}, [], 0
    for node, member in enumerate(members):
        engines, *tiers = (
            [pages_of(held, node, tier, each) for each in GROUPS] for tier in (ENGINE, GPU, HOST, DISK)
        )
        gpu, memory, pools = (
            reduce(or_, [each for tier in tiers[:end] for each in tier]) for end in (1, 2, 3)
        )
        best = max(engines, key=lambda pages: (leading_ones(pages), pages.bit_count()))
        engine_prefixes += [
            (member.address, group, leading_ones(pages))
            for group, pages in zip(GROUPS, engines, strict=True)
            if pages & 1
        ]
        fetchable |= pools
        if best or pools:
            expected[member] = (best, pools, memory, gpu)
            prefixes[member.address] = NodePrefix(
                engine_pages=leading_ones(best),
                gpu_pages=leading_ones(gpu),
                host_pages=leading_ones(memory),
                disk_pages=leading_ones(pools),
                held_pages=reduce(or_, engines, pools).bit_count(),
            )
    holdings = holdings_of(roster, matches)
    answer = router_pb2.Prefixes.FromString(prefixes_of(roster, holdings))
    assert by_member(roster, holdings) == expected
    assert Match.from_message(answer) == Match(fleet_pages=leading_ones(fetchable), nodes=prefixes)
    assert sum(len(each.nodes) for each in answer.prefixes) == len(prefixes)
    found = [(node, each.number, each.pages) for each in answer.engine_prefixes for node in each.nodes]
    assert sorted(found) == engine_prefixes


def test_router_keys_are_as_the_protocol_defines_them():
    def fmix64(word):
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            word = (word ^ word >> 33) * factor % 2**64
        return word ^ word >> 33

    spec, hashes = ShelfSpec({"model": "m"}, Shard(), (1,)), [bytes(range(length)) for length in (8, 13, 32)]
    mixed = [int.from_bytes(each, "little") ^ int.from_bytes(spec.namespace, "little") for each in hashes]
    assert spec.router_keys(hashes).tolist() == [
        sum(fmix64((each >> shift) % 2**64) for shift in (0, 64, 128, 192)) % 2**64 for each in mixed
    ]
