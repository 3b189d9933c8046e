"""How loads end, share transfers, mix sources and meet busy owners, and what owners give back."""

import asyncio
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kvrouterd.node.load.driver import Load, Loads, Receiver
from kvrouterd.node.load.messages import OwnersFound
from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers import owner, packing, reader, reply
from kvrouterd.node.peers.links import Links
from kvrouterd.node.peers.pulls import PullPlanner
from kvrouterd.node.peers.transports import Transports
from kvrouterd.node.routing.owners import Owner
from kvrouterd.pools.pools import open_pools
from kvrouterd.serving.hints import write_hint
from kvrouterd_client._protocol.generated import common_pb2, engine_pb2, peer_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import join_hashes
from tests.support import (
    MIB,
    PAGE_BYTES,
    Engine,
    RawSession,
    claimed,
    eventually,
    flip_bit,
    frozen,
    moved,
    new_hashes,
    summary,
    with_transport,
)


def start_streamed_load(session, engine, hashes, timeout_ms):
    session.tell(0, stream_pages=True)
    session.ask(1, register=engine.cache._layout.specs[0].to_message())
    session.tell(2, load=engine_pb2.Load(shelf=1, hashes=join_hashes(hashes), timeout_ms=timeout_ms))


def events_until_closed(session):
    session.send(None)
    return [event for response in session._call for event in response.events]


def test_a_streamed_load_that_meets_a_corrupt_page_ends_once(connect, fleet):
    hashes = (engine := Engine(connect(fleet.a), 8)).publish(8)
    flip_bit(fleet.a, engine.kv[1, 3, :32])
    with RawSession(fleet.a) as session:
        start_streamed_load(session, engine, hashes, 5000)
        events = events_until_closed(session)
    assert sum(len(event.chunk.data) for event in events) == 3 * PAGE_BYTES
    ends = [(event.end.status, event.end.pages) for event in events if event.HasField("end")]
    assert ends == [(common_pb2.STATUS_CORRUPT, 3)]


def test_a_streamed_load_whose_reader_pauses_ends_with_the_pages_that_it_sent(connect, fleet):
    hashes = (engine := Engine(connect(fleet.a), 3, 24 * MIB)).publish(3)
    with RawSession(fleet.a, ("grpc.http2.bdp_probe", 0)) as session:
        start_streamed_load(session, engine, hashes, 200)
        eventually(lambda: "taking back its claims" in fleet.a.log)
        events = events_until_closed(session)
    pages = sum(len(event.chunk.data) for event in events) // (24 * MIB)
    ends = [(event.end.status, event.end.pages) for event in events if event.HasField("end")]
    assert pages < 3 and ends == [(common_pb2.STATUS_TIMEOUT, pages)]


def test_a_load_that_joins_a_transfer_keeps_its_own_piece_limit(connect, fleet):
    writer, first = Engine(connect(fleet.a), 128), Engine(connect(fleet.b), 128)
    first.wait_for(hashes := writer.publish(128))
    assert summary(first.load(hashes[:1], keep=False)) == (1, "ok")
    first.wait_for(hashes)
    with RawSession(fleet.b) as session:
        with frozen(fleet.a.process):
            load = first.load(hashes, keep=False)
            eventually(lambda: claimed(fleet.b) == 128)  # In pieces of 2, 4 and 2 MiB.
            start_streamed_load(session, first, hashes, 5000)
            session.ask(3, lookup=engine_pb2.Lookup(shelves=[1], hashes=join_hashes(hashes), timeout_ms=5000))
        sizes = [len(event.chunk.data) for event in events_until_closed(session) if event.HasField("chunk")]
    assert summary(load) == (128, "ok") and sizes == [2 * MIB] * 4


def test_a_pinned_page_that_is_found_corrupt_is_no_longer_pinned(connect, cluster):
    node = cluster.node(MIB, None)
    node.wait_ready()
    hashes = (engine := Engine(connect(node), 2)).publish(2)
    assert summary(engine.cache.pin(hashes, 3600)) == (2, "ok")
    flip_bit(node, engine.kv[0, 1, :32])
    assert summary(engine.load(hashes)) == (1, "corrupt")
    assert node.metric("kvrouterd_pinned_pages") == 1
    assert summary(engine.cache.unpin(hashes)) == (1, "ok")
    assert node.metric("kvrouterd_pool_used_bytes") == PAGE_BYTES


@pytest.mark.parametrize("layerwise", [False, True])
def test_pages_that_alternate_between_here_and_a_peer_come_in_a_few_pulls(connect, fleet, layerwise):
    there, here, engine = (Engine(connect(node), 512, 4096) for node in (fleet.a, fleet.b, fleet.b))
    here.kv[:], hashes = there.kv, new_hashes(512)
    for writer, first in ((there, 0), (here, 1)):
        assert summary(writer.cache.store(hashes[first::2], range(first, 512, 2))) == (256, "ok")
    engine.wait_for(hashes)

    def counts():
        pulls = fleet.a.metric("kvrouterd_operations_total", op="source_write")
        return np.array([pulls, moved(fleet.b, "local_deliver"), moved(fleet.b, "remote_deliver")])

    before = counts()
    assert summary(engine.load(hashes, keep=False, layerwise=layerwise)) == (512, "ok")
    eventually(lambda: not claimed(fleet.a))
    assert engine.has_pages_of(there, 512)
    assert (counts() - before).tolist() == [3 if layerwise else 1, MIB, MIB]


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_second_load_of_alternating_pages_takes_them_in_a_few_chunks(connect, fleet, has_landed):
    there, here = Engine(connect(fleet.a), 256, 4096), Engine(connect(fleet.b), 256, 4096)
    here.kv[:], hashes = there.kv, new_hashes(256)
    for writer, first in ((there, 0), (here, 1)):
        assert summary(writer.cache.store(hashes[first::2], range(first, 256, 2))) == (128, "ok")
    here.wait_for(hashes)
    assert summary(here.load(hashes[:1], keep=False)) == (1, "ok")
    here.wait_for(hashes)
    with RawSession(fleet.b) as first, RawSession(fleet.b) as second:
        with frozen(fleet.a.process):
            first.ask(1, register=here.cache._layout.specs[0].to_message())
            claim = engine_pb2.Load(
                shelf=1, hashes=join_hashes(hashes), timeout_ms=9000, hold_ms=9000, keep=False
            )
            first.tell(2, load=claim)
            eventually(lambda: claimed(fleet.b) >= 255)
            if not has_landed:
                start_streamed_load(second, here, hashes, 9000)
                second.ask(
                    3, lookup=engine_pb2.Lookup(shelves=[1], hashes=join_hashes(hashes[1:2]), timeout_ms=5000)
                )
        if has_landed:
            eventually(lambda: fleet.b.metric("kvrouterd_pool_used_bytes") >= MIB and not claimed(fleet.a))
            start_streamed_load(second, here, hashes, 9000)
        sizes = [len(event.chunk.data) for event in events_until_closed(second) if event.HasField("chunk")]
    assert sum(sizes) == MIB and len(sizes) <= 2


def test_a_corrupt_local_page_among_a_peers_is_fetched_from_that_peer(connect, fleet):
    there, here, engine = (Engine(connect(node), 8) for node in (fleet.a, fleet.b, fleet.b))
    here.kv[:], hashes = there.kv, there.publish(8)
    engine.wait_for(hashes)
    assert summary(here.cache.store(hashes[1::2], range(1, 8, 2))) == (4, "ok")
    flip_bit(fleet.b, here.kv[2, 3, :32])
    assert summary(engine.load(hashes, keep=False)) == (8, "ok") and engine.has_pages_of(there, 8)


def test_a_chunk_with_local_pages_names_no_source_that_an_older_client_would_blame(connect, fleet):
    there, here = Engine(connect(fleet.a), 7), Engine(connect(fleet.b), 7)
    here.wait_for(hashes := there.publish(7))
    assert summary(here.cache.store(hashes[1::2], range(1, 7, 2))) == (3, "ok")
    with RawSession(fleet.b) as session:
        start_streamed_load(session, here, hashes, 5000)
        (chunk,) = [event.chunk for event in events_until_closed(session) if event.HasField("chunk")]
    assert list(chunk.were_here) == [0, 1, 0, 1, 0, 1, 0] and chunk.source_of_others and not chunk.source


def test_a_claim_that_waits_at_its_limit_does_not_hold_up_a_load(connect, cluster):
    router = cluster.router()
    a, b = cluster.node(16 * MIB, router), cluster.node(12 * MIB, router)
    cluster.wait_ready()
    writer, engine = Engine(connect(a), 144), Engine(connect(b), 144)
    held, waiting, wanted = writer.publish(144), writer.publish(4), writer.publish(4)
    for hashes in (held, waiting, wanted):
        engine.wait_for(hashes)

    def load_passes_a_claim():
        # The load has less patience than the claim, so behind it, it would end as full.
        with engine.cache.claim(waiting) as claim:
            engine.cache.lookup(held)  # The node answers it after it has seen the claim.
            result = summary(engine.load(wanted, timeout=0.4, keep=False))
            assert summary(claim) == (0, "full")
        return result == (4, "ok")

    with engine.cache.claim(held, hold=60) as first:
        assert summary(first) == (144, "ok")
        eventually(load_passes_a_claim)


@pytest.fixture
def busy(connect, cluster, tmp_path):
    """Node `a` has four pages on its disk, and an unfinished store that fills its memory."""
    router = cluster.router()
    a, b = cluster.node(4 * MIB, router, "--disk-pool", f"{tmp_path}=64MiB"), cluster.node(4 * MIB, router)
    cluster.wait_ready()
    writer, engine = Engine(connect(a), 64), Engine(connect(b), 16)
    hashes = writer.publish(4)
    for _ in range(4):
        writer.publish(32)
    engine.wait_for(hashes)
    eventually(lambda: not claimed(a))
    unfinished = writer.store(new_hashes(64), timeout=60, layerwise=True)
    eventually(lambda: claimed(a) == 64)
    yield SimpleNamespace(router=router, a=a, writer=writer, engine=engine, hashes=hashes, store=unfinished)
    unfinished.cancel()


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_busy_owner_does_not_cost_the_pages_before_its_own(busy, layerwise):
    hashes = busy.engine.publish(10) + busy.hashes
    assert summary(busy.engine.load(hashes, timeout=3, layerwise=layerwise)) == (10, "unavailable")


def test_a_load_that_a_hint_sends_to_a_busy_owner_asks_the_router_for_another(connect, cluster, busy):
    other = cluster.node(4 * MIB, busy.router)
    other.wait_ready()
    assert summary(Engine(connect(other), 4).store(busy.hashes)) == (4, "ok")
    # A hint wins over what earlier lookups found, so the busy owner is asked first.
    hint = write_hint(busy.a.listen, busy.hashes)
    eventually(lambda: summary(busy.engine.load(busy.hashes, timeout=3, keep=False, hint=hint)) == (4, "ok"))
    assert busy.a.metric("kvrouterd_operations_total", op="source_write", outcome="full")


def test_a_busy_owner_is_asked_again_and_then_named(busy):
    a, writer, engine, hashes, unfinished = busy.a, busy.writer, busy.engine, busy.hashes, busy.store
    result = engine.load(hashes, timeout=1).result()
    assert (result.pages, result.status) == (0, "unavailable") and f"{a.listen} is busy" in result.detail
    refusals = a.metric("kvrouterd_operations_total", op="source_write", outcome="full")
    load = engine.load(hashes, timeout=60)
    eventually(
        lambda: a.metric("kvrouterd_operations_total", op="source_write", outcome="full") > refusals + 1
    )
    unfinished.cancel()
    assert summary(load) == (4, "ok") and engine.has_pages_of(writer, 4)


def test_packing_buffers_are_reused_and_then_unmapped(monkeypatch):
    monkeypatch.setattr(packing, "_IDLE_S", 0.01)

    def is_mapped(address):
        ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)

    async def scenario():
        buffers = packing.PackingBuffers()
        buffers.give_back(first := buffers.take(40 * MIB))
        assert buffers.take(33 * MIB) is first and buffers.spare_bytes == 192 * MIB
        buffers.give_back(first)
        middle = first.ctypes.data + 32 * MIB
        del first
        while is_mapped(middle):
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(scenario(), 20))


def test_an_owner_packs_a_large_pull_off_the_event_loop_and_within_its_budget(monkeypatch, tmp_path):
    threads, pack_rows = [], reply.pack_rows
    monkeypatch.setattr(
        reply, "pack_rows", lambda *given: threads.append(threading.get_ident()) or pack_rows(*given)
    )
    monkeypatch.setattr(packing, "_BUDGET_BYTES", 4 * MIB)

    async def scenario(pools):
        memory, sent, hashes = Memory(pools, "lru", {}, lambda *_: None), asyncio.Queue(), new_hashes(6)
        shelf = memory.shelves.of_spec(ShelfSpec({}, Shard(), (MIB,)))
        memory.seal(memory.reserve(shelf, 6, memory.host), hashes, np.zeros((6, 1), np.uint64))
        endpoint = SimpleNamespace(
            send=lambda messages, *_: sent.put_nowait(messages),
            receive=lambda *_, **__: None,
            sends_from_devices=True,
            gathers=False,
        )
        link = owner._LinkToReader(memory, packing.PackingBuffers(), NodeMetrics(), endpoint, 0, None)
        link._answer(
            peer_pb2.Pull(shelf_id=shelf.spec.id, hashes=join_hashes(hashes[::-1]), message_pages=[2, 2, 2])
        )
        frame, *messages = await sent.get()
        answer = peer_pb2.Pulled.FromString(bytes(frame[4:]))
        assert (answer.pages, answer.may_have_more) == (4, True)
        assert list(map(len, messages)) == [2 * MIB, 2 * MIB, 0]
        assert len(threads) == 1 and threads[0] != threading.get_ident()

    with open_pools(tmp_path, 8 * MIB, {}, {}, 1, False, True) as pools:
        asyncio.run(scenario(pools))


def test_an_owner_that_delivers_again_is_no_longer_asked_last(fleet, connect, tmp_path):
    writer = Engine(connect(fleet.a), 1)
    hashes, spec = writer.publish(1), writer.cache._layout.specs[0]
    with RawSession(fleet.a) as session:
        owner = Owner(session.welcome.incarnation, fleet.a.listen, spec.shard, np.ones(1, bool), 0)

    async def scenario(transport):
        metrics, memory, events = NodeMetrics(), Memory(pools, "lru", {}, lambda *_: None), asyncio.Queue()
        transports = Transports(1, lambda: asyncio.sleep(0, transport))
        links = Links(lambda *rest: reader.LinkToOwner(transports, metrics, *rest), transport.pace)
        finder = SimpleNamespace(guess=lambda *_: OwnersFound([owner], is_partial=False))
        loads = Loads(memory, links, PullPlanner(pools, transport.pace, False), finder, metrics)
        links.suspect(owner.incarnation)
        assert links.is_suspect(owner.incarnation, owner.address)
        request = engine_pb2.Load(hashes=join_hashes(hashes), timeout_ms=20_000)
        Load(loads, memory.shelves.of_spec(spec), request, Receiver(events.put_nowait)).start()
        assert (await events.get())[0].HasField("chunk")
        assert not links.is_suspect(owner.incarnation, owner.address)

    with open_pools(tmp_path, 8 * MIB, {}, {}, 1, False, True) as pools:
        with_transport(scenario)


def test_an_idle_link_is_closed_and_is_no_failure(fleet, monkeypatch):
    monkeypatch.setattr(reader, "_IDLE_S", 0.5)
    with RawSession(fleet.a) as session:
        incarnation = session.welcome.incarnation

    async def scenario(transport):
        metrics = NodeMetrics()
        transports = Transports(1, lambda: asyncio.sleep(0, transport))
        links = Links(lambda *rest: reader.LinkToOwner(transports, metrics, *rest), transport.pace)
        links.to(incarnation, fleet.a.listen)
        for count in (1, 0):
            while len(links.live()) != count:
                await asyncio.sleep(0.01)
        assert not links.is_suspect(incarnation, fleet.a.listen)
        assert metrics.registry.get_sample_value("kvrouterd_peer_failures_total") == 0

    with_transport(scenario)
