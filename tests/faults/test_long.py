"""Long pauses, many restarts, churn, and links that are slow or cut: `make test-slow`."""

import asyncio
import subprocess
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd.errors import StartupError
from kvrouterd.transport.ucx import Transport
from kvrouterd_client import Client
from tests.chaos.fleet import descriptors, private_mib
from tests.conftest import check_clean
from tests.faults.network import HostedDaemon, Network, isolated
from tests.support import MIB, Engine, claimed, eventually, frozen, kill, moved, restart, summary
from tests.transport.test_ucx import post

pytestmark = pytest.mark.slow
PAGES = 512


def loads_all(reader, writer, hashes, **options):
    reader.kv[:] = 0
    pages = reader.load(hashes, keep=False, **options).result().pages
    assert reader.has_pages_of(writer, pages)
    return pages == len(hashes)


@pytest.mark.parametrize("pause_s", [2, 60])
def test_a_paused_source_serves_again(connect, fleet, pause_s):
    writer, reader = Engine(connect(fleet.a), 40), Engine(connect(fleet.b), 40)
    hashes = writer.publish(40)
    eventually(lambda: loads_all(reader, writer, hashes))
    with frozen(fleet.a.process):
        end_s = time.monotonic() + pause_s
        while (started_s := time.monotonic()) < end_s:
            assert not loads_all(reader, writer, hashes, timeout=0.5) and time.monotonic() < started_s + 2
            time.sleep(0.1)
    eventually(lambda: loads_all(reader, writer, hashes))


def test_idle_daemons_sleep(connect, fleet):
    def cpu_s():
        return np.array([daemon.metric("process_cpu_seconds_total") for daemon in vars(fleet).values()])

    writer, reader = Engine(connect(fleet.a), 40), Engine(connect(fleet.b), 40)
    hashes = writer.publish(40)
    eventually(lambda: loads_all(reader, writer, hashes))
    before_s = cpu_s()
    time.sleep(10)
    assert (cpu_s() - before_s < 0.2).all()


def test_churn_of_fifty_times_the_pool_leaves_memory_flat(connect, cluster):
    router = cluster.router()
    node, peer = cluster.node(64 * MIB, router), cluster.node(64 * MIB, router)
    cluster.wait_ready()
    writer, reader = (Engine(connect(each), 1024, page_bytes=4096) for each in (node, peer))

    def churn(pools):
        for _ in range(16 * pools):
            hashes = writer.publish(1024)
            eventually(lambda hashes=hashes: reader.load(hashes, keep=True).result().pages == 1024)
        return np.array([private_mib(daemon.process) for daemon in cluster.daemons])

    before, after = churn(5), churn(50)
    print(f"MiB of the router and two nodes: {before.round(1)}, then {after.round(1)}")
    assert (after - before < 8).all()
    assert node.metric("kvrouterd_evicted_pages_total") >= 50 * 16384
    eventually(lambda: router.metric("kvrouterd_router_pages") <= 2 * 16384)


@pytest.mark.timeout(600)
@isolated
def test_twenty_restarts_with_room_for_one_pool(connect, cluster):
    router = cluster.router()
    (folder := cluster.folder / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "small", folder], check=True)
    flags = ["--state-dir", str(folder), "--socket", str(cluster.folder / "1/node.sock")]
    node, peer = cluster.node(32 * MIB, router, *flags), cluster.node(16 * MIB, router)
    with pytest.raises(
        StartupError, match=rf"needs {32 * MIB // 10**6}\d{{6}} bytes, but .* has {24 * MIB} free"
    ):
        node.wait_ready()
    peer.wait_ready()
    # Both engines stay up throughout, and the writer has the pool mapped at each kill.
    writer, reader, open_files = Engine(connect(node), 40), Engine(connect(peer), 40), []
    for cycle in range(20):
        restart(node, "--host-pool", "16MiB", *["--start-empty"] * (cycle % 2))
        eventually(lambda: writer.cache.lookup([bytes(8)]).status == "miss")
        hashes = writer.publish(40)
        eventually(lambda hashes=hashes: loads_all(reader, writer, hashes))
        open_files.append(descriptors(peer.process))
    assert min(open_files[-3:]) <= max(open_files[:3])
    node.stop()
    subprocess.run(["umount", "--lazy", folder], check=True)


@isolated
def test_ipv6_and_an_advertised_address_that_is_not_the_listening_one(connect, cluster):
    router = cluster.router("--listen", "[::1]:7400")
    a, b = (
        cluster.node(
            8 * MIB,
            None,
            "--router=[::1]:7400",
            f"--listen=[::]:{port}",
            f"--advertise=[::1]:{port}",
            "--insecure",
        )
        for port in (7410, 7420)
    )
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 8), Engine(connect(b), 8)
    hashes = writer.publish(8)
    eventually(lambda: loads_all(reader, writer, hashes))
    assert "node [::1]:7410 joined" in router.log and "linked to peer [::1]:7410" in b.log


@contextmanager
def wired_fleet(second_owner=False):
    """A reader and the owner of 32 MiB, each on a host of its own. A second owner is in another zone."""
    with Network(4) as network, Cluster() as cluster, ExitStack() as clients:
        router = HostedDaemon(cluster, network.hosts[0], "router", "--node-expiry", "60s")
        near, owner, spare = (
            HostedDaemon(
                cluster, host, "node", "--host-pool=128MiB", "--router", router.listen, "--zone-label", zone
            )
            for host, zone in zip(network.hosts[1:], "aab", strict=True)
        )
        cluster.wait_ready()
        reader, writer, copier = (
            Engine(clients.enter_context(Client(node.address)), PAGES) for node in (near, owner, spare)
        )
        hashes = writer.publish(PAGES)
        if second_owner:
            eventually(lambda: copier.load(hashes, keep=True).result().pages == PAGES)
            eventually(lambda: router.metric("kvrouterd_router_page_events_total") >= 2 * PAGES)
        eventually(lambda: loads_all(reader, writer, hashes))

        def load_slowly(**options):
            """Returns once the first pages have arrived, seconds before the last would."""
            network.impair([owner], [near], bytes_per_s=8 * MIB, one_way=True)
            reader.kv[:] = 0
            load = reader.load(hashes, keep=False, **options)
            eventually(lambda: reader.has_pages_of(writer, 1) or load.done())
            return load

        yield SimpleNamespace(**locals())
        check_clean(cluster.daemons)


@isolated
def test_on_a_slow_link_a_load_gives_its_leading_pages_at_the_deadline():
    with wired_fleet() as fleet:
        pages, status = summary(fleet.load_slowly(timeout=2.5))
        assert 0 < pages < PAGES and status == "timeout" and fleet.reader.has_pages_of(fleet.writer, pages)


@isolated
def test_a_source_frozen_mid_transfer_never_writes_slots_that_were_reused():
    with wired_fleet() as fleet:
        load = fleet.load_slowly(timeout=60)
        with frozen(fleet.owner.process):
            load.cancel()
            assert 0 < load.result().pages < PAGES and load.result().status == "cancelled"
            fleet.reader.kv[:] = 7
        eventually(lambda: claimed(fleet.owner) == claimed(fleet.near) == 0)
        assert (fleet.reader.kv == 7).all()


@pytest.mark.parametrize("second_owner", [False, True])
@isolated
def test_a_source_killed_mid_transfer_ends_the_load_within_a_second(second_owner):
    with wired_fleet(second_owner) as fleet:
        load = fleet.load_slowly(timeout=60)
        kill(fleet.owner)
        killed_s, (pages, status) = time.monotonic(), summary(load)
        print(f"it ended {time.monotonic() - killed_s:.2f} s after the kill")
        assert time.monotonic() < killed_s + 1 and fleet.reader.has_pages_of(fleet.writer, pages)
        assert (pages == PAGES, status) == ((True, "ok") if second_owner else (False, "unavailable"))


@isolated
def test_transfers_resume_when_a_cut_link_heals():
    with wired_fleet() as fleet:
        for _ in range(3):
            mend = fleet.network.impair([fleet.owner], [fleet.near], loss=1)
            assert not loads_all(fleet.reader, fleet.writer, fleet.hashes, timeout=3)
            mend()
            eventually(lambda: loads_all(fleet.reader, fleet.writer, fleet.hashes))


@isolated
def test_a_failing_peer_is_avoided_until_it_recovers():
    def load():
        assert loads_all(fleet.reader, fleet.writer, fleet.hashes[:4])
        time.sleep(0.1)

    with wired_fleet(second_owner=True) as fleet:
        # The router still hears from it, so only the reader can tell.
        mend = fleet.network.impair([fleet.owner], [fleet.near], loss=1)
        end_s = time.monotonic() + 25
        while time.monotonic() < end_s:
            load()
        assert fleet.near.metric("kvrouterd_peer_failures_total") == 1
        mend()
        sent = moved(fleet.owner, "source_write")
        eventually(lambda: load() or moved(fleet.owner, "source_write") > sent, 60)


@isolated
def test_a_link_to_a_peer_that_drops_packets_does_not_block_the_node():
    async def scenario():
        ends = []
        for host in network.hosts:
            with host.entered():
                ends.append(SimpleNamespace(host=host, transport=Transport(loopback_only=False)))
        mend, page = network.impair(ends[:1], ends[1:], loss=1), np.ones(MIB, np.uint8)
        with ends[0].host.entered():
            # It would not return before the mending.
            owner = ends[0].transport.sender.connect(ends[1].transport.receiver.address)
        mend()
        with ends[1].host.entered():
            reader = ends[1].transport.receiver.connect(ends[0].transport.sender.address)
        landed = np.zeros_like(page)
        await asyncio.gather(post(owner.send, [page], 1), post(reader.receive, [landed], 1))
        assert landed.all()

    with Network(2) as network:
        asyncio.run(asyncio.wait_for(scenario(), 20))
