"""Real nodes and routers under load, while the index's primary is replaced: `make test-valkey`."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
import redis

from kvrouterd_client import RouterClient
from tests.certificates import issue_certificates
from tests.router.servers import SERVICE, free_port, stored_pages
from tests.router.test_replicas import fleet_pages
from tests.support import MIB, Engine, eventually, restart, summary

pytestmark = pytest.mark.valkey
PASSWORD = "hunter2"
SETTLE_S = 60


def with_sentinels(start, password_file):
    primary = start.one(f"masterauth {PASSWORD}", password=PASSWORD)
    replica = start.replica_of(primary, PASSWORD)
    login = f"sentinel auth-pass {SERVICE} {PASSWORD}"
    sentinels = [start.sentinel(primary, login, quorum=2, password=PASSWORD) for _ in "abc"]

    def is_watching(sentinel):
        state = sentinel.client.sentinel_master(SERVICE)
        replicas = sentinel.client.sentinel_slaves(SERVICE)
        return state["num-other-sentinels"] == 2 and [each["master-link-status"] for each in replicas] == [
            "ok"
        ]

    def depose():
        with suppress(redis.ResponseError):
            return sentinels[0].call("SENTINEL", "FAILOVER", SERVICE)

    eventually(lambda: all(map(is_watching, sentinels)), SETTLE_S)
    url = f"redis+sentinel://{','.join(each.address for each in sentinels)}/{SERVICE}"
    flags = ["--index", url, "--sentinel-password-file", password_file]
    return SimpleNamespace(flags=flags, primary=primary, replica=replica, others=[], depose=depose)


def as_cluster(start, number):
    pairs = start.cluster_with_replicas(PASSWORD)
    primary, replica = pairs.pop(number)
    return SimpleNamespace(
        flags=["--index", f"redis://{primary.address},{pairs[0][0].address}"],
        primary=primary,
        replica=replica,
        others=[each for each, _ in pairs],
        depose=lambda: replica.call("CLUSTER", "FAILOVER", "TAKEOVER"),
    )


@pytest.fixture(params=["sentinel", "cluster, pages only", "cluster, node records"])
def index(request, start, tmp_path):
    (file := tmp_path / "password").write_text(f"{PASSWORD}\n")
    if request.param == "sentinel":
        index = with_sentinels(start, str(file))
    else:
        with_records = redis.crc.key_slot(b"{nodes}") * 3 // 16384
        index = as_cluster(start, with_records if "records" in request.param else (with_records + 1) % 3)
    index.flags += ["--index-password-file", str(file)]
    return index


def listed(router, hashes):
    """Whether the router lists each page."""
    with suppress(ConnectionError), RouterClient(router.listen) as client:
        return [client.match("test", [each]).fleet_pages for each in hashes]


def held(engine, hashes):
    return [engine.load([each]).result().pages for each in hashes]


@contextmanager
def under_load(writer, reader):
    """One node stores and evicts pages, and another loads them. Gives the outcomes and the pages so far."""
    stop, load = threading.Event(), SimpleNamespace(outcomes=Counter(), hashes=[])

    def work():
        for _ in range(50_000):
            if stop.is_set():
                return
            load.hashes += writer.publish(4)
            reader.kv[:] = 0
            pages, status = summary(reader.load(load.hashes[-32:][:4], keep=False))
            assert reader.has_pages_of(writer, pages)
            load.outcomes[status] += 1

    with ThreadPoolExecutor(1) as threads:
        working = threads.submit(work)
        try:
            yield load
        finally:
            stop.set()
            working.result()
    assert set(load.outcomes) <= {"ok", "miss", "unavailable", "timeout"}


def more_hits(load):
    before = load.outcomes["ok"]
    eventually(lambda: load.outcomes["ok"] > before + 20, SETTLE_S)


@pytest.mark.parametrize("fault", ["killed", "frozen", "deposed"])
def test_the_index_converges_after_a_failover_that_loses_writes(index, cluster, connect, fault):
    """A deposed primary gives no error, so only the lost writes can tell a router of the failover."""
    routers = [cluster.router("--node-expiry", "4s", *index.flags) for _ in "ab"]
    both = routers[0], "--router", routers[1].listen
    nodes = cluster.node(2 * MIB, routers[1]), cluster.node(8 * MIB, *both), cluster.node(8 * MIB, *both)
    cluster.wait_ready()
    quiet, writer, reader = (Engine(connect(node), 24) for node in nodes)
    hashes = quiet.publish(24)
    eventually(lambda: listed(routers[0], hashes) == [1] * 24)

    with under_load(writer, reader) as load:
        more_hits(load)
        eventually(lambda: index.replica.is_in_step_with(index.primary))
        index.replica.stop_replicating(index.primary)
        # The replica learns neither of these pages, nor of those that they evict.
        hashes += quiet.publish(24)
        truth = held(quiet, hashes)
        assert 0 in truth
        eventually(lambda: listed(routers[0], hashes) == truth)
        if fault == "deposed":
            eventually(index.depose)
        else:
            index.primary.process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        eventually(index.replica.is_primary, SETTLE_S)
        # Only a new snapshot of the quiet node can repair the new primary.
        eventually(lambda: nodes[0].metric("kvrouterd_inventory_snapshots_total") > 1, SETTLE_S)
        more_hits(load)

    hashes += load.hashes[-160:]
    truth += held(writer, load.hashes[-160:])
    eventually(lambda: all(listed(router, hashes) == truth for router in routers), SETTLE_S)
    eventually(lambda: stored_pages([index.replica, *index.others]) == sum(truth), SETTLE_S)
    restart(routers[1])
    eventually(lambda: listed(routers[1], hashes) == truth, SETTLE_S)
    for daemon in cluster.daemons:
        assert PASSWORD not in daemon.log + daemon.get("/metrics")


def test_a_cluster_shares_the_pages_evenly_and_can_move_them(start, cluster, connect):
    servers = start.cluster()
    router = cluster.router("--index", f"redis://{servers[0].address}")
    node = cluster.node(32 * MIB, router)
    cluster.wait_ready()
    engine = Engine(connect(node), 4000, page_bytes=4096)
    hashes = engine.publish(4000)
    eventually(lambda: stored_pages(servers) == 4000)
    assert all(1000 < stored_pages([each]) < 1750 for each in servers)

    source, target, slot = servers[0], servers[1], 512
    source_id, target_id = (each.call("CLUSTER", "MYID") for each in (source, target))
    target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    while names := source.call("CLUSTER", "GETKEYSINSLOT", slot, 20):
        source.call("MIGRATE", "127.0.0.1", target.port, "", 0, 20_000, "KEYS", *names)
        hashes += engine.publish(32)
    for each in (target, source, servers[2]):
        each.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    eventually(lambda: fleet_pages(router, hashes) == len(hashes) == stored_pages(servers), SETTLE_S)
    assert target.call("CLUSTER", "COUNTKEYSINSLOT", slot)


def test_sentinel_and_primary_over_tls(start, cluster, connect, tmp_path):
    files = issue_certificates(tmp_path / "tls")
    tls = [f"tls-ca-cert-file {files['tls_ca']}", f"tls-cert-file {files['tls_cert']}"]
    tls += [f"tls-key-file {files['tls_key']}", "tls-replication yes", "tls-auth-clients no"]
    primary = start.one(f"tls-port {(primary_port := free_port())}", *tls)
    start.sentinel(SimpleNamespace(port=primary_port), f"tls-port {(port := free_port())}", *tls)
    url = f"rediss+sentinel://127.0.0.1:{port}/{SERVICE}?ssl_ca_certs={files['tls_ca']}"
    node = cluster.node(MIB, cluster.router("--index", url))
    cluster.wait_ready()
    Engine(connect(node), 4).publish(4)
    eventually(lambda: stored_pages([primary]) == 4)
