"""Killed, frozen and damaged parts."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from kvrouterd_client._copy.plan import CopyPlan
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2, router_pb2
from kvrouterd_client._protocol.wire import join_hashes, pack, unpack_integers
from kvrouterd_client._session.mapping import MappedPools
from tests.support import (
    MIB,
    Engine,
    RawSession,
    claimed,
    eventually,
    flip_bit,
    frozen,
    hello,
    inventory_stream,
    kill,
    new_hashes,
    random_bytes,
    summary,
)


@pytest.fixture
def owners(cluster, fleet, connect):
    """A node to harm, which holds 40 pages, and a way to give the first 39 a second owner."""
    victim = cluster.node(8 * MIB, fleet.router)
    victim.wait_ready()
    writer, reader = Engine(connect(victim), 40), Engine(connect(fleet.b), 40)
    hashes = writer.publish(40)
    reader.wait_for(hashes)
    assert summary(reader.load(hashes[:1], keep=False)) == (1, "ok")

    def add_second_owner():
        # It holds a shorter run, so the victim is asked first.
        events = fleet.router.metric("kvrouterd_router_page_events_total")
        assert summary(Engine(connect(fleet.c), 40).load(hashes[:39], keep=True)) == (39, "ok")
        eventually(lambda: fleet.router.metric("kvrouterd_router_page_events_total") >= events + 39)

    return victim, writer, reader, hashes, add_second_owner


@pytest.mark.parametrize(("second_owner", "pages"), [(False, 0), (True, 39)])
def test_a_source_killed_mid_load(owners, fleet, second_owner, pages):
    victim, writer, reader, hashes, add_second_owner = owners
    if second_owner:
        add_second_owner()
    eventually(lambda: claimed(fleet.b) == 0)
    with frozen(victim.process):
        load = reader.load(hashes, timeout=60)
        eventually(lambda: claimed(fleet.b) or load.done())
        kill(victim)
    assert summary(load) == (pages, "unavailable")
    assert victim.listen in load.result().detail
    assert reader.has_pages_of(writer, pages)
    eventually(lambda: reader.cache.lookup(hashes).pages == pages)


def test_a_frozen_source_gives_way_to_another(owners):
    victim, writer, reader, hashes, add_second_owner = owners
    add_second_owner()
    with frozen(victim.process):
        assert summary(reader.load(hashes, timeout=1.5))[0] == 39
    assert reader.has_pages_of(writer, 39)


def test_a_frozen_source_writes_nothing_late_and_serves_again(owners, fleet):
    victim, writer, reader, hashes, _ = owners
    untouched, failures = reader.kv.copy(), fleet.b.metric("kvrouterd_peer_failures_total")
    with frozen(victim.process):
        assert summary(reader.load(hashes, timeout=0.2)) == (0, "timeout")
        eventually(
            lambda: fleet.b.metric("kvrouterd_peer_failures_total") > failures and not claimed(fleet.b)
        )
    eventually(lambda: claimed(victim) == 0)
    assert np.array_equal(reader.kv, untouched)
    assert summary(reader.load(hashes)) == (40, "ok")
    assert reader.has_pages_of(writer, 40)


def test_an_owner_that_lacks_pages_gives_way_to_another(connect, fleet):
    writer, reader = Engine(connect(fleet.a), 8), Engine(connect(fleet.b), 9)
    hashes = [*writer.publish(8), *new_hashes(1)]
    reader.wait_for(hashes[:8])
    misses = fleet.c.metric("kvrouterd_operations_total", op="source_write", outcome="miss")
    partial = Engine(connect(fleet.c), 8)
    partial.kv[:] = writer.kv
    assert summary(partial.store(hashes[:3])) == (3, "ok")
    # The router is told, under another spelling of its address, that node C has all nine pages.
    with RawSession(fleet.c) as session, inventory_stream(fleet.router) as stream:
        address = fleet.c.listen.replace("127.0.0.1", "localhost")
        keys = reader.cache._layout.specs[0].router_keys(hashes)
        change = {"shard": {"count": 1}, "tier": common_pb2.TIER_HOST, "added": pack(keys)}
        stream.send(hello(session.welcome.incarnation, address))
        stream.send(router_pb2.InventoryRequest(sequence=1, changes=[change]))
        reader.wait_for(hashes)
        assert summary(reader.load(hashes)) == (8, "miss")
    assert reader.has_pages_of(writer, 8)
    eventually(
        lambda: fleet.c.metric("kvrouterd_operations_total", op="source_write", outcome="miss") > misses
    )


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_flipped_bit_is_a_miss_and_the_page_is_dropped(connect, fleet, layerwise):
    for node in (fleet.a, fleet.b):
        writer, reader = Engine(connect(fleet.a), 600), Engine(connect(node), 600)
        hashes, failures = writer.publish(600), node.metric("kvrouterd_checksum_failures_total")
        reader.wait_for(hashes)
        flip_bit(fleet.a, writer.kv[1, 550, 100:132])
        assert summary(reader.load(hashes, keep=True, layerwise=layerwise)) == (550, "corrupt")
        assert reader.has_pages_of(writer, 550)
        assert node.metric("kvrouterd_checksum_failures_total") == failures + 1
        eventually(lambda cache=writer.cache, hashes=hashes: cache.lookup(hashes).pages == 550)


@pytest.mark.parametrize("disabled", ["", "native"])
def test_threads_that_share_a_chunk_report_its_first_corrupt_page(connect, fleet, monkeypatch, disabled):
    monkeypatch.setenv("KVROUTERD_DISABLE_KERNELS", disabled)
    monkeypatch.setattr("kvrouterd_client._copy.threads.MIN_THREAD_BYTES", 1)
    monkeypatch.setattr("kvrouterd_client._copy.threads.quota_cores", lambda: 4)
    threads, run = set(), CopyPlan.run
    monkeypatch.setattr(
        CopyPlan, "run", lambda plan, job, pages: threads.add(job.threads) or run(plan, job, pages)
    )
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4))
    writer, reader = Engine(connect(fleet.a), 16), Engine(connect(fleet.a), 16)
    for corrupt in ([], [0], [3, 15], [4], [15]):
        writer.kv[:], reader.kv[:] = random_bytes(*writer.kv.shape), 0
        hashes, intact = writer.publish(16), min(corrupt, default=16)
        for page in corrupt:
            flip_bit(fleet.a, writer.kv[1, page, 100:132])
        assert summary(reader.load(hashes)) == (intact, "corrupt" if corrupt else "ok")
        assert reader.has_pages_of(writer, intact)
    assert threads == {4}

    def refuse(_):
        raise RuntimeError("can't start new thread")

    reader, hashes = Engine(connect(fleet.a), 16), writer.publish(16)
    reader.wait_for(hashes)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert summary(reader.load(hashes)) == (16, "ok") and reader.has_pages_of(writer, 16)


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_corrupt_page_comes_from_another_owner(connect, fleet, layerwise):
    writer, copier, reader = (Engine(connect(node), 8) for node in (fleet.a, fleet.c, fleet.a))
    hashes = writer.publish(8)
    copier.wait_for(hashes)
    events = fleet.router.metric("kvrouterd_router_page_events_total")
    assert summary(copier.load(hashes, keep=True)) == (8, "ok")
    eventually(lambda: fleet.router.metric("kvrouterd_router_page_events_total") >= events + 8)
    flip_bit(fleet.a, writer.kv[2, 5, 100:132])
    assert summary(reader.load(hashes, layerwise=layerwise)) == (8, "ok")
    assert reader.has_pages_of(writer, 8)


def test_without_checksums_a_flipped_bit_is_delivered(connect, cluster):
    node = cluster.node(MIB, None, "--no-checksums")
    node.wait_ready()
    writer, reader = Engine(connect(node), 2), Engine(connect(node), 2)
    hashes = writer.publish(2)
    flip_bit(node, writer.kv[0, 1, :32])
    assert summary(reader.load(hashes)) == (2, "ok")
    assert np.count_nonzero(reader.kv != writer.kv) == 1


# A real client that stops itself inside its first copy.
STOPPING_CLIENT = """
import os, signal, sys
from kvrouterd_client import Client
from kvrouterd_client._copy.plan import CopyPlan
from tests.support import Engine

def stop_first(*arguments):
    CopyPlan.run = run
    signal.raise_signal(signal.SIGSTOP)
    return run(*arguments)

run, CopyPlan.run = CopyPlan.run, stop_first
address, method, timeout, *hashes = sys.argv[1:]
engine = Engine(Client(address), len(hashes), page_bytes=1 << 20)
print(getattr(engine, method)([bytes.fromhex(h) for h in hashes], timeout=float(timeout)).result().pages)
"""


@contextmanager
def stopped_client(node, method, hashes, timeout_s=60):
    arguments = [node.address, method, str(timeout_s), *map(bytes.hex, hashes)]
    with subprocess.Popen(
        [sys.executable, "-c", STOPPING_CLIENT, *arguments], stdout=subprocess.PIPE
    ) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("method", ["store", "load"])
def test_a_killed_client_leaves_nothing_claimed(connect, fleet, method):
    engine = Engine(connect(fleet.a), 4, page_bytes=MIB)
    hashes = engine.publish(4) if method == "load" else new_hashes(4)
    used_bytes, clients = fleet.a.metric("kvrouterd_pool_used_bytes"), fleet.a.metric("kvrouterd_clients")
    with stopped_client(fleet.a, method, hashes):
        assert claimed(fleet.a) > 0
        assert engine.cache.lookup(hashes).pages == (4 if method == "load" else 0)
    eventually(lambda: claimed(fleet.a) == 0 and fleet.a.metric("kvrouterd_clients") <= clients)
    assert fleet.a.metric("kvrouterd_pool_used_bytes") == used_bytes


def test_a_reader_frozen_past_its_claim_never_succeeds_with_other_bytes(connect, cluster):
    # Without checksums, only the generation number can tell.
    node = cluster.node(MIB, None, "--no-checksums")
    node.wait_ready()
    engine = Engine(connect(node), 1, page_bytes=MIB)
    with stopped_client(node, "load", engine.publish(1), timeout_s=1) as process:
        eventually(lambda: claimed(node) == 0)
        engine.kv[:] = 0
        engine.publish(1)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == b"0\n"


def test_reserved_space_outlasts_the_stream_until_its_writer_lets_go(fleet):
    clients = fleet.a.metric("kvrouterd_clients")
    with ExitStack() as writing:
        with RawSession(fleet.a) as session:
            pools = MappedPools(session.welcome, fleet.a.folder / "node.sock")
            writing.callback(pools.close)
            session.tell(1, register=engine_pb2.Register(shard=common_pb2.Shard(count=1), band_bytes=[4096]))
            reserved = session.ask(
                2, store=engine_pb2.Store(shelf=1, hashes=join_hashes(new_hashes(3)))
            ).reserved
            writing.enter_context(pools.writing(unpack_integers(reserved.offsets), 4096, reserved.generation))
        eventually(lambda: fleet.a.metric("kvrouterd_clients") <= clients)
        assert claimed(fleet.a) == 3
    eventually(lambda: claimed(fleet.a) == 0)
