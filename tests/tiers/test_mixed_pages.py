"""Models with small and large pages share a real node."""

import pytest

from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.wire import join_hashes, unpack_integers
from tests.support import (
    MIB,
    PAGE_BYTES,
    Engine,
    RawSession,
    eventually,
    new_hashes,
    pool_pages,
    restart,
    summary,
)

CHATS, TURNS = 32, 16
POOL_BYTES = CHATS * TURNS * PAGE_BYTES


def grow_side_by_side(engine):
    chats = [new_hashes(TURNS) for _ in range(CHATS)]
    for turn in range(1, TURNS + 1):
        for store in [engine.store(chat[:turn]) for chat in chats]:
            assert summary(store) == (turn, "ok")
    return chats


def intact_pages(node, connect, writer, chats):
    reader, total = Engine(connect(node), TURNS), 0
    for chat in chats:
        reader.kv[:] = 0
        result = reader.load(chat, keep=False).result()
        assert result.status in ("ok", "miss") and reader.has_pages_of(writer, result.pages)
        total += result.pages
    return total


@pytest.mark.parametrize("pages", [1, 7])
def test_large_pages_move_small_ones_aside_which_stay_intact_across_a_kill(cluster, connect, pages):
    node = cluster.node(POOL_BYTES, None)
    node.wait_ready()
    small, large = Engine(connect(node), TURNS), Engine(connect(node), pages, 3 * MIB, model="large")
    chats = grow_side_by_side(small)
    hashes = large.publish(pages)
    left = pool_pages(node, "host") - pages
    assert (CHATS * TURNS - left) * PAGE_BYTES <= pages * 3 * MIB + MIB
    assert node.metric("kvrouterd_moved_bytes_total") > 0
    assert intact_pages(node, connect, small, chats) == left
    restart(node)
    assert intact_pages(node, connect, small, chats) == left
    assert summary(Engine(connect(node), pages, 3 * MIB, model="large").load(hashes)) == (pages, "ok")
    assert node.metric("kvrouterd_checksum_failures_total") == 0


def test_a_seal_that_comes_while_room_is_being_made_gets_that_room(cluster, connect):
    node = cluster.node(160 * MIB, None)
    node.wait_ready()
    Engine(connect(node), 64, MIB).publish(64)
    with RawSession(node) as session:
        session.tell(0, stream_pages=True)
        session.ask(1, register=engine_pb2.Register(shard={"count": 1}, band_bytes=[9 * MIB]))
        session.tell(
            2, store=engine_pb2.Store(shelf=1, hashes=join_hashes(new_hashes(17)), timeout_ms=60_000)
        )
        # Its answer shows that the node has begun on the store.
        session.ask(3, register=engine_pb2.Register(shard={"count": 1}, band_bytes=[4]))
        reserved = session.ask(2, seal=engine_pb2.Seal(first_page=0)).reserved
        assert len(unpack_integers(reserved.positions)) == 17
        session.ask(2, finish=engine_pb2.Finish(status="STATUS_CANCELLED"))


def test_over_tcp_a_prefix_in_a_few_runs_is_sent_without_packing(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(POOL_BYTES, router, "--transport=tcp", "--tcp-port=0") for _ in "ab")
    cluster.wait_ready()
    writer, reader, hashes = Engine(connect(a), 24), Engine(connect(b), 24), new_hashes(24)
    for pages in (5, 11, 17, 24):
        assert summary(writer.store(hashes[:pages])) == (pages, "ok") and writer.publish(1)
    reader.wait_for(hashes)
    assert summary(reader.load(hashes)) == (24, "ok") and reader.has_pages_of(writer, 24)
    assert {labels["form"] for labels, count in a.samples("kvrouterd_source_messages_total") if count} == {
        "gathered"
    }


def test_pages_that_make_room_for_large_ones_reach_the_disk(cluster, connect, tmp_path):
    node = cluster.node(POOL_BYTES, None, f"--disk-pool={tmp_path}=256MiB")
    node.wait_ready()
    small, large = Engine(connect(node), TURNS), Engine(connect(node), 1, 5 * MIB, model="large")
    chats = grow_side_by_side(small)
    for _ in range(4):
        assert summary(large.store(new_hashes(1), timeout=60)) == (1, "ok")
    eventually(lambda: pool_pages(node, "host") + pool_pages(node, "disk") == CHATS * TURNS + 4)
    assert node.metric("kvrouterd_evicted_pages_total") == 0 and pool_pages(node, "disk") > 0
    assert intact_pages(node, connect, small, chats) == CHATS * TURNS
