"""A released router and today's on the same servers. The release comes from the repository's history."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest

from kvrouterd.cli.cluster import start_child
from tests.packaging.test_release import release  # noqa: F401
from tests.router.servers import stored_pages
from tests.router.test_replicas import fleet_pages
from tests.support import MIB, Engine, eventually, summary

pytestmark = pytest.mark.valkey


@contextmanager
def as_released(release):  # noqa: F811
    with (
        mock.patch.dict(os.environ, PYTHONPATH=f"{release}:{release}/client"),
        mock.patch("kvrouterd.cli.cluster.start_child", start_child),
    ):
        yield


@pytest.mark.parametrize("is_cluster", [False, True], ids=["alone", "cluster"])
def test_both_answer_until_the_released_one_stops(start, cluster, connect, release, is_cluster):  # noqa: F811
    def released_keys():
        return [name for each in servers for name in each.client.keys("kvrouterd:1:*")]

    servers = start.cluster(password="pw") if is_cluster else [start.one(password="pw")]
    flags = "--node-expiry", "4s", "--index", f"redis://:pw@{servers[0].address}"
    with as_released(release):
        old = cluster.router(*flags)
    new = cluster.router(*flags)
    new.stop()
    a, b, leaver = (cluster.node(8 * MIB, old, "--router", new.listen) for _ in "abc")
    for daemon in (old, a, b, leaver):
        daemon.wait_ready()
    writer, reader = Engine(connect(a), 32), Engine(connect(b), 32)
    before, leaving = writer.publish(32), Engine(connect(leaver), 8).publish(8)
    eventually(lambda: fleet_pages(old, before) == 32)

    new.start()
    new.wait_ready()
    during = writer.publish(32)
    eventually(lambda: stored_pages(servers) == 72)
    # Each router now sweeps, and must leave the other's keys alone.
    leaver.stop()
    eventually(lambda: stored_pages(servers) == 64)
    for router in (old, new):
        eventually(
            lambda at=router: [fleet_pages(at, each) for each in (before, during, leaving)] == [32, 32, 0]
        )
        assert router.metric("kvrouterd_router_inventory_resets_total", reason="stale") == 0
    assert released_keys() and a.metric("kvrouterd_routers_connected") == 2

    old.stop()
    eventually(lambda: not released_keys())
    assert summary(reader.load(during, keep=False)) == (32, "ok") and reader.has_pages_of(writer, 32)

    # A rollback.
    with as_released(release):
        old.start()
    eventually(lambda: fleet_pages(old, during) == 32, 60)
