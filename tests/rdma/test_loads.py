"""Loads over verbs, between nodes that nothing harms."""

import pytest

from kvrouterd.node.peers.protocol import MAX_PULL_BYTES
from kvrouterd.transport.memlock import PACKING_BYTES
from kvrouterd.transport.ucx import is_rdma
from tests.rdma.verbs import (
    POOL_BYTES,
    PORTS,
    check_load,
    pinned_bytes,
    publish,
    received_packets,
    registrations,
    start_load,
)
from tests.support import MIB, Engine, summary

pytestmark = pytest.mark.rdma
KIB = 1 << 10


@pytest.fixture
def engines(pair, connect):
    return lambda *shape: [Engine(connect(node), *shape) for node in (pair.source, pair.node)]


def test_the_first_load_arrives_over_rdma_and_its_link_pins_little(pair, engines):
    writer, reader = engines(16)
    hashes = publish(writer, reader, 16)
    packets = received_packets(PORTS[0])
    before = {node: pinned_bytes(node) for node in (pair.source, pair.node)}
    check_load(writer, reader, hashes)
    assert pair.node.metric("kvrouterd_peer_failures_total") == 0
    ((labels, _),) = pair.node.samples("kvrouterd_peer_transports")
    assert is_rdma(labels["transport"]) and "tcp" not in labels["transport"]
    # A packet carries 4 KiB at most.
    assert received_packets(PORTS[0]) - packets >= writer.kv.nbytes // (4 * KIB)
    # Pinning is what would block the event loop.
    assert all(pinned_bytes(node) - size_bytes < 12 * MIB for node, size_bytes in before.items())


@pytest.mark.parametrize(
    ("pages", "page_bytes"),
    [(1, 64), (1, 4 * KIB), (1, 64 * KIB), (5000, 256), (7, 1792 * KIB), (2, 16 * MIB), (72, MIB)],
)
def test_loads_of_every_size(engines, pages, page_bytes):
    assert 72 * MIB > MAX_PULL_BYTES
    writer, reader = engines(pages, page_bytes)
    check_load(writer, reader, publish(writer, reader, pages))


@pytest.mark.parametrize(("pages", "page_bytes"), [(64, 64 * KIB), (12, MIB)], ids=["packed", "in place"])
def test_layerwise_loads(engines, pages, page_bytes):
    writer, reader = engines(pages, page_bytes)
    load = start_load(reader, publish(writer, reader, pages), layerwise=True)
    for layer in range(4):
        assert load.wait_layer(layer) == pages
        assert (reader.kv[layer] == writer.kv[layer]).all()
    assert summary(load) == (pages, "ok")


def test_scattered_pages_are_packed(pair, engines):
    writer, reader = engines(200)
    packed = pair.source.metric("kvrouterd_source_messages_total", form="packed")
    check_load(writer, reader, publish(writer, reader, 200, scattered=True))
    assert pair.source.metric("kvrouterd_source_messages_total", form="packed") > packed


def test_a_link_that_sleeps_between_loads_never_stalls(pair, engines):
    writer, reader = engines(1, MIB)
    hashes = publish(writer, reader, 1)
    for _ in range(200):
        check_load(writer, reader, hashes)
    assert pair.node.metric("kvrouterd_peer_failures_total") == 0


def test_both_ways_at_once(engines):
    first, second = engines(128)
    third, fourth = engines(128)
    forth = publish(first, second, 128)
    back = publish(fourth, third, 128)
    loads = [start_load(second, forth), start_load(third, back)]
    assert [summary(load) for load in loads] == [(128, "ok")] * 2
    assert second.has_pages_of(first, 128) and third.has_pages_of(fourth, 128)


def test_pools_and_packing_buffers_are_registered_once(pair, engines):
    def large_registrations():
        """A pull or its answer is shorter than these, and every message of pages here is longer."""
        return [
            {key: size for key, size in registrations(node).items() if size >= 256 * KIB}
            for node in (pair.source, pair.node)
        ]

    writer, reader = engines(32, 256 * KIB)
    check_load(writer, reader, publish(writer, reader, 32))
    before = large_registrations()
    for sizes in before:
        assert sorted(size // MIB for size in sizes.values() if size > 32 * MIB) == [
            POOL_BYTES // MIB,
            PACKING_BYTES // MIB,
        ]
    for turn in range(15):
        hashes = publish(writer, reader, 32 - turn, scattered=turn % 3 == 1)
        check_load(writer, reader, hashes, layerwise=turn % 3 == 2)
    assert large_registrations() == before
