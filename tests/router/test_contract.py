"""What a router does, whichever index it has. The test plays the nodes, over real inventory streams."""

import json
import urllib.error
import urllib.request
import uuid
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import count

import grpc
import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd_client import NodePrefix, RouterClient
from kvrouterd_client._protocol.generated import common_pb2, router_pb2, router_pb2_grpc
from kvrouterd_client._protocol.identity import EVENT_HASH_FIELD, Shard, ShelfSpec
from kvrouterd_client._protocol.wire import PROTOCOL_VERSION, join_hashes, pack
from tests.router.servers import stored_pages
from tests.support import Stream, eventually, inventory_stream, new_hashes

HASHES = new_hashes(40)
_ports = count(1)


@pytest.fixture(scope="module")
def router(index_flags):
    with Cluster() as cluster:
        router = cluster.router("--node-expiry", "60s", *index_flags)
        router.wait_ready()
        yield router
        assert "Traceback" not in router.log, router.log


class Fleet:
    def __init__(self, router, cleanup):
        self.router, self.model, self.cleanup = router, uuid.uuid4().hex, cleanup
        self.client = cleanup.enter_context(RouterClient(router.listen, timeout=10))

    def node(self, pages=(), wait=True, **fields):
        node = Node(self, **{"address": f"127.0.0.1:{next(_ports)}", "engine_model": self.model, **fields})
        node.report(added=pages, wait=wait)
        return node

    def match(self):
        return self.client.match(self.model, HASHES)

    def ask(self, **fields):
        """Match over gRPC, which has fields that RouterClient lacks."""
        prompt = {"model": self.model, "hashes": join_hashes(HASHES), **fields}
        with Stream(self.router.listen, router_pb2_grpc.RouterServiceStub, "Match") as stream:
            stream.send(router_pb2.MatchRequest(queries=[prompt]))
            return stream.receive().answers[0]

    def route(self, **options):
        return self.client.route(self.model, HASHES, **options)


class Node:
    def __init__(self, fleet, **fields):
        self.address, self.sequence, self._fleet = fields["address"], 0, fleet
        self.identity = {"model": fleet.model, "tenant": "", "domain": "target"}
        self.engines_are_down = False
        self.stream = fleet.cleanup.enter_context(inventory_stream(fleet.router))
        node = router_pb2.Node(**{"incarnation": next(_ports), **fields})
        self.stream.send(router_pb2.InventoryRequest(node=node, protocol_version=PROTOCOL_VERSION))
        self.accepted = self.stream.receive()

    def report(self, shard=(0, 0, 1), tier=common_pb2.TIER_HOST, load=0, wait=True, more=False, **pages):
        """With `wait`, returns when the router has applied it."""
        spec = ShelfSpec(self.identity, Shard(*shard), (1,))
        self.sequence += 1
        report = router_pb2.InventoryRequest(
            sequence=self.sequence, load=load, more_snapshot=more, namespaces=[{"fields": spec.identity}]
        )
        report.engines_are_down = self.engines_are_down
        for kind, positions in pages.items():
            keys = pack(spec.router_keys([HASHES[position] for position in positions]))
            report.changes.add(shard=spec.shard.to_message(), tier=tier, **{kind: keys})
        report.changes.add(shard=spec.shard.to_message(), tier=tier, removed=bytes(8))
        applied = partial(self._fleet.router.metric, "kvrouterd_router_page_events_total")
        before = wait and applied()
        self.stream.send(report)
        eventually(lambda: not wait or applied() > before)
        return spec


@pytest.fixture
def fleet(router):
    with ExitStack() as cleanup:
        yield Fleet(router, cleanup)
    eventually(lambda: router.metric("kvrouterd_router_nodes") == 0)


def test_match_gives_each_nodes_prefix_by_tier(fleet):
    head, tail = fleet.node([3, 0, 2, 1, 9]), fleet.node(range(4, 9))
    head.report(tier=common_pb2.TIER_ENGINE, added=[0, 1, 20])
    match = fleet.match()
    assert match.fleet_pages == 10
    assert match.nodes == {
        head.address: NodePrefix(engine_pages=2, gpu_pages=0, host_pages=4, disk_pages=4, held_pages=6),
        tail.address: NodePrefix(engine_pages=0, gpu_pages=0, host_pages=0, disk_pages=0, held_pages=5),
    }
    head.report(removed=[2])
    assert fleet.match().fleet_pages == 2
    assert not fleet.client.match(fleet.model, HASHES, tenant="other").nodes


def test_a_page_counts_only_with_all_of_the_nodes_shards(fleet):
    node = fleet.node()
    node.report(shard=(0, 0, 2), added=range(8))
    assert not fleet.match().nodes
    node.report(shard=(0, 1, 2), added=range(5))
    node.report(shard=(1, 0, 1), added=[4])  # A window, which holds only a prefix's end.
    assert fleet.match().nodes[node.address].host_pages == 5


def holder(fleet, pages, tier=common_pb2.TIER_HOST, **identity):
    node = fleet.node()
    node.identity |= identity
    node.report(tier=tier, added=range(pages))
    return node


def event_holder(fleet, pages, **identity):
    """No part of a hash is cut off for an engine of an unknown kind."""
    return holder(fleet, pages, common_pb2.TIER_ENGINE, **{EVENT_HASH_FIELD: "other"}, **identity)


def test_a_name_matches_its_revisions_and_events_need_none(fleet):
    bare = holder(fleet, 1).address
    first = holder(fleet, 2, model=f"{fleet.model}@1").address
    second = holder(fleet, 3, model=f"{fleet.model}@12").address
    events = event_holder(fleet, 4).address
    second_events = event_holder(fleet, 5, model=f"{fleet.model}@12").address
    holder(fleet, 6, model=f"{fleet.model}x@1")
    holder(fleet, 7, domain="draft")
    assert set(fleet.match().nodes) == {bare, first, second, events, second_events}
    assert set(fleet.client.match(f"{fleet.model}@1", HASHES).nodes) == {first, events}


@pytest.mark.parametrize(
    ("served", "asked", "is_chosen"),
    [("", "@1", True), ("@1", "", True), ("@1", "@12", False), ("x", "", False)],
)
def test_an_engine_model_serves_with_or_without_its_revision(fleet, served, asked, is_chosen):
    node = fleet.node(engine_model=fleet.model + served)
    assert fleet.client.route(fleet.model + asked, HASHES).node == (node.address if is_chosen else None)


def test_page_tokens_limits_the_layouts(fleet):
    small = holder(fleet, 1, page_tokens="16").address
    holder(fleet, 2, page_tokens="32")
    holder(fleet, 3)
    events = event_holder(fleet, 4).address
    event_holder(fleet, 5, page_tokens="32")
    assert len(fleet.match().nodes) == 5
    assert set(fleet.client.match(fleet.model, HASHES, page_tokens=16).nodes) == {small, events}
    body = {"model": fleet.model, "hashes": [each.hex() for each in HASHES], "page_tokens": 16}
    assert set(post(fleet.router, "/v1/match", body)[1]["nodes"]) == {small, events}


def test_event_hashes_are_for_events_alone(fleet):
    stored, events = holder(fleet, 2).address, event_holder(fleet, 4).address
    others = join_hashes(new_hashes(len(HASHES)))
    assert [each.nodes for each in fleet.ask(event_hashes=others).prefixes] == [[stored]]
    answer = fleet.ask(hashes=others, event_hashes=join_hashes(HASHES))
    assert [(each.nodes, each.engine_pages) for each in answer.prefixes] == [([events], 4)]
    with pytest.raises(grpc.RpcError, match="as many as its hashes"):
        fleet.ask(event_hashes=join_hashes(HASHES[1:]))


def test_each_engine_of_a_node_has_its_own_prefix(fleet):
    several, single = fleet.node(), fleet.node()
    for number, pages in enumerate(([0, 1], [2, 3, 4, 5], [0, 1, 2])):
        several.report(shard=(number, 0, 1), tier=common_pb2.TIER_ENGINE, added=pages)
    single.report(tier=common_pb2.TIER_ENGINE, added=[0, 1])
    found = {(node, each.number, each.pages) for each in fleet.ask().engine_prefixes for node in each.nodes}
    assert found == {(several.address, 0, 2), (several.address, 2, 3), (single.address, 0, 2)}
    assert fleet.match().nodes[several.address].engine_pages == 3
    route = fleet.route()
    assert (route.node, route.cached_pages) == (several.address, 3)


@pytest.mark.parametrize("page_tokens", [0, 128])
def test_route_weighs_tokens_and_not_pages(fleet, page_tokens):
    warm, cold = holder(fleet, 40, page_tokens="128"), fleet.node()
    warm.report(load=4)
    assert fleet.route(page_tokens=page_tokens).node == warm.address
    warm.report(load=6)
    assert fleet.route(page_tokens=page_tokens).node == cold.address


def test_a_node_whose_engines_are_down_is_only_a_source(fleet):
    warm, cold = fleet.node(range(40)), fleet.node()
    warm.engines_are_down = True
    warm.report()
    route = fleet.route()
    assert (route.node, route.prefix_pages) == (cold.address, 40)
    assert fleet.route(candidates=[warm.address]).node is None
    warm.engines_are_down = False
    warm.report()
    assert fleet.route().node == warm.address


def test_more_than_64_nodes(fleet):
    nodes = [fleet.node(range(1 + number % 3), wait=False) for number in range(70)]
    eventually(lambda: sum(each.host_pages for each in fleet.match().nodes.values()) == 139)
    intervals_ms = [node.accepted.report_interval_ms for node in nodes]
    assert intervals_ms[0] <= 5 and intervals_ms[-1] == 30
    lengths = fleet.match().nodes
    assert [lengths[node.address].host_pages for node in nodes] == [1 + number % 3 for number in range(70)]


def test_an_engines_pages_are_never_a_source(fleet):
    busy, idle = fleet.node(), fleet.node()
    spec = busy.report(tier=common_pb2.TIER_ENGINE, added=range(40))
    route = fleet.route()
    assert (route.node, route.cached_pages, route.hint) == (busy.address, 40, None)
    route = fleet.route(candidates=[idle.address])
    assert (route.prefix_pages, route.hint) == (0, None)
    with Stream(fleet.router.listen, router_pb2_grpc.RouterServiceStub, "Locate") as stream:
        stream.send(router_pb2.LocateRequest(queries=[{"keys": pack(spec.router_keys(HASHES))}]))
        assert not stream.receive().answers[0].holdings


def test_route_counts_pages_past_a_hole_and_hints_at_the_rest(fleet):
    first, rest = fleet.node(range(3)), fleet.node(range(2, 30), engine_url="http://127.0.0.1:9")
    route = fleet.route(candidates=[first.address, rest.address])
    assert (route.node, route.engine_url) == (rest.address, "http://127.0.0.1:9")
    assert (route.prefix_pages, route.cached_pages) == (30, 28)
    (action,) = route.hint["actions"]
    assert (route.hint["protocol_version"], action["action_type"], action["action_version"]) == (
        "0.1",
        "kv.fetch",
        "1.0",
    )
    assert action["payload"] == {
        "source_control_endpoint": f"tcp://{first.address}",
        "block_hashes": [int.from_bytes(each[-8:], "big") for each in HASHES[:2]],
    }


def test_route_weighs_pages_against_load(fleet):
    warm, cold = fleet.node(range(20)), fleet.node()
    fleet.node(range(40), engine_model="another")
    warm.report(load=9)
    assert fleet.route().node == warm.address
    warm.report(load=11)
    assert fleet.route().node == cold.address
    assert fleet.route(candidates=["127.0.0.1:65000"]).node is None


def test_unreported_load_does_not_herd(fleet):
    nodes = [fleet.node([0]) for _ in range(3)]
    assert Counter(fleet.route().node for _ in range(9)) == {node.address: 3 for node in nodes}


def test_reported_load_counts_however_many_requests_were_routed(fleet):
    nodes = [fleet.node() for _ in "ab"]
    for _ in range(60):
        fleet.route()
    for node, load in zip(nodes, (12, 1), strict=True):
        node.report(load=load)
    assert {fleet.route().node for _ in range(8)} == {nodes[1].address}


def test_sources_are_near_but_a_hot_prefix_spreads(fleet):
    reader = fleet.node(host="h1", zone="z1")
    owners = [
        fleet.node(range(40), host=host, zone=zone)
        for host, zone in (("h3", "z2"), ("h2", "z1"), ("h1", "z1"))
    ]
    routes = [fleet.route(candidates=[reader.address]) for _ in range(30)]
    sources = [route.hint["actions"][0]["payload"]["source_control_endpoint"] for route in routes]
    far, zone, host = (sources.count(f"tcp://{owner.address}") for owner in owners)
    assert sources[0] == f"tcp://{owners[2].address}"
    assert 0 < far < zone < host < 20


def test_a_gap_forgets_the_node_once(fleet):
    node, resets = (
        fleet.node([0]),
        fleet.router.metric("kvrouterd_router_inventory_resets_total", reason="stale"),
    )
    for sequence in (3, 2):
        node.stream.send(router_pb2.InventoryRequest(sequence=sequence))
    with pytest.raises(grpc.RpcError, match="expected sequence 2, got 3"):
        node.stream.receive()
    eventually(lambda: not fleet.match().nodes)
    assert fleet.router.metric("kvrouterd_router_inventory_resets_total", reason="stale") == resets + 1


def test_a_restart_at_the_same_address_replaces_the_old_run(fleet):
    old = fleet.node(range(5))
    fleet.node([0], address=old.address)
    old.stream.send(router_pb2.InventoryRequest(sequence=2))
    with pytest.raises(grpc.RpcError, match="replaced"):
        old.stream.receive()
    assert fleet.match().nodes == {
        old.address: NodePrefix(engine_pages=0, gpu_pages=0, host_pages=1, disk_pages=1, held_pages=1)
    }


def test_a_shared_index_answers_while_a_node_sends_its_snapshot_again(fleet, servers):
    old = fleet.node(range(5), incarnation=7)
    new = Node(fleet, address=old.address, engine_model=fleet.model, incarnation=7)
    new.report(added=[0], more=True)
    assert fleet.match().fleet_pages == (5 if servers else 1)
    new.report(added=[1])
    assert fleet.match().fleet_pages == 2


def test_a_node_that_leaves_is_swept(fleet, servers):
    def pages():
        return stored_pages(servers) if servers else fleet.router.metric("kvrouterd_router_pages")

    stays, leaves = fleet.node(range(10)), fleet.node(range(5, 40))
    leaves.stream.__exit__()
    eventually(lambda: list(fleet.match().nodes) == [stays.address])
    eventually(lambda: pages() == 10)
    assert fleet.match().fleet_pages == 10


def post(router, path, body):
    request = urllib.request.Request(
        f"http://{router.http}{path}", body if isinstance(body, bytes) else json.dumps(body).encode()
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_http_gives_the_same_answers_and_names_bad_input(fleet):
    fleet.node(range(7))
    body = {"model": fleet.model, "hashes": [each.hex() for each in HASHES]}
    assert post(fleet.router, "/v1/match", body) == (200, asdict(fleet.match()))
    assert post(fleet.router, "/v1/route", body) == (200, asdict(fleet.route()))
    for bad, cause in (
        (b"{", "Expecting"),
        ([], "must be an object"),
        (body | {"tennant": ""}, "must be an object"),
        (body | {"hashes": [1]}, "hexadecimal"),
        (body | {"hashes": ["00"]}, "8 to 32 bytes"),
        (body | {"page_tokens": -1}, "page_tokens must be"),
        (body | {"page_tokens": 2**32}, "page_tokens must be"),
        (body | {"model": 3}, "model must be a string"),
        (body | {"candidates": "x"}, "list of node addresses"),
    ):
        status, reply = post(fleet.router, "/v1/route", bad)
        assert status == 400 and cause in reply["error"]
