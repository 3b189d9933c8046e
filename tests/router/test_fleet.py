import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.router.fleet import Fleet, StaleInventoryError
from kvrouterd.router.index import Index
from kvrouterd_client._identity import Shard
from kvrouterd_client._proto import common_pb2, router_pb2
from kvrouterd_client._wire import pack


def keys(*values):
    return np.array(values, np.uint64)


def report(sequence, **change):
    change = {kind: pack(values) for kind, values in change.items()}
    changes = [router_pb2.Change(shard=Shard().to_message(), tier=common_pb2.TIER_HOST, **change)]
    return router_pb2.InventoryRequest(sequence=sequence, changes=changes)


def holders(fleet, *values):
    answer = fleet.match(router_pb2.Query(keys=pack(keys(*values))))
    return {holding.node.incarnation: list(holding.runs) for holding in answer.holdings}


def join(fleet, incarnation, port=1):
    return fleet.join(router_pb2.Node(incarnation=incarnation, address=f"127.0.0.1:{port}"))


def test_a_match_gives_each_nodes_runs():
    fleet = Fleet()
    fleet.apply(join(fleet, 1, port=1), report(0, added=keys(10, 11, 13)))
    fleet.apply(join(fleet, 2, port=2), report(0, added=keys(12, 11)))
    assert holders(fleet, 10, 11, 12, 13, 14) == {1: [0, 2, 3, 4], 2: [1, 3]}


def test_a_gap_forgets_the_node_and_later_events_do_not_bring_it_back():
    fleet = Fleet()
    member = join(fleet, 1)
    fleet.apply(member, report(0, added=keys(10)))
    for sequence in (2, 1):
        with pytest.raises(StaleInventoryError):
            fleet.apply(member, report(sequence, added=keys(11)))
        assert holders(fleet, 10, 11) == {}


def test_a_restart_at_the_same_address_replaces_the_old_run():
    fleet = Fleet()
    old = join(fleet, 1)
    fleet.apply(old, report(0, added=keys(10)))
    fleet.apply(join(fleet, 2), report(0, added=keys(11)))
    fleet.leave(old)
    assert holders(fleet, 10, 11) == {2: [1, 2]}


ACTIONS = st.sampled_from(["add", "add", "remove", "drop"])


@given(st.lists(st.tuples(ACTIONS, st.sampled_from([0, 1, 69]), st.lists(st.integers(0, 9))), max_size=20))
def test_the_index_agrees_with_plain_sets(steps):
    index = Index()
    model = {index.add_holder(): set() for _ in range(70)}
    for action, holder, values in steps:
        if action == "drop":
            index.drop_holder(holder)
            model[index.add_holder()] = set()
        else:
            getattr(index, action)(holder, keys(*values))
            model[holder] = model[holder] | set(values) if action == "add" else model[holder] - set(values)
    found = {
        holder: {key for start, end in zip(runs[::2], runs[1::2], strict=True) for key in range(start, end)}
        for holder, runs in index.match(keys(*range(10))).items()
    }
    assert found == {holder: held for holder, held in model.items() if held}
    assert len(index) == len(set().union(*model.values()))
