"""Real nodes with several routers, and with an index that fails."""

import subprocess
import sys
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrouterd.cli.cluster import Daemon, free_address
from kvrouterd_client import RouterClient
from kvrouterd_client._protocol.generated import router_pb2
from tests.support import MIB, Engine, eventually, hello, inventory_stream, kill, moved, new_hashes, summary


def fleet_pages(router, hashes):
    try:
        with RouterClient(router.listen) as client:
            return client.match("test", hashes).fleet_pages
    except ConnectionError:
        return 0


def test_two_routers_and_what_can_happen_to_them(connect, cluster, servers, index_flags):
    routers = [cluster.router("--node-expiry", "2s", *index_flags) for _ in "ab"]
    a, b = (cluster.node(8 * MIB, routers[0], "--router", routers[1].listen) for _ in "ab")
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 32), Engine(connect(b), 32)
    hashes = writer.publish(32)
    eventually(lambda: all(fleet_pages(router, hashes) == 32 for router in routers))
    # A shared index is fed once.
    assert a.metric("kvrouterd_routers_connected") == (1 if servers else 2)

    def load_until(stop):
        outcomes = set()
        for _ in range(20_000):
            if not stop.is_set():
                reader.kv[:] = 0
                outcomes.add((*summary(reader.load(hashes, keep=False)), reader.has_pages_of(writer, 32)))
        return outcomes

    def more_loads():
        before = moved(b, "remote_deliver")
        eventually(lambda: moved(b, "remote_deliver") > before + 20 * writer.kv.nbytes)

    stop = threading.Event()
    with ThreadPoolExecutor(1) as threads, RouterClient(*(router.listen for router in routers)) as gateway:
        loads = threads.submit(load_until, stop)
        try:
            # Each in turn, so one of them is the one in use. The last to have restarted is not.
            for router, end in [(routers[0], kill), (routers[1], kill), (routers[0], Daemon.stop)]:
                more_loads()
                end(router)
                more_loads()
                eventually(lambda: gateway.match("test", hashes).fleet_pages == 32)
                if end is not kill:
                    break
                router.start()
                router.wait_ready()
                eventually(lambda router=router: fleet_pages(router, hashes) == 32)
        finally:
            stop.set()
    assert loads.result() == {(32, "ok", True)}

    for server in servers:
        server.client.flushall()
        assert reader.load(hashes, keep=False).result().status in ("ok", "miss", "unavailable")
        eventually(lambda: fleet_pages(routers[1], hashes) == 32)
    if servers:
        servers[-1].stop()
        # For a moment, the node still remembers the owner.
        eventually(lambda: summary(reader.load(hashes, keep=False)) == (0, "unavailable"))
        assert summary(writer.load(hashes)) == (32, "ok")
        servers[-1].start()
        eventually(lambda: summary(reader.load(hashes, keep=False)) == (32, "ok"), timeout_s=60)
        assert reader.has_pages_of(writer, 32)


def test_a_router_is_not_ready_while_a_snapshot_is_coming(cluster):
    def is_ready():
        try:
            return bool(router.get("/readyz"))
        except urllib.error.HTTPError:
            return False

    def is_listening():
        return "listening" in router.log

    router = cluster.router("--node-expiry", "60s")
    eventually(is_listening)
    with inventory_stream(router) as stream:
        stream.send(hello(1, free_address()))
        stream.send(router_pb2.InventoryRequest(sequence=1, more_snapshot=True))
        cluster.router().wait_ready()  # One that started later is ready by now.
        assert router.get("/healthz") and not is_ready()
        stream.send(router_pb2.InventoryRequest(sequence=2))
        eventually(is_ready)


# A node whose resolver reads a file, since a test cannot change DNS.
WITH_RESOLVER = """
import sys
from pathlib import Path
from kvrouterd.cli.main import main
from kvrouterd.serving import routers
from kvrouterd.serving.address import Address
records, routers._RESOLVE_EVERY_S = Path(sys.argv.pop(1)), 0.05
async def resolve(name):
    return set(map(Address.parse, records.read_text().split()))
routers.resolve = resolve
main()
"""


def test_a_name_that_resolves_to_several_routers(cluster):
    routers, records = [cluster.router() for _ in "abc"], cluster.folder / "records"
    cluster.wait_ready()
    records.write_text(f"{routers[0].listen} {routers[1].listen}")
    flags = ["--router", "routers.invalid:1", "--listen", free_address(), "--http", free_address()]
    flags += ["--state-dir", cluster.folder / "node", "--host-pool", "1MiB"]
    with subprocess.Popen([sys.executable, "-c", WITH_RESOLVER, records, "node", *flags]) as node:
        try:
            eventually(lambda: [router.metric("kvrouterd_router_nodes") for router in routers] == [1, 1, 0])
            records.write_text(f"{routers[2].listen} {routers[1].listen}")
            eventually(lambda: [router.metric("kvrouterd_router_nodes") for router in routers] == [0, 1, 1])
        finally:
            node.terminate()


def test_one_router_under_two_names_is_fed_once(connect, cluster):
    router = cluster.router()
    router.wait_ready()
    port = router.listen.rpartition(":")[2]
    node = cluster.node(MIB, None, "--router", f"localhost:{port},[::ffff:127.0.0.1]:{port}")
    node.wait_ready()
    hashes = Engine(connect(node), 2).publish(2)
    eventually(lambda: fleet_pages(router, hashes) == 2)
    assert node.metric("kvrouterd_inventory_snapshots_total") == 1


def test_the_router_client_names_what_is_wrong():
    for addresses in ((), ("7400",), ("localhost",)):
        with pytest.raises(ValueError, match="HOST:PORT"):
            RouterClient(*addresses)
    with RouterClient(free_address()) as client, pytest.raises(ConnectionError, match="no router answered"):
        client.match("m", new_hashes(1))
