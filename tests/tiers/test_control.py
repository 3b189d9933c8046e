import json

import numpy as np
import pytest

from tests.support import (
    MIB,
    PAGE_BYTES,
    Engine,
    claimed,
    command,
    eventually,
    frozen,
    kill,
    moved,
    new_hashes,
    pool_pages,
    summary,
)


def holders(daemons, connect, hashes, model):
    """The nodes on which the pages load with no transfer."""
    found = []
    for node in daemons:
        before = moved(node, "local_deliver")
        Engine(connect(node), len(hashes), model=model).load(hashes, keep=False).result()
        found.append(moved(node, "local_deliver") - before == len(hashes) * PAGE_BYTES)
    return found


def test_prefetch_and_replicate(fleet, connect):
    nodes = fleet.a, fleet.b, fleet.c
    writer, reader = (Engine(connect(node), 40, model="copies") for node in nodes[:2])
    hashes = writer.publish(40)
    assert summary(writer.cache.replicate(hashes, 2)) == (40, "ok")
    assert sum(holders(nodes, connect, hashes, "copies")) == 2
    result = writer.cache.replicate(hashes, 4).result()
    assert result.status == "unavailable" and "3 of 4" in result.detail

    reader.wait_for(hashes := writer.publish(40))
    assert summary(reader.cache.prefetch([*hashes, *new_hashes(1)])) == (40, "miss")
    assert holders(nodes, connect, hashes, "copies") == [True, True, False]
    assert summary(reader.load(hashes)) == (40, "ok") and reader.has_pages_of(writer, 40)


def test_the_commands_work_on_a_node_that_has_never_seen_the_model(fleet, connect):
    writer, probe = (Engine(connect(node), 5, model="by name") for node in (fleet.a, fleet.c))
    probe.wait_for(hashes := writer.publish(5))
    text, named = "\r\n".join(map(bytes.hex, hashes)), ("--model", "by name", "--node", fleet.b.listen)
    assert command("prefetch", *named, hashes[0].hex()).output == "1 pages in memory\n"
    assert command("pin", *named, "--ttl", "1m", "-", stdin=text).output == "5 pages pinned\n"
    assert command("unpin", *named, "-", stdin=text).output == "5 pages unpinned\n"
    assert command("replicate", *named, "--nodes", 3, "-", stdin=text).output == "5 pages on 3 nodes\n"
    cleared = command("clear", "--model", "by name", "--node", fleet.a.address, "--json")
    assert json.loads(cleared.output) == {"pages": 15, "status": "ok", "detail": "", "unreached": []}
    assert command("prefetch", *named, "-", stdin=text).exit_code == 1
    assert "'xyz' is not a page hash" in command("pin", *named, "xyz").output


def test_clear_names_a_node_that_it_could_not_reach(fleet, connect):
    client = connect(fleet.a)
    engines = [Engine(connect(node), 3, model="old") for node in (fleet.a, fleet.b, fleet.c)]
    stored, other = [engine.publish(3) for engine in engines], Engine(client, 3, model="old", tenant="t")
    kept = other.publish(3)
    with frozen(fleet.c.process):
        result = client.clear("old", timeout=1)
    assert (result.pages, result.status, result.unreached) == (6, "unavailable", (fleet.c.listen,))
    assert engines[1].load(stored[1]).result().pages == 0 and other.cache.lookup(kept).pages == 3


def test_drain_hands_over_the_hottest_pages(cluster, connect):
    router = cluster.router()
    a, b, c = (cluster.node(8 * MIB, router) for _ in "abc")
    cluster.wait_ready()
    writer, reader = Engine(client := connect(a), 20), Engine(connect(b), 20)
    hot, cold, warm = (writer.publish(20) for _ in range(3))
    writer.load(hot).result()
    eventually(lambda: router.metric("kvrouterd_router_nodes") == 3)
    assert summary(client.drain(max_bytes=40 * PAGE_BYTES)) == (40, "ok")
    assert (pool_pages(b, "host"), pool_pages(c, "host")) == (20, 20)
    kill(a)
    eventually(lambda: [reader.cache.lookup(hashes).pages for hashes in (hot, warm, cold)] == [20, 20, 0])
    assert summary(reader.load(hot)) == (20, "ok") and reader.has_pages_of(writer, 20)
    kill(c)
    eventually(lambda: router.metric("kvrouterd_router_nodes") == 1)
    assert "no other node answers" in command("drain", "--node", b.address).output


@pytest.fixture
def small(cluster):
    def start(*flags):
        (node := cluster.node(4 * MIB, None, *flags)).wait_ready()
        return node

    return start


def test_pins_outlast_eviction_until_they_end(small, connect):
    engine = Engine(connect(node := small()), 44)
    hashes = engine.publish(40)
    assert summary(engine.cache.pin(hashes, ttl=600)) == (32, "full")
    assert summary(engine.cache.unpin(hashes[20:])) == (12, "ok")
    assert (node.metric("kvrouterd_pinned_pages"), claimed(node)) == (20, 0)
    engine.publish(44)
    assert engine.cache.lookup(hashes).pages == 20
    assert summary(engine.cache.pin(hashes[10:20], ttl=0.05)) == (10, "ok")
    eventually(lambda: node.metric("kvrouterd_pinned_pages") == 10)
    engine.publish(44), engine.publish(44)
    assert engine.cache.lookup(hashes).pages == 10


def test_a_tenant_over_its_quota_evicts_only_itself(small, connect):
    node = small("--tenant-quota", "greedy=1MiB")
    greedy, modest = Engine(connect(node), 20, tenant="greedy"), Engine(connect(node), 40)
    kept = modest.publish(40)
    stored = [greedy.publish(8) for _ in range(10)]
    assert [greedy.cache.lookup(hashes).pages for hashes in stored[-3:]] == [0, 8, 8]
    result = greedy.store(new_hashes(20)).result()
    assert summary(result) == (16, "full") and "quota" in result.detail
    assert modest.cache.lookup(kept).pages == 40
    assert node.metric("kvrouterd_quota_used_bytes", tenant="greedy") == MIB


@pytest.mark.parametrize(("policy", "survivors"), [("lru", 0), ("frequency", 8)])
def test_the_frequency_policy_keeps_a_popular_prefix_through_a_scan(small, connect, policy, survivors):
    engine = Engine(connect(small("--eviction", policy)), 8)
    popular = engine.publish(8)
    for _ in range(40):
        for _ in range(4):
            engine.publish(8)
        assert summary(engine.load(popular)) == (8, "ok")
    for _ in range(10):
        engine.publish(8)
    assert engine.cache.lookup(popular).pages == survivors


def test_a_full_pool_keeps_fetched_pages_only_once_they_are_fetched_again(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(4 * MIB, router) for _ in "ab")
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 20), Engine(connect(b), 64)
    reader.publish(64)
    reader.wait_for(hashes := writer.publish(20))
    for _ in range(4):
        assert summary(reader.load(hashes)) == (20, "ok")
    assert moved(b, "remote_deliver") == moved(b, "local_deliver") == 40 * PAGE_BYTES


def test_a_drain_larger_than_its_peer_leaves_the_hottest_there(cluster, connect):
    router = cluster.router()
    a, b = cluster.node(8 * MIB, router), cluster.node(4 * MIB, router)
    cluster.wait_ready()
    client, peer = connect(a), connect(b)
    cold, hot = (Engine(client, 56, model=model).publish(56) for model in ("cold", "hot"))
    eventually(lambda: router.metric("kvrouterd_router_nodes") == 2)
    result = client.drain()
    assert result.status == "full" and 56 <= result.pages <= 64
    kill(a)
    assert summary(Engine(peer, 56, model="hot").load(hot)) == (56, "ok")
    assert Engine(peer, 56, model="cold").load(cold).result().pages <= 8


def test_pins_and_allocations_leave_room_and_a_refusal_evicts_nothing(small, connect):
    client = connect(small())
    engine = Engine(client, 60)
    hashes = engine.publish(60)

    def allocate(slots):
        return client.allocate(model="m", page_tokens=1, layers=[np.empty((slots, PAGE_BYTES), np.uint8)])

    assert summary(engine.cache.pin(hashes[30:31], ttl=600)) == (1, "ok")
    assert not allocate(40).direct and engine.cache.lookup(hashes).pages == 60
    cache = allocate(30)
    assert cache.direct and engine.cache.lookup(hashes).pages > 31
    assert summary(engine.cache.pin(hashes[:30], ttl=600)) == (17, "full")
    engine.publish(16)


def test_pages_on_disk_return_to_memory_only_within_the_quota(small, connect, tmp_path):
    node = small("--tenant-quota", "t=1MiB", "--disk-pool", f"{tmp_path}=32MiB")
    tenant, other, hashes = Engine(connect(node), 48, tenant="t"), Engine(connect(node), 40), []
    for _ in range(4):
        hashes += tenant.publish(12)
        other.publish(40), other.publish(40)
    assert summary(tenant.load(hashes, keep=True)) == (48, "ok")
    assert tenant.cache.pin(hashes, ttl=600).result().status == "full"
    eventually(lambda: node.metric("kvrouterd_quota_used_bytes", tenant="t") <= MIB)
