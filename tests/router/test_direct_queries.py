"""Lookups on the TCP connection beside a node's stream to a real router."""

import asyncio
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import uvloop

from kvrouterd.serving import query_stream
from kvrouterd.serving.address import Address
from kvrouterd.serving.query_stream import QueryStream
from kvrouterd.serving.streams import StreamError
from kvrouterd.transport.interface import TransportError
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.wire import pack
from tests.support import MIB, Engine, frozen, kill


@pytest.fixture
def held(cluster, connect, monkeypatch):
    """A router, and the keys of eight pages that it knows."""
    monkeypatch.setattr(query_stream, "_DIRECT_PATIENCE_S", 30)
    router = cluster.router()
    writer, reader = (Engine(connect(cluster.node(MIB, router)), 8) for _ in "ab")
    cluster.wait_ready()
    reader.wait_for(hashes := writer.publish(8))
    return router, writer.cache._layout.specs[0].router_keys(hashes)


def run(router, scenario):
    """The scenario gets a way to ask, and the number of queries that gRPC has carried."""
    on_stream = []

    def request(queries):
        on_stream.extend(queries)
        return router_pb2.LocateRequest(queries=queries, wants_tcp=True)

    async def main():
        with ExitStack() as stack:
            start = lambda channel: router_pb2_grpc.RouterServiceStub(channel).Locate()  # noqa: E731
            stream = QueryStream(Address.parse(router.listen), start, request, configured=True)
            stack.callback(stream.fail, "the test is over")

            async def ask(keys, timeout_s=20):
                answer = await stream.ask(router_pb2.Query(keys=pack(keys)), timeout_s)
                return [list(each.runs) for each in answer.holdings]

            await asyncio.wait_for(scenario(stream, ask, partial(len, on_stream)), 60)

    uvloop.run(main())


async def connected(stream, ask, keys):
    await ask(keys)
    while not stream._direct:
        await asyncio.sleep(0.001)


def test_a_lone_query_skips_grpc_and_every_query_gets_its_own_answer(held):
    router, keys = held

    async def scenario(stream, ask, carried):
        await connected(stream, ask, keys)
        assert await ask(keys) == [[0, 8]] and carried() == 1
        assert await asyncio.gather(*(ask(keys[:n]) for n in (1, 2, 3))) == [[[0, n]] for n in (1, 2, 3)]
        assert carried() == 3
        assert await ask(np.tile(keys, 2000)) == [[0, 16_000]] and carried() == 4
        with frozen(router.process), pytest.raises(TimeoutError):
            await ask(keys[:5], 0.01)
        assert [await ask(keys[:n]) for n in (6, 7)] == [[[0, 6]], [[0, 7]]]

    run(router, scenario)


def test_the_stream_takes_over_a_query_whose_connection_ends(held):
    router, keys = held

    async def scenario(stream, ask, carried):
        await connected(stream, ask, keys)
        with frozen(router.process):
            asking = asyncio.ensure_future(ask(keys))
            await asyncio.sleep(0)
            stream._direct._endpoint.close()
        assert await asking == await ask(keys) == [[0, 8]] and carried() == 3
        kill(router)
        with pytest.raises(StreamError):
            await ask(keys)

    run(router, scenario)


def test_the_stream_takes_over_an_answer_that_is_too_long(held, cluster, connect):
    router, _ = held
    writers = [Engine(connect(cluster.node(MIB, router)), 1) for _ in range(5)]
    cluster.wait_ready()
    hashes = writers[0].publish(1)
    for writer in writers:
        assert writer.store(hashes).result().pages == 1
    keys = np.tile([writers[0].cache._layout.specs[0].router_keys(hashes)[0], np.uint64(1)], 4000)

    async def scenario(stream, ask, carried):
        await connected(stream, ask, keys[:1])
        while len(await ask(keys[:1])) < 5:
            await asyncio.sleep(0.01)
        assert await ask(keys) == [list(range(8000))] * 5 and carried() == 2

    run(router, scenario)


def test_the_stream_takes_over_a_query_that_is_lost_and_is_renewed_once_it_is_alone(held, monkeypatch):
    router, keys = held
    monkeypatch.setattr(query_stream, "_DIRECT_PATIENCE_S", 0.01)
    monkeypatch.setattr(query_stream, "_RENEWAL_S", 0)

    async def scenario(stream, ask, carried):
        await connected(stream, ask, keys)
        stream._direct._endpoint.send = lambda *_: None
        assert await ask(keys) == [[0, 8]] and carried() == 2
        stream._direct._endpoint.close()
        while stream.failure != "it is being renewed":
            await asyncio.sleep(0.001)

    run(router, scenario)


def test_a_port_out_of_reach_costs_no_answer(held, monkeypatch, caplog):
    async def refuse(*_):
        raise TransportError("a firewall")

    router, keys = held
    monkeypatch.setattr(query_stream, "dial", refuse)
    caplog.set_level("INFO")

    async def scenario(stream, ask, carried):
        assert [await ask(keys) for _ in range(3)] == [[[0, 8]]] * 3 and carried() == 3

    run(router, scenario)
    assert caplog.text.count("--tcp-port of router") == 1
