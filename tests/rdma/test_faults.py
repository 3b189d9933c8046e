"""Nodes that are killed or frozen in the middle of a load over verbs."""

import signal
from contextlib import ExitStack

import pytest
from xxhash import xxh3_64_digest

from kvrouterd.transport.memlock import PACKING_BYTES
from tests.rdma.verbs import (
    POOL_BYTES,
    before_the_first_copy,
    check_load,
    publish,
    pulls_waiting_at,
    registrations,
    start_load,
)
from tests.support import MIB, Engine, claimed, eventually, frozen, kill, moved, restart, summary

pytestmark = pytest.mark.rdma
PAGES = 64
CANARY = 0xA5


@pytest.fixture
def linked(pair, connect):
    """Two engines, whose nodes have a link. Afterwards they must have one again."""
    writer, reader = (Engine(connect(node), PAGES, MIB) for node in (pair.source, pair.node))
    check_load(writer, reader, publish(writer, reader, 1))
    yield writer, reader
    writer, reader = (Engine(connect(node), 8, MIB) for node in (pair.source, pair.node))
    before = [registrations(node) for node in (pair.source, pair.node)]
    check_load(writer, reader, publish(writer, reader, 8))
    for node, old in zip((pair.source, pair.node), before, strict=True):
        # A failed link must not cost a pool its registration. UCX's own buffers come in blocks of 2 MiB.
        sizes = registrations(node)
        assert not [size for key, size in sizes.items() if key not in old and size > 2 * MIB]
        pools = sorted(size // MIB for size in sizes.values() if size > 2 * MIB)
        assert pools == [POOL_BYTES // MIB, PACKING_BYTES // MIB]


def pool_digest(node):
    return xxh3_64_digest((node.folder / "host.pool").read_bytes())


def test_a_cancelled_load_drains_in_the_pool_and_never_in_its_slots(pair, linked):
    writer, reader = linked
    hashes = publish(writer, reader, 16)
    sent_bytes = moved(pair.source, "source_write")
    with pulls_waiting_at(pair.source, pair.node, reader, hashes) as load:
        load.cancel()
        assert summary(load) == (0, "cancelled")
        reader.kv[:] = CANARY
    eventually(lambda: moved(pair.source, "source_write") > sent_bytes and not claimed(pair.node))
    assert (reader.kv == CANARY).all()


def test_a_load_cancelled_in_its_middle_writes_nothing_late(pair, linked):
    writer, reader = linked
    hashes = publish(writer, reader, PAGES)
    loads = []
    with before_the_first_copy(lambda: eventually(lambda: loads) or loads[0].cancel()):
        loads.append(start_load(reader, hashes))
        pages, status = summary(loads[0])
    assert status == "cancelled" and pages < PAGES and reader.has_pages_of(writer, pages)
    reader.kv[:] = CANARY
    eventually(lambda: not claimed(pair.node) and not claimed(pair.source))
    assert (reader.kv == CANARY).all()


def test_a_source_frozen_mid_load_gives_a_prefix_and_writes_nothing_once_it_thaws(pair, linked):
    writer, reader = linked
    hashes = publish(writer, reader, PAGES)
    with ExitStack() as freeze:
        with before_the_first_copy(lambda: freeze.enter_context(frozen(pair.source.process))):
            pages, status = summary(start_load(reader, hashes))
        assert status == "unavailable" and 0 < pages < PAGES and reader.has_pages_of(writer, pages)
        assert f"peer {pair.source.listen}: no progress for 2 s" in pair.node.log
        eventually(lambda: claimed(pair.node) == 0)
        reader.kv[:] = CANARY
        digest = pool_digest(pair.node)
    eventually(lambda: claimed(pair.source) == 0)
    assert (reader.kv == CANARY).all() and pool_digest(pair.node) == digest


@pytest.mark.parametrize("scattered", [False, True])
def test_a_frozen_reader_loses_its_claims_and_never_gets_other_bytes(pair, linked, scattered):
    writer, reader = linked
    hashes = publish(writer, reader, 16, scattered)
    log_length = len(pair.source.log)
    with ExitStack() as freeze:
        with pulls_waiting_at(pair.source, pair.node, reader, hashes) as load:
            freeze.enter_context(frozen(pair.node.process))
        eventually(lambda: claimed(pair.source))
        eventually(lambda: claimed(pair.source) == 0)
        assert "gave up sending to reader" in pair.source.log[log_length:]
        stored = writer.kv.copy()
        writer.kv[:] = 0
        # Other pages take the space that the reader was told to read.
        for _ in range(2):
            publish(writer, writer, PAGES)
    pages, status = summary(load)
    assert status in ("ok", "unavailable", "miss") and (reader.kv[:, :pages] == stored[:, :pages]).all()
    assert pair.node.metric("kvrouterd_checksum_failures_total") == 0
    assert "this node was frozen or overloaded" in pair.node.log
    assert "Internal error" not in pair.node.log + pair.source.log


def test_a_source_killed_mid_load_gives_a_prefix_and_serves_after_its_restart(pair, linked):
    writer, reader = linked
    hashes = publish(writer, reader, PAGES)
    with before_the_first_copy(lambda: kill(pair.source)):
        pages, status = summary(start_load(reader, hashes))
    assert status in ("unavailable", "miss") and 0 < pages < PAGES and reader.has_pages_of(writer, pages)
    eventually(lambda: claimed(pair.node) == 0)
    restart(pair.source)
    reader.wait_for(hashes)
    check_load(writer, reader, hashes)


def test_a_reader_killed_mid_load_leaves_nothing_claimed(pair, linked):
    writer, reader = linked
    hashes = publish(writer, reader, 16)
    with ExitStack() as freeze:
        with pulls_waiting_at(pair.source, pair.node, reader, hashes) as load:
            freeze.enter_context(frozen(pair.node.process))
        eventually(lambda: claimed(pair.source))
        kill(pair.node)
    assert summary(load) == (0, "unavailable")
    eventually(lambda: claimed(pair.source) == 0)
    restart(pair.node)


def test_a_source_that_stops_with_pages_in_flight_exits_in_order(pair, linked):
    writer, reader = linked
    hashes = publish(writer, reader, 16)
    with ExitStack() as freeze:
        with pulls_waiting_at(pair.source, pair.node, reader, hashes) as load:
            freeze.enter_context(frozen(pair.node.process))
        eventually(lambda: claimed(pair.source))
        pair.source.process.send_signal(signal.SIGTERM)
        assert pair.source.process.wait(20) == 0
    assert summary(load)[0] == 0
    restart(pair.source)
