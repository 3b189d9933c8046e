"""Bulk loads are copied on a lane of their own, in few calls."""

import queue
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from kvrouterd_client import Client
from kvrouterd_client._copy.native import NativeKernel
from kvrouterd_client._session.signals import Signals
from tests.support import MIB, Engine, eventually, flip_bit, kill, new_hashes, summary


@contextmanager
def held_up(client):
    """Yields a count of the events that wait for the thread."""
    lane, began, may_go = client._connection.workers.loads, threading.Event(), threading.Event()
    lane.put(lambda: (began.set(), may_go.wait()))
    try:
        assert began.wait(20)
        yield lambda: len(lane) - 1
    finally:
        may_go.set()


def test_a_small_load_and_a_lookup_pass_a_bulk_load_of_the_same_client(connect, fleet):
    writer, reader = Engine(connect(fleet.a), 16, MIB), Engine(client := connect(fleet.b), 17, MIB)
    reader.wait_for(hashes := writer.publish(16))
    with held_up(client) as queued:
        bulk = reader.load(hashes, timeout=30)
        eventually(queued)
        assert summary(reader.cache.load(hashes[:1], [16])) == (1, "ok")
        assert summary(reader.cache.lookup(hashes)) == (16, "ok")
        assert not bulk.done()
    assert summary(bulk) == (16, "ok")
    assert reader.has_pages_of(writer, 16) and (reader.kv[:, 16] == writer.kv[:, 0]).all()


def test_chunks_that_were_queued_behind_a_corrupt_one_are_dropped(connect, fleet):
    spoiled, sound = Engine(connect(fleet.b), 12, MIB), Engine(connect(fleet.a), 12, MIB)
    sound.kv[:] = spoiled.kv
    reader, hashes = Engine(client := connect(fleet.b), 12, MIB), sound.publish(12)
    reader.wait_for(hashes)
    assert summary(spoiled.store(hashes[:2])) == (2, "ok")
    flip_bit(fleet.b, spoiled.kv[1, 1, 100:132])
    with held_up(client) as queued:
        load = reader.load(hashes, timeout=30)
        eventually(lambda: queued() == 4)  # Three chunks and the end.
    assert summary(load) == (12, "ok")
    assert reader.has_pages_of(sound, 12)


def test_a_cancelled_load_writes_none_of_its_queued_chunks(connect, fleet):
    writer, reader = Engine(connect(fleet.a), 12, MIB), Engine(client := connect(fleet.a), 12, MIB)
    hashes, untouched, drained = writer.publish(12), reader.kv.copy(), threading.Event()
    with held_up(client) as queued:
        load = reader.load(hashes)
        eventually(queued)
        load.cancel()
        assert summary(load) == (0, "cancelled")
    client._connection.workers.loads.put(drained.set)
    assert drained.wait(20) and (reader.kv == untouched).all()


def test_a_small_load_passes_bulk_loads_that_wait_for_the_clients_share(connect, fleet):
    """The share is 128 MiB, so the third waits."""
    writer, reader = Engine(connect(fleet.c), 60, MIB), Engine(client := connect(fleet.c), 181, MIB)
    hashes = writer.publish(60)
    with held_up(client):
        bulk = [reader.cache.load(hashes, range(first, first + 60), 60) for first in (0, 60, 120)]
        assert summary(reader.cache.load(hashes[:1], [180])) == (1, "ok")
    assert list(map(summary, bulk)) == [(60, "ok")] * 3


def at_page(monkeypatch, page, action):
    """Acts as soon as the kernel has done the page in that slot."""
    run = NativeKernel.run

    def run_in_two_parts(kernel, job, pages):
        if page not in (slots := pages.slots.tolist()):
            return run(kernel, job, pages)
        digests = run(kernel, job, pages.cut(0, cut := slots.index(page) + 1))
        action()
        return np.concatenate([digests, run(kernel, job, pages.cut(cut, len(slots)))])

    monkeypatch.setattr(NativeKernel, "run", run_in_two_parts)


def test_a_cancel_ends_a_chunk_part_way_and_is_no_corruption(connect, fleet, monkeypatch):
    writer, reader = Engine(connect(fleet.a), 16, 4 * MIB), Engine(client := connect(fleet.a), 16, 4 * MIB)
    hashes, untouched = writer.publish(16), reader.kv.copy()
    failures = fleet.a.metric("kvrouterd_checksum_failures_total")
    at_page(monkeypatch, 4, lambda: load.cancel())
    with held_up(client):
        load = reader.load(hashes)
    assert summary(load) == (5, "cancelled")
    assert reader.has_pages_of(writer, 5) and (reader.kv[:, 5:] == untouched[:, 5:]).all()
    assert fleet.a.metric("kvrouterd_checksum_failures_total") == failures


def test_a_claim_that_ends_within_a_chunk_holds_every_page_that_it_counts(connect, fleet, monkeypatch):
    writer = Engine(client := connect(fleet.a), 16, 4 * MIB)
    hashes = writer.publish(16)
    run, done_pages = NativeKernel.run, []

    def cancel_after_five_pages(kernel, job, pages):
        done_pages.extend(digests := run(kernel, job, pages.cut(0, 5 - len(done_pages))))
        if len(done_pages) == 5:
            claim.cancel()
        return digests

    monkeypatch.setattr(NativeKernel, "run", cancel_after_five_pages)
    with held_up(client):
        claim = writer.cache.claim(hashes)
    assert summary(claim) == (5, "cancelled")
    assert all((claim.view(page, 3) == writer.kv[3, page]).all() for page in range(5))
    assert claim.release()


def test_close_waits_for_a_copy_whose_session_has_been_replaced(cluster, monkeypatch):
    node = cluster.node(64 * MIB, None)
    cluster.wait_ready()
    engine, copying, may_go = (
        Engine(client := Client(node.address), 4, 4 * MIB),
        *(threading.Event() for _ in "ab"),
    )
    hashes, session = engine.publish(4), client._connection.latest_session
    at_page(monkeypatch, 0, lambda: (copying.set(), may_go.wait(20)))
    load = engine.load(hashes, timeout=60)
    assert copying.wait(20)
    kill(node)
    eventually(lambda: session.failure)
    assert summary(engine.cache.lookup(hashes)) == (0, "unavailable")
    join = session.thread.join
    monkeypatch.setattr(session.thread, "join", lambda: (may_go.set(), join()))
    client.close()
    assert load.done()


def test_a_cancelled_store_keeps_the_pages_that_it_had_copied(connect, fleet, monkeypatch):
    writer, reader = Engine(connect(fleet.a), 16, MIB), Engine(connect(fleet.a), 16, MIB)
    hashes, started = new_hashes(16), threading.Event()
    at_page(monkeypatch, 4, lambda: started.wait(20) and store.cancel())
    store = writer.store(hashes)
    started.set()
    assert store.result().status == "cancelled"
    monkeypatch.undo()
    eventually(lambda: reader.cache.lookup(hashes).pages == 5)
    assert summary(reader.load(hashes)) == (5, "miss") and reader.has_pages_of(writer, 5)


@pytest.mark.parametrize("pages", [16, 230])
def test_a_local_transfer_is_one_call_on_the_thread_that_read_its_event(connect, cluster, monkeypatch, pages):
    """Each further call or thread is a wait for the GIL. The larger load is more than a node protects."""
    node = cluster.node(256 * MIB, None)
    node.wait_ready()
    readers, copiers, read, run = [], [], Signals._read, NativeKernel.run
    monkeypatch.setattr(Signals, "_read", lambda self: readers.append(threading.get_ident()) or read(self))

    def noting_run(*arguments):
        copiers.append(threading.get_ident() == readers[-1])
        return run(*arguments)

    monkeypatch.setattr(NativeKernel, "run", noting_run)
    engine = Engine(client := connect(node), pages, MIB)
    engine.cache.lookup(new_hashes(1))
    monkeypatch.setattr(client._connection.latest_session, "_unsent", unsent := queue.SimpleQueue())
    try:
        assert summary(engine.load(engine.publish(pages))) == (pages, "ok")
        assert copiers == [True, True] and unsent.empty()
    finally:
        monkeypatch.undo()


def test_a_hung_local_load_leaves_room_for_a_load_of_larger_pages(connect, cluster):
    router = cluster.router()
    a, b = cluster.node(64 * MIB, router), cluster.node(64 * MIB, router)
    cluster.wait_ready()
    writer, reader = (Engine(connect(node), 4, 4 * MIB, model="large") for node in (a, b))
    reader.wait_for(large := writer.publish(4))
    hashes = (hung := Engine(client := connect(b), 62, MIB)).publish(62)
    with held_up(client) as queued:
        load = hung.load(hashes, timeout=60)
        eventually(queued)
        assert summary(reader.load(large, keep=False)) == (4, "ok")
    assert load.result().pages >= 48
