"""What a node pins for RDMA, as far as it shows without a device. tests/rdma has the rest."""

import asyncio
from pathlib import Path

import numpy as np

from kvrouterd.node.memory.memory import Memory
from kvrouterd.node.metrics import NodeMetrics
from kvrouterd.node.peers.reply import Reply
from kvrouterd.pools.pools import open_pools
from kvrouterd.transport import memlock
from kvrouterd.transport.pinned_buffers import PinnedBuffers
from kvrouterd_client._protocol.generated import peer_pb2
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from tests.support import MIB, new_hashes, random_bytes


def test_the_docs_give_the_figures_that_a_node_asks_for():
    page = (Path(__file__).parents[2] / "docs/rdma.md").read_text()
    mlx5 = ("rc_verbs", "rc_mlx5", "dc_mlx5", "ud_verbs", "ud_mlx5")
    for pools_bytes, resources in (
        (128 * MIB, ["rc_verbs/rxe0:1", "ud_verbs/rxe0:1"]),
        (64 << 30, [f"{transport}/mlx5_{device}:1" for transport in mlx5 for device in (0, 1)]),
    ):
        assert f"| {memlock.needed_bytes(pools_bytes, resources) // MIB:,} MiB |" in page
    assert memlock.needed_bytes(MIB, []) == 0


def test_pinned_buffers_never_overlap_and_all_come_back():
    buffers = PinnedBuffers(MIB)
    random = np.random.default_rng(0)
    lent = {}
    refusals = 0
    for mark in range(1, 250):
        size_bytes = int(random.integers(1, MIB // 3))
        if buffers.can_pack(size_bytes, is_first_message=True):
            lent[mark] = buffers.take(size_bytes)
            assert len(lent[mark]) == size_bytes
            lent[mark][:] = mark
        else:
            refusals += 1
            buffers.give_back(lent.pop(random.choice(list(lent))))
        assert all((buffer == own).all() for own, buffer in lent.items())
    for buffer in lent.values():
        buffers.give_back(buffer)
    assert refusals and len(buffers.take(MIB)) == MIB


def test_without_room_to_pack_an_owner_sends_the_leading_run(tmp_path):
    async def scenario(pools):
        memory = Memory(pools, "lru", {}, lambda *_: None)
        shelf = memory.shelves.of_spec(ShelfSpec({}, Shard(), (4096,)))
        rows = memory.seal(memory.reserve(shelf, 8, memory.host), new_hashes(8), np.zeros((8, 1), np.uint64))
        pools.host.pages[:] = random_bytes(MIB)
        rows = rows[[4, 5, 1, 0, 7, 6, 3, 2]]
        pages = np.concatenate([pools.view(offset, 4096) for offset in memory.offsets(shelf, rows).tolist()])
        for room_pages, sent_pages in ((3, 2), (4, 4), (8, 8)):
            buffers = PinnedBuffers(room_pages * 4096)
            reply = Reply(memory, buffers, NodeMetrics(), shelf, rows, peer_pb2.Pull(message_pages=[4, 4]))
            reply.pack()
            assert (reply.answer.pages, reply.answer.may_have_more) == (sent_pages, sent_pages < 8)
            assert np.array_equal(np.concatenate(reply.messages), pages[: sent_pages * 4096])

    with open_pools(tmp_path, MIB, {}, {}, 1, False, True) as pools:
        asyncio.run(scenario(pools))
