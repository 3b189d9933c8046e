from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.router.holdings import holdings_of
from kvrouterd.router.roster import Member, Roster
from kvrouterd_client._protocol.generated import common_pb2, router_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec

HOST, DISK = common_pb2.TIER_HOST, common_pb2.TIER_DISK
PAGES = 4
HOLDERS = st.tuples(
    st.integers(0, 3),
    st.sampled_from([Shard(), Shard(0, 0, 2), Shard(0, 1, 2)]),
    st.sampled_from([HOST, DISK]),
)


@given(st.dictionaries(HOLDERS, st.integers(1, (1 << PAGES) - 1), max_size=12))
def test_sets_of_nodes_agree_with_each_node_alone(held):
    roster = Roster()
    members = [Member(router_pb2.Node(incarnation=1, address=f"node{number}:1")) for number in range(4)]
    matches = {}
    for number, (node, shard, tier) in enumerate(held):
        roster.add_holder(members[node], (shard, tier), number)
    for page in range(PAGES):
        if holders := frozenset(number for number, pages in enumerate(held.values()) if pages >> page & 1):
            matches[holders] = matches.get(holders, 0) | 1 << page

    def pages_of(node, tier):
        halves = [Shard(0, rank, 2) for rank in range(2)]
        own = [held[node, half, tier] for half in halves if (node, half, tier) in held]
        sharded = own[0] & own[-1] if own else 0
        for half in halves:
            a, b, c, d = (held.get((other, half, tier), 0) for other in range(4))
            sharded &= a | b | c | d
        return sharded | held.get((node, Shard(), tier), 0)

    found = [(member.address, pages) for some, pages in holdings_of(roster, [matches])[0] for member in some]
    assert sorted(found) == [
        (member.address, (0, pages_of(node, HOST) | pages_of(node, DISK), pages_of(node, HOST), 0))
        for node, member in enumerate(members)
        if pages_of(node, HOST) | pages_of(node, DISK)
    ]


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
