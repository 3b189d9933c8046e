"""The router's picture of the fleet, and life without it."""

from tests.chaos.fleet import descriptors
from tests.support import (
    MIB,
    Engine,
    eventually,
    frozen,
    kill,
    new_hashes,
    summary,
)


def test_an_absent_router_leaves_a_local_cache_and_is_told_everything_on_its_return(connect, cluster):
    router = cluster.router()
    kill(router)
    a, b = cluster.node(8 * MIB, router), cluster.node(8 * MIB, router)
    a.wait_ready()
    b.wait_ready()
    writer, local, remote = (Engine(connect(node), 20_001, page_bytes=64) for node in (a, a, b))
    hashes = writer.publish(20_000)
    assert summary(local.load(hashes)) == summary(local.cache.lookup(hashes)) == (20_000, "ok")
    assert summary(local.load([*hashes, *new_hashes(1)])) == (20_000, "unavailable")
    assert summary(remote.load(hashes)) == summary(remote.cache.lookup(hashes)) == (0, "unavailable")
    assert router.listen in remote.cache.lookup(hashes).detail
    assert a.metric("kvrouterd_routers_connected") == 0

    for snapshots in (1, 2):
        router.start()
        remote.wait_for(hashes)
        assert summary(remote.load(hashes, keep=False)) == (20_000, "ok")
        assert remote.has_pages_of(writer, 20_000)
        assert a.metric("kvrouterd_inventory_snapshots_total") == snapshots
        kill(router)


def test_a_frozen_router_does_not_hold_up_local_pages(connect, fleet):
    engine = Engine(connect(fleet.a), 5)
    hashes = [*engine.publish(4), *new_hashes(1)]
    with frozen(fleet.router.process):
        assert summary(engine.cache.lookup(hashes)) == summary(engine.load(hashes)) == (4, "unavailable")
    assert summary(engine.cache.lookup(hashes)) == (4, "miss")


def test_a_silent_node_expires_and_comes_back_and_a_restarted_one_holds_nothing(connect, cluster):
    router = cluster.router("--node-expiry", "1s")
    node = cluster.node(MIB, router)
    cluster.wait_ready()
    Engine(connect(node), 4).publish(4)
    eventually(lambda: router.metric("kvrouterd_router_pages") == 4)
    with frozen(node.process):
        eventually(lambda: router.metric("kvrouterd_router_pages") == 0)
    assert router.metric("kvrouterd_router_inventory_resets_total", reason="silent") >= 1
    eventually(lambda: router.metric("kvrouterd_router_pages") == 4)
    kill(node)
    eventually(lambda: router.metric("kvrouterd_router_nodes") == 0)
    node.start("--start-empty")
    eventually(lambda: router.metric("kvrouterd_router_nodes") == 1)
    assert router.metric("kvrouterd_router_pages") == 0


def test_streams_to_a_frozen_router_leave_no_connections(connect, cluster):
    router = cluster.router()
    engine = Engine(connect(cluster.node(16 * MIB, router)), 1)
    cluster.wait_ready()
    eventually(lambda: engine.cache.lookup(new_hashes(1)).status == "miss")
    before = descriptors(router.process)
    for _ in range(3):
        with frozen(router.process):
            assert engine.cache.lookup(new_hashes(1)).status == "unavailable"
        eventually(lambda: engine.cache.lookup(new_hashes(1)).status == "miss")
    # The first stream's TCP connection may not have been counted.
    eventually(lambda: descriptors(router.process) <= before + 1)
