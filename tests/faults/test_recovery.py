"""Lost events, restarts, late releases and dead engines."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kvrouterd.cli.cluster import free_address
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2, router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, join_hashes
from tests.support import (
    MIB,
    Engine,
    RawSession,
    claimed,
    eventually,
    frozen,
    hello,
    inventory_stream,
    kill,
    summary,
)


def test_new_weights_never_load_old_pages_even_from_a_node_that_missed_the_clear(connect, fleet):
    old = Engine(connect(fleet.a), 4, model="m@old")
    hashes = old.publish(4)
    Engine(connect(fleet.b), 4, model="m@old").wait_for(hashes)
    with frozen(fleet.a.process):
        assert connect(fleet.b).clear("m@old", timeout=0.5).unreached == (fleet.a.listen,)
    old.store(hashes).result()  # Whether or not the clear arrived late.
    for node in (fleet.a, fleet.b):
        new = Engine(connect(node), 4, model="m@new")
        assert summary(new.cache.lookup(hashes)) == summary(new.load(hashes)) == (0, "miss")


def test_lookups_claim_nothing_and_extra_releases_free_nobody_elses_claim(connect, fleet):
    engine = Engine(connect(fleet.a), 4)
    hashes = engine.publish(4)
    for _ in range(20):
        assert engine.cache.lookup(hashes).pages == 4
    assert claimed(fleet.a) == 0
    with engine.cache.claim(hashes) as claim, RawSession(fleet.a) as session:
        assert summary(claim) == (4, "ok")
        session.tell(1, register=engine.cache._layout.specs[0].to_message())
        assert session.ask(
            2, load=engine_pb2.Load(shelf=1, hashes=join_hashes(hashes), timeout_ms=9000)
        ).chunk.offsets
        for command in ("release", "release", "finish", "release", "finish"):
            session.tell(2, **{command: {}})
        session.ask(3, lookup=engine_pb2.Lookup(shelves=[1], hashes=join_hashes(hashes)))
        assert claimed(fleet.a) == 4
        assert claim.release() and not claim.release()
    eventually(lambda: claimed(fleet.a) == 0)


IDLE_ENGINE = """
import sys, numpy as np
from kvrouterd_client import Client
cache = Client(sys.argv[1]).allocate(model="idle", page_tokens=1, layers=[np.empty((8, 4096), "uint8")])
print(cache.direct, flush=True)
sys.stdin.read()
"""


def test_an_engine_killed_before_its_first_request_leaves_nothing(fleet):
    def held():
        return [
            fleet.c.metric(f"kvrouterd_{name}") for name in ("clients", "allocated_bytes", "pool_used_bytes")
        ]

    command = [sys.executable, "-c", IDLE_ENGINE, fleet.c.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"True\n" and all(held())
        process.kill()
    eventually(lambda: not any(held()))


class LossyRouter(router_pb2_grpc.RouterServiceServicer):
    """Passes inventory streams on to a real router, but for the first report with changes."""

    def __init__(self, channel):
        self._router, self.has_dropped = router_pb2_grpc.RouterServiceStub(channel), False

    def Inventory(self, reports, context):
        def passed():
            try:
                for report in reports:
                    if self.has_dropped or not report.changes:
                        yield report
                    self.has_dropped |= bool(report.changes)
            except grpc.RpcError:
                return

        try:
            yield from self._router.Inventory(passed())
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())


def test_one_lost_event_causes_exactly_one_resync(connect, cluster, fleet):
    def resets():
        return fleet.router.metric("kvrouterd_router_inventory_resets_total")

    server, address, before = grpc.server(ThreadPoolExecutor(4)), free_address(), resets()
    with grpc.insecure_channel(fleet.router.listen, GRPC_OPTIONS) as channel:
        router_pb2_grpc.add_RouterServiceServicer_to_server(lossy := LossyRouter(channel), server)
        server.add_insecure_port(address)
        server.start()
        try:
            (node := cluster.node(MIB, None, "--router", address)).wait_ready()
            eventually(lambda: node.metric("kvrouterd_routers_connected"))
            writer, reader = Engine(connect(node), 2), Engine(connect(fleet.b), 2)
            lost = writer.publish(2)
            eventually(lambda: lossy.has_dropped)
            for hashes in (writer.publish(2), lost):
                reader.wait_for(hashes)
            reader.wait_for(writer.publish(2))
            assert (resets(), node.metric("kvrouterd_inventory_snapshots_total")) == (before + 1, 2)
        finally:
            server.stop(None).wait()


def test_events_queued_by_an_expired_node_never_bring_it_back(cluster):
    def report(sequence):
        change = {"shard": {"count": 1}, "tier": common_pb2.TIER_HOST, "added": bytes([sequence] * 8)}
        return router_pb2.InventoryRequest(sequence=sequence, changes=[change])

    (router := cluster.router("--node-expiry", "1s")).wait_ready()
    with inventory_stream(router) as stream:
        stream.send(hello(1, free_address()))
        stream.send(report(1))
        eventually(lambda: router.metric("kvrouterd_router_inventory_resets_total", reason="silent"))
        stream.send(report(2))
        with pytest.raises(grpc.RpcError, match="silent"):
            stream.receive(), stream.receive()
    with inventory_stream(router) as stream, pytest.raises(grpc.RpcError):
        stream.send(report(3))
        stream.receive()
    assert router.metric("kvrouterd_router_page_events_total") == 1
    eventually(
        lambda: router.metric("kvrouterd_router_pages") == router.metric("kvrouterd_router_nodes") == 0
    )


def test_a_dead_runs_late_first_report_does_not_replace_its_successor(fleet):
    address, nodes = free_address(), fleet.router.metric("kvrouterd_router_nodes")
    with inventory_stream(fleet.router) as old, inventory_stream(fleet.router) as new:
        for incarnation, stream in enumerate((old, new), 1):
            stream.send(hello(incarnation, address))
            stream.receive()
        new.send(router_pb2.InventoryRequest(sequence=1))
        eventually(lambda: f"{address} joined" in fleet.router.log)
        old.send(router_pb2.InventoryRequest(sequence=1))
        with pytest.raises(grpc.RpcError, match="replaced"):
            old.receive()
    eventually(lambda: fleet.router.metric("kvrouterd_router_nodes") <= nodes)


def test_local_hits_go_on_while_the_router_restarts_and_the_index_converges(connect, fleet):
    writer, reader = (Engine(connect(fleet.a), 4, page_bytes=4096) for _ in "ab")
    outcomes, stop = [], threading.Event()

    def work():
        while not stop.wait(0.005) and len(outcomes) < 10_000:
            reader.kv[:] = 0
            outcomes.append((*summary(reader.load(writer.publish(4))), reader.has_pages_of(writer, 4)))

    def more_hits():
        before = len(outcomes)
        eventually(lambda: len(outcomes) > before + 10)

    with ThreadPoolExecutor(1) as threads:
        working = threads.submit(work)
        try:
            more_hits()
            kill(fleet.router)
            more_hits()
            fleet.router.start()
            fleet.router.wait_ready()
            more_hits()
        finally:
            stop.set()
    working.result()
    assert set(outcomes) == {(4, "ok", True)}
    held = sum(node.metric("kvrouterd_pool_pages") for node in (fleet.a, fleet.b, fleet.c))
    eventually(lambda: fleet.router.metric("kvrouterd_router_pages") == held)
