"""Each limit refuses by name, and a client that is greedy or stuck within them leaves the others working."""

import asyncio
import gc
from contextlib import suppress

import grpc
import numpy as np
import pytest

from kvrouterd.node.memory import shelves
from kvrouterd.router.roster import MAX_HOLDERS_PER_NODE, Member
from kvrouterd_client import Group
from kvrouterd_client._protocol.generated import (
    common_pb2,
    control_pb2,
    control_pb2_grpc,
    engine_pb2,
    router_pb2,
)
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from kvrouterd_client._protocol.wire import GRPC_OPTIONS, MAX_MESSAGE_BYTES, MAX_REQUEST_PAGES, join_hashes
from tests.support import MIB, PAGE_BYTES, Engine, RawSession, claimed, eventually, new_hashes, summary

SHELF = engine_pb2.Register(identity={"model": "limits"}, shard={"count": 1}, band_bytes=[PAGE_BYTES])
LAYER = np.zeros((1, 1), np.uint8)


def numbered(pages, first=0):
    return common_pb2.PageHashes(hash_bytes=8, joined=np.arange(first, first + pages).tobytes())


def send_all(session, commands, first_id=2):
    session.send(
        engine_pb2.SessionRequest(
            commands=[{"id": number, **each} for number, each in enumerate(commands, first_id)]
        )
    )


@pytest.fixture
def session(fleet):
    with RawSession(fleet.a) as session:
        session.tell(1, register=SHELF)
        yield session


def test_a_prompt_of_a_million_tokens_moves_between_nodes(connect, fleet):
    writer, reader = (Engine(connect(node), 65_536, page_bytes=64) for node in (fleet.a, fleet.b))
    hashes = new_hashes(65_536)
    assert summary(writer.store(hashes, timeout=60)) == (65_536, "ok")
    reader.wait_for(hashes)
    assert summary(reader.load(hashes, timeout=60, keep=False)) == (65_536, "ok")
    assert reader.has_pages_of(writer, 65_536)


def test_the_client_names_its_limits(connect, fleet):
    client = connect(fleet.a)

    def register(model="limits", **options):
        return client.register(model=model, page_tokens=1, **options)

    for largest in ([LAYER] * 4096, [(LAYER,) * 256]):
        assert summary(register(layers=largest).store(new_hashes(1), [0])) == (1, "ok")
    cache = register(layers=[LAYER])
    for misuse, cause in [
        (lambda: register(layers=[LAYER] * 4097), "4097 layers exceed the limit of 4096"),
        (lambda: register(layers=[(LAYER,) * 257]), "257 parts of layer 0 exceed the limit of 256"),
        (lambda: register(groups=[Group([LAYER])] * 65), "1 to 64 Group"),
        (lambda: register(layers=[LAYER], shard=(0, 1025)), "count <= 1024"),
        (lambda: register("m" * 65_536, layers=[LAYER]), "exceed 65536 characters"),
        (lambda: cache.lookup([bytes(8)] * (MAX_REQUEST_PAGES + 1)), "limit of 262144"),
        (lambda: cache.lookup([bytes(8)], timeout=3601), "3600 seconds"),
        (lambda: cache.offer("id", [0], tokens=1, metadata=bytes(4097)), "at most 4096"),
    ]:
        with pytest.raises(ValueError, match=cause):
            misuse()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ({"store": {"shelf": 1, "hashes": numbered(MAX_REQUEST_PAGES + 1)}}, "limit of 262144"),
        ({"lookup": {"shelves": [1] * 17, "hashes": numbered(MAX_REQUEST_PAGES)}}, "4194304 pages in flight"),
        ({"lookup": {"shelves": [1], "hashes": numbered(4097), "wait": True}}, "at most 4096 pages"),
        ({"allocate": {"shelf": 1, "slots": 2**20 + 1}}, "1 to 1048576 slots"),
    ],
)
def test_the_node_names_its_limits_and_goes_on(session, command, cause):
    assert cause in session.ask(2, **command).end.detail
    assert session.ask(3, lookup={"shelves": [1] * 4096, "hashes": numbered(1024)}).HasField("coverage")


def test_a_message_may_have_64_mib(session):
    assert "not a store" in session.ask(2, seal={"data": bytes(MAX_MESSAGE_BYTES - 100)}).end.detail
    with pytest.raises(grpc.RpcError, match=str(MAX_MESSAGE_BYTES)):
        session.ask(3, seal={"data": bytes(MAX_MESSAGE_BYTES)})


def test_a_client_may_have_4096_operations_and_4096_layouts(session):
    send_all(session, [{"store": {"shelf": 1, "hashes": numbered(0), "timeout_ms": 60_000}}] * 4097)
    assert "4096 operations" in session.event(4098).end.detail
    send_all(session, [{"register": SHELF}] * 4096, first_id=10_000)
    assert "at most 4096" in session.event(14_095).end.detail


def test_a_control_call_is_limited_over_all_of_its_shelves(fleet):
    named = [{"shard": {"count": 1}, "band_bytes": [size]} for size in range(1, 18)]
    request = control_pb2.UnpinRequest(pages={"hashes": numbered(MAX_REQUEST_PAGES), "shelves": named})
    with (
        grpc.insecure_channel(fleet.a.address) as channel,
        pytest.raises(grpc.RpcError, match="4194304 pages"),
    ):
        control_pb2_grpc.ControlServiceStub(channel).Unpin(request, timeout=20)


def test_registrations_end_with_their_caches(connect, cluster):
    node = cluster.node(MIB, None, "--log-level", "warning")
    node.wait_ready()
    client, layers, hashes = connect(node), [np.ones((1, 8), np.uint8)], new_hashes(1)
    first = client.register(model="first", page_tokens=1, layers=layers)
    for step in range(4200):
        cache = client.register(model=f"m@{step}", page_tokens=1, layers=layers)
        if step % 1000 == 0:
            cache.lookup(hashes)
            gc.collect()
    assert summary(cache.store(hashes, [0])) == summary(first.store(hashes, [0])) == (1, "ok")


def test_a_nodes_layouts_and_shards_are_limited_and_come_free_again(monkeypatch):
    def add(model, group=0):
        return known.of_spec(ShelfSpec({"model": str(model)}, Shard(group), (1,)))

    known = shelves.Shelves()
    held = [add(0, group) for group in range(4096)]
    with pytest.raises(ValueError, match="4096 different shards"):
        add(0, 4096)
    monkeypatch.setattr(shelves, "MAX_SHELVES", 4100)
    held += map(add, range(1, 5))
    with pytest.raises(ValueError, match="4100 layouts"):
        add(5)
    assert add(4) is held[-1]
    del held[1]
    assert add(5, 4096)


def test_the_router_takes_all_of_a_nodes_shards_in_every_tier_and_no_more():
    member = Member(router_pb2.Node(incarnation=1, address="127.0.0.1:1"))
    member.holders.update(dict.fromkeys(range(MAX_HOLDERS_PER_NODE - 1)))
    member.holders[member.kind_of(router_pb2.Change(shard={"count": 1}, tier=common_pb2.TIER_HOST))] = 0
    with pytest.raises(ValueError, match="at most 16384"):
        member.kind_of(router_pb2.Change(shard={"count": 2}, tier=common_pb2.TIER_HOST))


@pytest.mark.slow
def test_a_node_takes_4096_clients(connect, cluster):
    (node := cluster.node(MIB, None)).wait_ready()
    greeting = engine_pb2.SessionRequest(commands=[{"hello": {"protocol_version": 1}}]).SerializeToString()

    async def crowd():
        async with grpc.aio.insecure_channel(node.address, GRPC_OPTIONS) as channel:
            calls = []
            with pytest.raises(grpc.RpcError, match="4096 clients"):
                for _ in range(4097):
                    calls.append(channel.stream_stream("/kvrouterd.v1.EngineService/Session")())
                    with suppress(grpc.RpcError, asyncio.InvalidStateError):
                        await calls[-1].write(greeting)
                    await calls[-1].read()
            assert len(calls) == 4097 and node.get("/healthz")

    asyncio.run(crowd())
    eventually(lambda: node.metric("kvrouterd_clients") == 0)
    assert Engine(connect(node), 1).publish(1)


def works(engine, fleet, remote):
    """Each of these takes milliseconds, and would time out on a node that is starved for seconds."""
    assert fleet.a.get("/healthz") == "ok\n"
    assert summary(engine.load(engine.publish(4))) == summary(engine.load(remote, keep=False)) == (4, "ok")


@pytest.fixture
def bystander(connect, fleet):
    engine, remote = Engine(connect(fleet.a), 4), Engine(connect(fleet.b), 4).publish(4)
    engine.wait_for(remote)
    return lambda: works(engine, fleet, remote)


FLOODS = {
    "tiny commands": lambda: engine_pb2.SessionRequest.FromString(
        engine_pb2.SessionRequest(commands=[{"id": 9, "finish": {}}]).SerializeToString() * 4_000_000
    ),
    "largest lookups": lambda: engine_pb2.SessionRequest(
        commands=[
            {"id": n, "lookup": {"shelves": [1], "hashes": numbered(MAX_REQUEST_PAGES)}} for n in range(2, 30)
        ]
    ),
    "waiting lookups": lambda: engine_pb2.SessionRequest(
        commands=[
            {"id": n, "lookup": {"shelves": [1], "hashes": numbered(512), "wait": True, "timeout_ms": 60_000}}
            for n in range(2, 4000)
        ]
    ),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_starves_neither_another_client_nor_the_health_check(fleet, session, bystander, flood):
    def cpu_s():
        return fleet.a.metric("process_cpu_seconds_total")

    before_s, request = cpu_s(), FLOODS[flood]()
    for _ in range(3):
        session.send(request)
    eventually(lambda: cpu_s() > before_s + 0.3)
    bystander()


def test_a_client_that_never_finishes_holds_only_its_share(connect, fleet, session, bystander):
    """It asks for the whole pool of 4,096 pages twice over, with stores and with loads."""
    owner = Engine(connect(fleet.c), 512)
    session.tell(2, register=owner.cache._layout.specs[0].to_message())
    prompts = [owner.publish(512) for _ in range(8)]
    Engine(connect(fleet.a), 1).wait_for(prompts[-1])
    stores = [
        {"store": {"shelf": 1, "hashes": numbered(512, 512 * n), "timeout_ms": 60_000}} for n in range(8)
    ]
    loads = [
        {"load": {"shelf": 2, "hashes": join_hashes(each), "timeout_ms": 60_000, "keep": False}}
        for each in prompts
    ]
    send_all(session, stores + loads, first_id=10)
    for kind, share in (("store", "25%"), ("load", "50%")):
        end = session.ask(99, **{kind: {"shelf": 1, "hashes": numbered(1), "timeout_ms": 100}}).end
        assert end.status == common_pb2.STATUS_FULL and f"share of the pool, {share}" in end.detail
    assert 1024 < claimed(fleet.a) <= 3072
    bystander()
    session.tell(10, finish={"status": common_pb2.STATUS_CANCELLED})
    assert session.event(12).HasField("reserved")


def test_offers_that_nobody_takes_leave_room_for_loads(connect, cluster, fleet):
    (node := cluster.node(16 * PAGE_BYTES, fleet.router)).wait_ready()
    engine, remote = Engine(connect(node), 4), Engine(connect(fleet.b), 4).publish(4)
    results = [engine.cache.offer(str(number), [0], tokens=16).result().status for number in range(16)]
    assert results[0] == "ok" and results[-1] == "full"
    engine.wait_for(remote)
    assert summary(engine.load(remote)) == (4, "ok")
