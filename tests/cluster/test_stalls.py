"""Who is blamed for a silence, and what the log says of it."""

import asyncio
import time
from contextlib import ExitStack

import grpc
import pytest

from kvrouterd.node.peers.protocol import Watchdog
from kvrouterd.serving.address import Address
from kvrouterd.serving.streams import STREAM_ERRORS, StreamError, describe, open_channel
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc
from tests.support import MIB, Engine, claimed, eventually, frozen, hello, kill


def test_a_pause_of_this_node_is_excused_once(caplog):
    async def scenario():
        watchdog = Watchdog(0.2, lambda: 0.0)
        watchdog.began()
        watch = asyncio.ensure_future(watchdog.watch())
        await asyncio.sleep(0)
        time.sleep(0.8)  # The pause.
        while not caplog.records:
            await asyncio.sleep(0)
        assert not watch.done() and "this node was frozen or overloaded" in caplog.text
        time.sleep(0.8)
        while len(caplog.records) < 2:
            await asyncio.sleep(0)
        with pytest.raises(StreamError, match="no progress"):
            watch.result()

    asyncio.run(asyncio.wait_for(scenario(), 20))


def test_both_ends_of_a_link_name_a_frozen_reader(cluster, connect):
    router = cluster.router()
    source, node = (cluster.node(64 * MIB, router) for _ in "ab")
    cluster.wait_ready()
    writer, reader = (Engine(connect(each), 32, MIB) for each in (source, node))
    hashes = writer.publish(32)
    reader.wait_for(hashes)
    assert reader.load(hashes[:1], keep=False).result().pages == 1
    eventually(lambda: claimed(node) == 0)
    with ExitStack() as freeze:
        with frozen(source.process):
            reader.load(hashes, timeout=30)
            eventually(lambda: claimed(node))
            freeze.enter_context(frozen(node.process))
        eventually(lambda: "gave up sending to reader" in source.log)
    eventually(lambda: "this node was frozen or overloaded" in node.log)


def test_a_write_to_a_stream_that_ended_during_a_freeze_names_a_cause(cluster):
    router = cluster.router()
    router.wait_ready()

    async def scenario():
        async with open_channel(Address.parse(router.listen), configured=True) as channel:
            call = router_pb2_grpc.RouterServiceStub(channel).Inventory()
            await call.write(hello(1, "127.0.0.1:1"))
            # These block the event loop, as a freeze would.
            kill(router)
            eventually(lambda: channel._channel.get_state() is not grpc.ChannelConnectivity.READY)
            with pytest.raises(STREAM_ERRORS) as raised:
                await call.write(router_pb2.InventoryRequest(sequence=1))
            return describe(raised.value)

    assert "after either end was frozen" in asyncio.run(asyncio.wait_for(scenario(), 20))
