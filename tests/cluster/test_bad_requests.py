"""Malformed requests are refused by name. The `fleet` fixture checks that the daemons come through clean."""

import asyncio

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouterd.transport.interface import frame
from kvrouterd_client._protocol.generated import (
    common_pb2,
    engine_pb2,
    engine_pb2_grpc,
    peer_pb2,
    peer_pb2_grpc,
    router_pb2,
    router_pb2_grpc,
)
from kvrouterd_client._protocol.wire import PROTOCOL_VERSION, join_hashes
from tests.support import (
    Engine,
    RawSession,
    Stream,
    hello,
    inventory_stream,
    new_hashes,
    summary,
    with_transport,
)

SHELF = engine_pb2.Register(shard=common_pb2.Shard(count=1), band_bytes=[64, 64])
ONE = join_hashes(new_hashes(1))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ({}, "unexpected command"),
        ({"register": engine_pb2.Register(band_bytes=[1])}, "index < count"),
        ({"register": engine_pb2.Register(shard=SHELF.shard, band_bytes=[0])}, "none of them empty"),
        (
            {"register": engine_pb2.Register(shard=SHELF.shard, band_bytes=[2**64 - 1])},
            "larger than any pool",
        ),
        ({"load": engine_pb2.Load(shelf=9, hashes=ONE)}, "shelf 9 is not registered"),
        ({"load": engine_pb2.Load(shelf=1, hashes=ONE, timeout_ms=2**32 - 1)}, "exceeds the limit"),
        ({"store": engine_pb2.Store(shelf=1)}, "8 to 32 bytes, not 0"),
        ({"store": engine_pb2.Store(shelf=1, hashes={"hash_bytes": 8, "joined": b"x" * 9})}, "whole number"),
        ({"store": engine_pb2.Store(shelf=1, hashes={"hash_bytes": 8, "joined": b"x" * 16})}, "repeats"),
        ({"lookup": engine_pb2.Lookup(hashes=ONE)}, "exactly one namespace"),
        ({"seal": engine_pb2.Seal()}, "not a store in progress"),
    ],
)
def test_engine_commands(fleet, command, cause):
    with RawSession(fleet.a) as session:
        session.tell(1, register=SHELF)
        end = session.ask(2, **command).end
        assert end.status == common_pb2.STATUS_INVALID
        assert cause in end.detail
        assert session.ask(3, lookup=engine_pb2.Lookup(shelves=[1], hashes=ONE)).HasField("coverage")


NUMBERS = st.sampled_from([0, 1, 2, 9, 2**31 - 1])
HASHES = st.lists(st.sampled_from(new_hashes(4)), max_size=3).map(join_hashes)
COMMANDS = st.one_of(
    st.fixed_dictionaries({kind: st.builds(message, **fields)})
    for kind, message, fields in [
        ("register", engine_pb2.Register, {"shard": st.just(SHELF.shard), "band_bytes": st.lists(NUMBERS)}),
        (
            "store",
            engine_pb2.Store,
            {"shelf": st.just(1), "hashes": HASHES, "hold": st.sampled_from([None, {"ttl_ms": 50}])},
        ),
        ("seal", engine_pb2.Seal, {"checksums": st.sampled_from([0, 7, 16, 32, 64]).map(bytes)}),
        (
            "load",
            engine_pb2.Load,
            {"shelf": st.just(1), "hashes": HASHES, "timeout_ms": NUMBERS, "layerwise": st.booleans()},
        ),
        (
            "lookup",
            engine_pb2.Lookup,
            {"shelves": st.lists(NUMBERS), "hashes": HASHES, "timeout_ms": NUMBERS},
        ),
        (
            "settle",
            engine_pb2.Settle,
            {"shelf": st.just(1), "settlement": st.fixed_dictionaries({"taker": NUMBERS, "takers": NUMBERS})},
        ),
        ("release", engine_pb2.Release, {}),
        ("finish", engine_pb2.Finish, {"status": st.integers(0, 12), "corrupt_page": NUMBERS}),
    ]
)


def test_random_commands(connect, fleet):
    @settings(max_examples=150)
    @given(st.lists(st.tuples(st.integers(1, 3), COMMANDS), min_size=3, max_size=20))
    def run(commands):
        with RawSession(fleet.a) as session:
            session.tell(1, register=SHELF)
            for operation, command in commands:
                session.tell(operation, **command)
            assert session.ask(99, register=SHELF).end.status == common_pb2.STATUS_OK

    run()
    engine = Engine(connect(fleet.a), 2)
    assert summary(engine.load(engine.publish(2))) == (2, "ok")


def refusal(stream, request):
    with stream, pytest.raises(grpc.RpcError) as raised:
        stream.send(request)
        for _ in range(3):
            stream.receive()
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return raised.value.details()


def test_sessions_must_start_with_a_known_version(fleet):
    for command, cause in (({}, "Hello"), ({"hello": {"protocol_version": 99}}, "version 99")):
        stream = Stream(fleet.a.address, engine_pb2_grpc.EngineServiceStub, "Session")
        assert cause in refusal(stream, engine_pb2.SessionRequest(commands=[command]))


def test_peer_requests(fleet):
    def link(node):
        return Stream(node.listen, peer_pb2_grpc.PeerServiceStub, "Link")

    def greeting(address):
        return peer_pb2.LinkRequest(greeting={"protocol_version": PROTOCOL_VERSION, "ucx_address": address})

    assert "version 0" in refusal(link(fleet.a), peer_pb2.LinkRequest())
    assert "damaged" in refusal(link(fleet.a), greeting(b"\xff" * 100))

    async def scenario(transport):
        for pull, cause in (
            (peer_pb2.Pull(), "8 to 32 bytes"),
            (peer_pb2.Pull(hashes=ONE, message_pages=[2]), "1 together"),
            (peer_pb2.Pull(hashes=ONE, message_pages=[1], position=2**32 - 1), "past the limit"),
        ):
            with link(fleet.a) as stream:
                stream.send(greeting(transport.receiver.address))
                theirs = stream.receive().greeting
                endpoint = transport.receiver.connect(theirs.ucx_address)
                endpoint.send([frame(pull)], theirs.pull_tag, lambda _: None)
                with pytest.raises(grpc.RpcError, match=cause):
                    await asyncio.to_thread(stream.receive)
                endpoint.close()

    with_transport(scenario)


def test_router_requests(fleet):
    assert "HOST:PORT" in refusal(inventory_stream(fleet.router), hello(1, "nowhere"))
    assert "incarnation" in refusal(inventory_stream(fleet.router), hello(0, "127.0.0.1:1"))
    stream = Stream(fleet.router.listen, router_pb2_grpc.RouterServiceStub, "Locate")
    assert "multiple of 8" in refusal(stream, router_pb2.LocateRequest(queries=[{"keys": b"odd"}]))
    stream = Stream(fleet.router.listen, router_pb2_grpc.RouterServiceStub, "Route")
    assert "its model" in refusal(stream, router_pb2.RouteRequest(queries=[{"hashes": ONE}]))


def test_bytes_that_are_not_protobuf(cluster, connect):
    router = cluster.router()
    node = cluster.node(1 << 20, router)
    cluster.wait_ready()
    for target, method in (
        (node.address, "EngineService/Session"),
        (node.listen, "PeerService/Link"),
        (router.listen, "RouterService/Inventory"),
        (router.listen, "RouterService/Match"),
    ):
        with grpc.insecure_channel(target) as channel, pytest.raises(grpc.RpcError):
            list(channel.stream_stream(f"/kvrouterd.v1.{method}")(iter([b"\xff" * 50]), timeout=20))
    assert Engine(connect(node), 1).publish(1)
    assert router.get("/healthz") == "ok\n"
