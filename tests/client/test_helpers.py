"""How many threads share a chunk."""

import pytest

from kvrouterd_client._helpers import Helpers


@pytest.mark.parametrize(("cores", "alone", "beside_node"), [(1, 1, 1), (2, 2, 1), (4, 4, 3), (64, 4, 4)])
def test_copies_leave_a_core_to_a_node_that_is_receiving(monkeypatch, cores, alone, beside_node):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    assert (Helpers().width(is_node_busy=False), Helpers().width(is_node_busy=True)) == (alone, beside_node)
