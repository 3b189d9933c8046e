"""Pages between real node processes, when nothing fails."""

import numpy as np
import pytest

from kvrouterd_client import page_hashes
from tests.support import (
    MIB,
    PAGE_BYTES,
    TRANSPORT,
    Engine,
    claimed,
    eventually,
    frozen,
    moved,
    new_hashes,
    random_bytes,
    summary,
)


def test_a_prompt_moves_byte_for_byte(connect, cluster):
    router = cluster.router()
    a, b = cluster.node(64 * MIB, router), cluster.node(64 * MIB, router)
    cluster.wait_ready()
    hashes = page_hashes(range(4268), page_tokens=64)
    sent, landed = random_bytes(12, 2, 80, 64, 256), np.zeros((12, 2, 80, 64, 256), np.uint8)
    writer = connect(a).register(model="m@1", page_tokens=64, layers=[tuple(layer) for layer in sent])
    reader = connect(b).register(model="m@1", page_tokens=64, layers=[tuple(layer) for layer in landed])
    from_slots, to_slots = (np.random.default_rng(seed).permutation(80)[:66] for seed in (1, 2))

    assert summary(writer.store(hashes, from_slots)) == (66, "ok")
    eventually(lambda: reader.lookup(hashes).pages == 66)
    result = reader.load(hashes, to_slots).result()

    assert (result.pages * 64, result.status) == (4224, "ok")
    assert np.array_equal(landed[:, :, to_slots], sent[:, :, from_slots])
    assert not np.delete(landed, to_slots, axis=2).any()
    size_bytes = sent[:, :, :66].nbytes
    eventually(lambda: b.metric("kvrouterd_operations_total", op="load", outcome="ok") == 1)
    eventually(lambda: moved(a, "source_write") == size_bytes)
    assert moved(a, "store") == moved(b, "remote_deliver") == size_bytes
    assert moved(b, "local_deliver") == 0
    assert b.metric("kvrouterd_load_pages_total", source="remote") == 66
    assert b.metric("kvrouterd_peer_transports", transport=TRANSPORT) == b.metric("kvrouterd_peers") == 1
    for node in (a, b):
        operations = node.samples("kvrouterd_operations_total")
        assert not any(
            count for labels, count in operations if labels["outcome"] != "ok" and labels["op"] != "lookup"
        )
        assert (
            node.metric("kvrouterd_peer_failures_total")
            == node.metric("kvrouterd_checksum_failures_total")
            == 0
        )


@pytest.mark.parametrize("layerwise", [False, True])
def test_one_load_draws_on_local_pages_and_two_owners(connect, fleet, layerwise):
    engines = {node: Engine(connect(node), 90) for node in (fleet.a, fleet.b, fleet.c)}
    hashes, whole = new_hashes(91), engines[fleet.a]
    for node, start, stop in ((fleet.a, 0, 40), (fleet.b, 40, 50), (fleet.c, 50, 80), (fleet.a, 80, 90)):
        engines[node].kv[:] = whole.kv
        assert engines[node].store(hashes[:stop], first=start).result().status == "ok"
    reader = Engine(connect(fleet.b), 91)
    reader.wait_for(hashes[:90])
    expected = [(fleet.a, "source_write", 50), (fleet.c, "source_write", 30), (fleet.b, "local_deliver", 10)]
    expected = [(node, op, moved(node, op) + pages * PAGE_BYTES) for node, op, pages in expected]

    load = reader.load(hashes, layerwise=layerwise)

    assert [load.wait_layer(layer) for layer in range(4)] == [90] * 4
    assert summary(load) == summary(reader.cache.lookup(hashes)) == (90, "miss")
    assert reader.has_pages_of(whole, 90)
    eventually(lambda: all(moved(node, op) == total for node, op, total in expected))


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize(("keep", "second_source"), [(True, "local"), (None, "local"), (False, "remote")])
def test_keep(connect, fleet, keep, second_source, layerwise):
    writer, first, second = (Engine(connect(node), 8) for node in (fleet.a, fleet.b, fleet.b))
    hashes, used_bytes = writer.publish(8), fleet.b.metric("kvrouterd_pool_used_bytes")
    first.wait_for(hashes)
    assert summary(first.load(hashes, keep=keep, layerwise=layerwise)) == (8, "ok")
    used_bytes += 0 if keep is False else 8 * PAGE_BYTES
    eventually(lambda: fleet.b.metric("kvrouterd_pool_used_bytes") == used_bytes)
    before = moved(fleet.b, f"{second_source}_deliver")
    assert summary(second.load(hashes, keep=False)) == (8, "ok")
    assert second.has_pages_of(writer, 8)
    assert moved(fleet.b, f"{second_source}_deliver") - before == 8 * PAGE_BYTES


@pytest.mark.parametrize("keep", [True, False])
def test_concurrent_loads_share_a_transfer(connect, fleet, keep):
    writer, readers = Engine(connect(fleet.a), 640), [Engine(connect(fleet.c), 640) for _ in range(3)]
    hashes, before = writer.publish(640), moved(fleet.a, "source_write")
    readers[0].wait_for(hashes)
    with frozen(fleet.a.process):
        loads = [reader.load(hashes, keep=keep, timeout=30) for reader in readers]
        for reader in readers:
            reader.cache.lookup([])  # A session is ordered, so the node has seen the load.
    assert [summary(load) for load in loads] == [(640, "ok")] * 3
    assert all(reader.has_pages_of(writer, 640) for reader in readers)
    eventually(lambda: claimed(fleet.a) == 0)
    assert moved(fleet.a, "source_write") - before == 640 * PAGE_BYTES


def test_a_cancel_detaches_one_waiter_and_leaves_nothing_behind(connect, fleet):
    writer, quitter, stayer = (Engine(connect(node), 64) for node in (fleet.a, fleet.b, fleet.b))
    hashes, untouched = writer.publish(64), quitter.kv.copy()
    stayer.wait_for(hashes)
    names = ("kvrouterd_pool_used_bytes", "kvrouterd_peer_failures_total")
    before = [fleet.b.metric(name) for name in names]
    with frozen(fleet.a.process):
        abandoned, load = quitter.load(hashes, keep=False), stayer.load(hashes, keep=False)
        eventually(lambda: claimed(fleet.b))
        abandoned.cancel()
        assert summary(abandoned) == (0, "cancelled")
    assert summary(load) == (64, "ok")
    assert stayer.has_pages_of(writer, 64)
    assert np.array_equal(quitter.kv, untouched)
    for _ in range(100):
        cancelled = quitter.load(hashes, keep=False)
        quitter.cache.lookup(hashes)
        cancelled.cancel()
        assert quitter.has_pages_of(writer, cancelled.result().pages)
    eventually(lambda: [fleet.b.metric(name) for name in names] == before)


def test_scattered_pages_are_packed(connect, fleet):
    writer, reader = Engine(connect(fleet.a), 50), Engine(connect(fleet.b), 50)
    hashes, order = new_hashes(50), np.random.default_rng(0).permutation(50)
    assert summary(writer.cache.store([hashes[page] for page in order], order)) == (50, "ok")
    for engine in (reader, Engine(connect(fleet.a), 50)):
        engine.wait_for(hashes)
        assert summary(engine.load(hashes)) == (50, "ok")
        assert engine.has_pages_of(writer, 50)


@pytest.mark.parametrize(
    "change",
    [
        {"model": "m@2"},
        {"tenant": "other"},
        {"page_tokens": 8},
        {"shard": (0, 2)},
        {"layers": [np.zeros((2, 4, 8), np.int16)]},
        {"layers": [np.zeros((2, 8, 4), np.float16)]},
    ],
    ids=["revision", "tenant", "page size", "shards", "dtype", "shape"],
)
def test_differing_namespaces_miss_each_other(connect, fleet, change):
    same = {"model": "m@1", "page_tokens": 4, "layers": [np.ones((2, 4, 8), np.float16)]}
    hashes = new_hashes(2)
    assert summary(connect(fleet.a).register(**same).store(hashes, [0, 1])) == (2, "ok")
    control = connect(fleet.b).register(**same)
    eventually(lambda: control.lookup(hashes).pages == 2)
    for node in (fleet.a, fleet.b):
        other = connect(node).register(**same | change)
        assert summary(other.lookup(hashes)) == summary(other.load(hashes, [0, 1])) == (0, "miss")


def test_a_prefix_counts_only_with_all_shards_which_never_mix(connect, fleet):
    first, second = Engine(connect(fleet.a), 4, shard=(0, 2)), Engine(connect(fleet.b), 4, 4096, shard=(1, 2))
    hashes = first.publish(4)
    assert summary(first.cache.lookup(hashes)) == (0, "miss")
    assert summary(Engine(connect(fleet.a), 4, shard=(1, 2)).load(hashes)) == (0, "miss")
    assert summary(second.store(hashes)) == (4, "ok")
    for writer, reader in (
        (first, Engine(connect(fleet.c), 4, shard=(0, 2))),
        (second, Engine(connect(fleet.c), 4, 4096, shard=(1, 2))),
    ):
        reader.wait_for(hashes)
        assert summary(reader.load(hashes)) == (4, "ok")
        assert reader.has_pages_of(writer, 4)


def test_a_lookup_shows_the_pages_after_a_gap(fleet, connect):
    source, reader, hashes = Engine(connect(fleet.a), 4), Engine(connect(fleet.b), 4), new_hashes(4)
    source.store(hashes, first=2).result()
    reader.wait_for(hashes[2:])
    found = reader.cache.lookup(hashes)
    assert (found.pages, found.present) == (0, (False, False, True, True))


def test_a_small_load_takes_a_link_of_its_own_beside_a_bulk_one(fleet, connect):
    writer, bulk, small = (
        Engine(connect(fleet.a), 400),
        Engine(connect(fleet.c), 400),
        Engine(connect(fleet.c), 1),
    )
    many, one = writer.publish(400), writer.publish(1)
    small.wait_for(one)
    assert summary(small.load(one, keep=False)) == (1, "ok")
    links = fleet.c.log.count(f"linked to peer {fleet.a.listen}")
    with frozen(fleet.a.process):
        loads = [bulk.load(many, keep=False)]
        eventually(lambda: claimed(fleet.c) > 100)
        loads.append(small.load(one, keep=False))
        eventually(lambda: claimed(fleet.c) % 2)
    assert [summary(load) for load in loads] == [(400, "ok"), (1, "ok")]
    assert bulk.has_pages_of(writer, 400) and small.has_pages_of(writer, 1)
    assert fleet.c.log.count(f"linked to peer {fleet.a.listen}") == links + 1
