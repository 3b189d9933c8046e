"""Bulk loads are copied beside the session's thread."""

import itertools
import threading
from contextlib import contextmanager

from kvrouterd_client import Client
from kvrouterd_client._identity import band_digests
from tests.support import MIB, Engine, eventually, flip_bit, kill, summary


@contextmanager
def held_up(client):
    """Yields a count of the events that wait for the thread."""
    crew, began, may_go = client._connection.bulk, threading.Event(), threading.Event()
    crew.put(lambda: (began.set(), may_go.wait()))
    try:
        assert began.wait(20)
        yield lambda: crew._jobs.qsize()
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
    assert summary(spoiled.store(hashes)) == (12, "ok")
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
    client._connection.bulk.put(drained.set)
    assert drained.wait(20) and (reader.kv == untouched).all()


def test_a_small_load_passes_bulk_loads_that_wait_for_the_clients_share(connect, fleet):
    """The share is 128 MiB, so the third waits."""
    writer, reader = Engine(connect(fleet.c), 60, MIB), Engine(client := connect(fleet.c), 181, MIB)
    hashes = writer.publish(60)
    with held_up(client):
        bulk = [reader.cache.load(hashes, range(first, first + 60), 60) for first in (0, 60, 120)]
        assert summary(reader.cache.load(hashes[:1], [180])) == (1, "ok")
    assert list(map(summary, bulk)) == [(60, "ok")] * 3


def at_page(monkeypatch, engine, page, action):
    """Acts as the last band of a page is checked."""
    checks, bands = itertools.count(1), len(engine.cache._layout.specs[0].band_bytes)

    def check(rows):
        if next(checks) == (page + 1) * bands:
            action()
        return band_digests(rows)

    monkeypatch.setattr("kvrouterd_client._chunks.band_digests", check)
    monkeypatch.setattr("kvrouterd_client._helpers.MAX_HELPERS", 0)


def test_a_cancel_ends_a_chunk_part_way_and_is_no_corruption(connect, fleet, monkeypatch):
    writer, reader = Engine(connect(fleet.a), 16, 4 * MIB), Engine(client := connect(fleet.a), 16, 4 * MIB)
    hashes, untouched = writer.publish(16), reader.kv.copy()
    failures = fleet.a.metric("kvrouterd_checksum_failures_total")
    at_page(monkeypatch, reader, 4, lambda: load.cancel())
    with held_up(client):
        load = reader.load(hashes)  # In chunks of 1, 1, 2 and 4 pages.
    assert summary(load) == (5, "cancelled")
    assert reader.has_pages_of(writer, 5) and (reader.kv[:, 5:] == untouched[:, 5:]).all()
    assert fleet.a.metric("kvrouterd_checksum_failures_total") == failures


def test_a_claim_that_ends_within_a_chunk_holds_every_page_that_it_counts(connect, fleet, monkeypatch):
    writer = Engine(client := connect(fleet.a), 16, 4 * MIB)
    hashes = writer.publish(16)
    at_page(monkeypatch, writer, 4, lambda: claim.cancel())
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
    at_page(monkeypatch, engine, 0, lambda: (copying.set(), may_go.wait(20)))
    load = engine.load(hashes, timeout=60)
    assert copying.wait(20)
    kill(node)
    eventually(lambda: session.failure)
    assert summary(engine.cache.lookup(hashes)) == (0, "unavailable")
    join = session.thread.join
    monkeypatch.setattr(session.thread, "join", lambda: (may_go.set(), join()))
    client.close()
    assert load.done()
