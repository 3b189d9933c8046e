"""Connectors' reports and engines' KV events, from real nodes to a router. The publishers are stand-ins."""

import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import msgpack
import pytest
import zmq

from kvrouterd.cli.cluster import free_address
from kvrouterd.errors import SettingsError
from kvrouterd.serving.settings.schema import NodeSettings
from kvrouterd.serving.settings.sources import load
from kvrouterd_client import HashRecipe, RouterClient
from kvrouterd_client._protocol.generated import router_pb2, router_pb2_grpc
from tests.support import MIB, Engine, engines_of, eventually, free_ports, new_hashes, restart

RECIPE = HashRecipe(engine="vllm", page_tokens=16, test_hash=b"")


def event(kind, hashes, **fields):
    numbers = [int.from_bytes(each[-8:], "big") for each in hashes]
    return {"type": kind, "block_hashes": numbers, "medium": "GPU", **fields}


def stored(hashes, **fields):
    return event("BlockStored", hashes, **fields)


def removed(hashes, **fields):
    return event("BlockRemoved", hashes, **fields)


class Publisher:
    def __init__(self, context, endpoint, replay_endpoint=None, rank=0):
        self.history, self._rank = [], rank
        self._events, self._replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        for each in (self._events, self._replay):
            each.linger, each.rcvtimeo, each.ipv6 = 0, 20_000, "[" in endpoint
        self._events.xpub_verbose = True
        self._events.bind(endpoint)
        if replay_endpoint:
            self._replay.bind(replay_endpoint)

    def wait_for_node(self):
        while self._events.recv() != b"\1":
            pass
        return self

    def send(self, *events, is_lost=False):
        frames = [b"", len(self.history).to_bytes(8, "big"), msgpack.packb([0.0, events, self._rank])]
        self.history.append(frames)
        if not is_lost:
            self._events.send_multipart(frames)

    def answer_replay(self, oldest=0):
        peer, _, first = self._replay.recv_multipart()
        for frames in [*self.history[max(oldest, int.from_bytes(first, "big")) :], [b"", b"\xff" * 8, b""]]:
            self._replay.send_multipart([peer, b"", *frames])

    def close(self):
        self._events.close()
        self._replay.close()


@pytest.fixture
def publisher():
    with zmq.Context() as context, ExitStack() as stack:

        def start(*arguments, **options):
            stack.callback((made := Publisher(context, *arguments, **options)).close)
            return made

        yield start


def engine_pages(router, hashes, model="org/name", tenant=""):
    with RouterClient(router.listen, timeout=20) as client:
        return sum(each.engine_pages for each in client.match(model, hashes, tenant=tenant).nodes.values())


def failures(node):
    return [source.failure for source in engines_of(node).event_sources]


def test_engines_and_ranks_of_one_node_are_apart(cluster, connect, publisher):
    first, second = (f"tcp://127.0.0.1:{free_ports(2)}" for _ in "ab")
    urls = ["http://127.0.0.1:1/a,b", "http://127.0.0.1:2"]
    flags = "--engine-url", ",".join(urls), "--engine-events", first, "--engine-events", second
    node = cluster.node(MIB, router := cluster.router(), *flags)
    cluster.wait_ready()
    assert all("add --engine-events-bind" in failure for failure in failures(node))

    one, other = publisher(first).wait_for_node(), publisher(second).wait_for_node()
    eventually(lambda: all("no connector has named its model" in failure for failure in failures(node)))
    hashes, rank_hashes = new_hashes(4), new_hashes(3)
    one.send(stored(hashes))
    other.send(stored(hashes[:2]))
    wildcard = first.replace("127.0.0.1", "*")
    for rank in (0, 1):
        connect(node).report_engine(model="org/name@1", recipe=RECIPE, rank=rank, events_endpoint=wildcard)
    connect(node).report_engine(model="org/other@1", tenant="t", recipe=RECIPE, events_endpoint=second)
    host, _, port = first.rpartition(":")
    publisher(f"{host}:{int(port) + 1}", rank=1).wait_for_node().send(stored(rank_hashes))

    eventually(lambda: engine_pages(router, hashes) == 4 and engine_pages(router, rank_hashes) == 3)
    eventually(lambda: engine_pages(router, hashes, "org/other", "t") == 2)
    assert engine_pages(router, hashes, "org/other") == engine_pages(router, hashes, tenant="t") == 0
    listed = engines_of(node)
    assert listed.engine_urls == urls
    assert [(each.engine_url, each.rank, each.number, each.failure) for each in listed.event_sources] == [
        (urls[0], 0, 0, ""),
        (urls[1], 0, 1, ""),
        (urls[0], 1, 2, ""),
    ]
    one.close()
    eventually(lambda: engine_pages(router, hashes) == 0)
    assert engine_pages(router, rank_hashes) == 3


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_groups_copies_and_full_reports(cluster, connect, publisher):
    endpoint = f"tcp://{'[::1]' if has_ipv6() else '127.0.0.1'}:{free_ports(1)}"
    node = cluster.node(
        MIB, router := cluster.router(), "--engine-events", endpoint, "--engine-model", "old@1"
    )
    cluster.wait_ready()
    client, engine, hashes = connect(node), publisher(endpoint).wait_for_node(), new_hashes(8)
    client.report_engine(model="org/name@1", recipe=RECIPE)

    def expect(pages, *events):
        engine.send(*events)
        eventually(lambda: engine_pages(router, hashes) == pages)

    window = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    expect(8, stored(hashes[4:], **window), stored(hashes, **full), removed(hashes[4:], group_idx=0))
    expect(7, stored(hashes, **full), stored(hashes, **window), removed(hashes[7:], group_idx=1))
    copy = stored(hashes[2:3], parent_block_hash=1, **full)
    expect(6, copy, removed([hashes[2], hashes[6]], group_idx=1))
    expect(2, removed(hashes[2:3], group_idx=1), stored(hashes, ownership="a tier", **full))
    eventually(lambda: engine_pages(router, hashes, "old@1") == 2)

    client.report_engine(model="org/name@2", tenant="t", recipe=RECIPE)
    eventually(lambda: engine_pages(router, hashes, tenant="t") == 2 and not engine_pages(router, hashes))
    connect(node).report_engine(model="org/other@1", recipe=RECIPE)
    eventually(lambda: "several connectors" in failures(node)[0])
    eventually(lambda: not engine_pages(router, hashes, tenant="t"))


def test_a_replay_repairs_a_gap_and_a_restart_beside_an_idle_engine(cluster, connect, publisher):
    endpoint, replay, hashes = f"tcp://{free_address()}", f"tcp://{free_address()}", new_hashes(8)
    engine = publisher(endpoint, replay)
    engine.send(stored(hashes[:3]))
    node = cluster.node(MIB, router := cluster.router(), "--engine-events", endpoint)
    cluster.wait_ready()
    engine.wait_for_node()
    eventually(lambda: "no connector" in failures(node)[0])
    client = connect(node)
    client.report_engine(model="org/name@1", recipe=RECIPE, events_endpoint=endpoint, replay_endpoint=replay)
    client.report_load(5)
    engine.answer_replay()
    eventually(lambda: engine_pages(router, hashes) == 3)

    engine.send(stored(hashes[3:6], parent_block_hash=1), is_lost=True)
    engine.send(stored(hashes[6:], parent_block_hash=1))
    engine.answer_replay()
    engine.send(removed(hashes[7:]))
    eventually(lambda: engine_pages(router, hashes) == 7)

    # The batch that was lost has left the engine's buffer.
    engine.send(removed(hashes[6:7]), is_lost=True)
    engine.send(stored(hashes[:2]))
    engine.answer_replay(oldest=len(engine.history) - 1)
    eventually(lambda: engine_pages(router, hashes) == 2)

    restart(node)
    engine.answer_replay()
    eventually(lambda: engine_pages(router, hashes) == 6)
    (connector,) = engines_of(node).connectors
    assert (connector.report.model, connector.busy_requests) == ("org/name@1", 5)


def test_the_inventory_says_when_the_last_connector_has_gone(cluster, connect):
    messages = queue.SimpleQueue()

    class Router(router_pb2_grpc.RouterServiceServicer):
        def Inventory(self, requests, _):
            yield router_pb2.InventoryResponse(heartbeat_ms=600_000)
            for request in requests:
                messages.put(request)

    def wait_until_down_is(expected):
        while messages.get(timeout=20).engines_are_down != expected:
            pass

    server, address = grpc.server(ThreadPoolExecutor(2)), free_address()
    router_pb2_grpc.add_RouterServiceServicer_to_server(Router(), server)
    server.add_insecure_port(address)
    server.start()
    try:
        node = cluster.node(MIB, None, "--router", address, "--engine-url", "http://a:1,http://b:1")
        assert messages.get(timeout=20).node.engine_url == "http://a:1"
        assert not messages.get(timeout=20).engines_are_down
        for _ in range(2):
            (client := connect(node)).report_engine(model="m", recipe=RECIPE)
            wait_until_down_is(False)
            eventually(lambda: engines_of(node).connectors)
            client.close()
            wait_until_down_is(True)
        Engine(connect(node), 1)  # It reports no engine, as a released connector would not.
        wait_until_down_is(False)
    finally:
        server.stop(0).wait()


def test_an_endpoint_serves_one_engine():
    with pytest.raises(SettingsError, match="endpoint twice"):
        load(NodeSettings, "node", {"engine_events": ["ipc:///a", "ipc:///a"]}, None)
