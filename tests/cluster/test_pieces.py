"""The sizes of a load's pieces."""

from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd.node.load import piece_sizes
from kvrouterd_client import Client
from tests.support import MIB, Engine, claimed, eventually, summary


def sizes_mib(load_mib, pool_mib=4096, loads=1, mib_per_s=1000, limit_bytes=None):
    memory = SimpleNamespace(
        host=SimpleNamespace(capacity_bytes=pool_mib * MIB), window_bytes=min(96, pool_mib // 4) * MIB
    )
    sizes, found, elapsed_s = piece_sizes.PieceSizes(memory, load_mib * MIB, limit_bytes), [], 0
    for _ in range(6):
        found.append(sizes.next_bytes(elapsed_s, is_alone=loads == 1) // MIB)
        sizes.grow()
        sizes.arrived_bytes += found[-1] * MIB
        elapsed_s += found[-1] / mib_per_s
    return found


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"load_mib": 128}, [2, 4, 8, 16, 32, 64]),
        ({"load_mib": 8192}, [8, 16, 32, 64, 64, 64]),
        ({"load_mib": 8192, "loads": 2}, [8, 16, 32, 32, 32, 32]),
        ({"load_mib": 8192, "mib_per_s": 100}, [8, 16, 32, 32, 32, 32]),
        ({"load_mib": 8192, "pool_mib": 48}, [4] * 6),
        ({"load_mib": 8192, "limit_bytes": 2 * MIB}, [2] * 6),
    ],
)
def test_only_a_fast_load_that_is_alone_gets_the_largest_pieces(conditions, expected):
    assert sizes_mib(**conditions) == expected


def test_a_load_through_a_pool_with_room_for_the_largest_pieces():
    with Cluster((320 + 768) * MIB) as cluster:
        router = cluster.router()
        a, b = cluster.node(320 * MIB, router), cluster.node(768 * MIB, router)
        cluster.wait_ready()
        with Client(a.address) as at_a, Client(b.address) as at_b:
            writer, reader = Engine(at_a, 288, MIB), Engine(at_b, 288, MIB)
            reader.wait_for(hashes := writer.publish(288))
            assert summary(reader.load(hashes, timeout=60, keep=False)) == (288, "ok")
        assert reader.has_pages_of(writer, 288)
        eventually(lambda: claimed(b) == 0)
