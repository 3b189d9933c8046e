"""A pool of 16 pages, beside the shared fleet."""

import pytest

from kvrouterd_client._proto import common_pb2, engine_pb2
from kvrouterd_client._wire import join_hashes
from tests.support import PAGE_BYTES, Engine, RawSession, claimed, eventually, new_hashes, summary


@pytest.fixture
def small(cluster, fleet):
    node = cluster.node(16 * PAGE_BYTES, fleet.router)
    node.wait_ready()
    return node


def test_a_store_larger_than_the_pool_keeps_its_head(connect, small):
    writer, reader, hashes = Engine(connect(small), 20), Engine(connect(small), 20), new_hashes(20)
    assert summary(writer.store(hashes)) == summary(writer.store(hashes)) == (16, "full")
    assert summary(reader.load(hashes)) == (16, "miss")
    assert reader.has_pages_of(writer, 16)
    too_large = Engine(connect(small), 1, page_bytes=17 * PAGE_BYTES).store(hashes[:1]).result()
    assert summary(too_large) == (0, "full")
    assert f"{17 * PAGE_BYTES} bytes" in too_large.detail
    assert reader.cache.lookup(hashes).pages == 16


def test_a_fully_claimed_pool_refuses_until_a_release(connect, small, fleet):
    engine, remote = Engine(connect(small), 4), Engine(connect(fleet.a), 4).publish(4)
    engine.wait_for(remote)
    with RawSession(small) as hog:
        hog.tell(1, register=engine_pb2.Register(shard=common_pb2.Shard(count=1), band_bytes=[PAGE_BYTES]))
        hog.ask(2, store=engine_pb2.Store(shelf=1, hashes=join_hashes(new_hashes(16))))
        assert claimed(small) == 16
        assert summary(engine.store(new_hashes(4))) == summary(engine.load(remote)) == (0, "full")
        hog.ask(2, finish=engine_pb2.Finish(status=common_pb2.STATUS_CANCELLED))
        assert summary(engine.store(new_hashes(4))) == summary(engine.load(remote)) == (4, "ok")


def test_eviction_between_lookup_and_load(connect, small, fleet):
    writer, readers = Engine(connect(small), 16), [Engine(connect(node), 16) for node in (small, fleet.b)]
    hashes = writer.publish(16)
    for reader in readers:
        reader.wait_for(hashes)
    writer.publish(6)
    for reader in readers:
        assert summary(reader.load(hashes, keep=False)) == (10, "miss")
        assert reader.has_pages_of(writer, 10)
    assert small.metric("kvrouterd_evicted_pages_total") == 6
    eventually(lambda: readers[1].cache.lookup(hashes).pages == 10)
    # Being read from a peer ages a prefix as one, so its tail still goes first.
    writer.publish(9)
    assert readers[0].cache.lookup(hashes).pages == 7


def test_a_load_larger_than_the_pool_streams_through_it(connect, small, fleet):
    writer = Engine(connect(fleet.a), 200)
    hashes = writer.publish(200)
    for keep, layerwise in ((False, False), (False, True), (True, True), (True, False)):
        reader = Engine(connect(small), 200)
        reader.wait_for(hashes)
        assert summary(reader.load(hashes, keep=keep, layerwise=layerwise, timeout=60)) == (200, "ok")
        assert reader.has_pages_of(writer, 200)


def test_by_default_fetched_pages_displace_nothing(connect, small, fleet):
    local, remote = Engine(connect(small), 12), Engine(connect(fleet.a), 8).publish(8)
    local.publish(12)
    local.wait_for(remote)
    assert summary(local.load(remote)) == (8, "ok")
    assert small.metric("kvrouterd_pool_pages") == 12
    assert small.metric("kvrouterd_evicted_pages_total") == 0
