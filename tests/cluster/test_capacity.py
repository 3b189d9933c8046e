"""A pool of 16 pages, beside the shared fleet."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvrouterd_client._protocol.generated import common_pb2, engine_pb2
from kvrouterd_client._protocol.wire import join_hashes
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
        hog.ask(2, store=engine_pb2.Store(shelf=1, hashes=join_hashes(new_hashes(16)), timeout_ms=60_000))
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


def test_cancels_while_waiting_for_room_leak_nothing(connect, small, fleet):
    writer, client = Engine(connect(fleet.a), 240), connect(small)
    hashes = writer.publish(240)
    Engine(client, 1).wait_for(hashes)

    def churn(first):
        reader = Engine(client, 240)
        for _ in range(25):
            load = reader.cache.load(hashes[first : first + 10], range(first, first + 10), keep=False)
            reader.cache.lookup(hashes)
            load.cancel()
            loaded = slice(first, first + load.result().pages)
            assert np.array_equal(reader.kv[:, loaded], writer.kv[:, loaded])

    with ThreadPoolExecutor(24) as threads:
        list(threads.map(churn, range(0, 240, 10)))
    eventually(lambda: claimed(small) == small.metric("kvrouterd_pool_used_bytes") == 0)


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_load_does_not_evict_the_local_pages_that_it_has_yet_to_reach(connect, small, fleet, layerwise):
    far, near, reader = (Engine(connect(node), 36) for node in (fleet.a, small, small))
    hashes, near.kv[:] = new_hashes(36), far.kv
    assert far.store(hashes[:24]).result().status == near.store(hashes, first=24).result().status == "ok"
    reader.wait_for(hashes)
    assert summary(reader.load(hashes, keep=True, layerwise=layerwise)) == (36, "ok")
    assert reader.has_pages_of(far, 36)


def test_large_pages_get_their_turn_among_small_ones(connect, small, fleet):
    writer, client, finished = Engine(connect(fleet.a), 240), connect(small), threading.Event()
    hashes, large_hashes = writer.publish(240), Engine(connect(fleet.a), 2, 12 * PAGE_BYTES).publish(2)
    large = Engine(client, 2, 12 * PAGE_BYTES)
    large.wait_for(large_hashes)

    def churn(first):
        reader = Engine(connect(small), 30)
        for _ in range(1000):
            if not finished.is_set():
                reader.load(hashes[first : first + 30], keep=False).result()

    with ThreadPoolExecutor(8) as threads:
        threads.map(churn, range(0, 240, 30))
        eventually(lambda: claimed(small) > 8)
        result = large.load(large_hashes, keep=False).result()
        finished.set()
    assert summary(result) == (2, "ok")


def test_a_stalled_store_keeps_only_what_it_may_write(small):
    hashes = new_hashes(12)
    with RawSession(small) as session:
        session.tell(
            1, register=engine_pb2.Register(shard=common_pb2.Shard(count=1), band_bytes=[PAGE_BYTES])
        )
        session.ask(2, store=engine_pb2.Store(shelf=1, hashes=join_hashes(hashes), timeout_ms=100))
        session.tell(2, seal=engine_pb2.Seal(checksums=bytes(8 * 10)))
        eventually(lambda: claimed(small) == 2)
