"""What engines tell their nodes, and routes that follow from it. Publishers use the engines' formats."""

from itertools import count

import msgpack
import pytest
import zmq
from transformers import AutoTokenizer

from examples.gateway import choose
from kvrouterd.cli.cluster import free_address
from kvrouterd.cli.main import DEMO_MODEL
from kvrouterd_client import RouterClient, page_hashes
from tests.support import MIB, Engine, eventually, kill, moved, new_hashes, summary


def vllm_event(kind, hashes, medium="GPU"):
    return {
        "type": kind,
        "block_hashes": [int.from_bytes(each[-8:], "big") for each in hashes],
        "medium": medium,
    }


def vllm_event_with_full_hashes(kind, hashes, medium="GPU"):
    return {"type": kind, "block_hashes": hashes, "medium": medium}


def sglang_event(kind, hashes, medium="GPU"):
    numbers = [int.from_bytes(each[:8], "big", signed=True) for each in hashes]
    return [kind, numbers, None, [], 16, None, medium] if kind == "BlockStored" else [kind, numbers, medium]


@pytest.mark.parametrize(
    ("engine", "event", "node_binds"),
    [
        ("vllm", vllm_event, True),
        ("vllm", vllm_event_with_full_hashes, False),
        ("sglang", sglang_event, False),
    ],
)
def test_engine_events(connect, cluster, engine, event, node_binds):
    router, endpoint, hashes, sequence = cluster.router(), f"tcp://{free_address()}", new_hashes(8), count()
    flags = ["--engine", engine, "--engine-model", "test", "--engine-events", endpoint]
    node = cluster.node(MIB, router, *flags, *["--engine-events-bind"] * node_binds)
    cluster.wait_ready()
    with (
        zmq.Context() as context,
        context.socket(zmq.XPUB) as publisher,
        RouterClient(router.listen) as client,
    ):
        publisher.linger, publisher.rcvtimeo = 0, 20_000
        (publisher.connect if node_binds else publisher.bind)(endpoint)
        publisher.recv()  # The node's subscription.

        def engine_pages():
            try:
                return sum(each.engine_pages for each in client.match("test", hashes).nodes.values())
            except ConnectionError:
                return None

        def publish(*events, expect, payload=None):
            payload = payload or msgpack.packb([0.0, events, 0])
            publisher.send_multipart([b"topic", next(sequence).to_bytes(8, "big"), payload])
            eventually(lambda: engine_pages() == expect)

        publish(event("BlockStored", hashes[:6]), event("BlockStored", hashes[6:], "CPU"), expect=6)
        assert client.match("test", hashes).fleet_pages == 0
        assert summary(Engine(connect(node), 8).cache.lookup(hashes)) == (0, "miss")
        publish(event("BlockRemoved", hashes[4:]), expect=4)
        if node_binds:  # A snapshot is the same for every format, and a restart is slow.
            kill(router)
            router.start()
            eventually(lambda: engine_pages() == 4)
        publish(event("AllBlocksCleared", []), event("BlockStored", hashes[:3]), expect=3)
        next(sequence)  # A lost batch might have removed anything.
        publish(event("BlockStored", hashes[:1]), expect=1)
        publish(payload=b"\xc1", expect=0)
        assert node.metric("kvrouterd_engine_event_errors_total") == 2
        publish(event("BlockStored", hashes), expect=8)
        publisher.close()
        eventually(lambda: engine_pages() == 0)


def test_reported_load_and_labels_steer_requests_and_loads(connect, cluster):
    router = cluster.router("--weight-load", "1")
    far, near, node = (cluster.node(MIB, router, "--zone-label", zone) for zone in "xyy")
    cluster.wait_ready()
    client, hashes = connect(near), new_hashes(8)
    for owner, pages in ((connect(far), 7), (client, 8)):
        assert summary(Engine(owner, 8).store(hashes[:pages])) == (pages, "ok")
    with RouterClient(router.listen) as gateway:
        eventually(lambda: len(gateway.match("test", hashes).nodes) == 2)
        reader = Engine(connect(node), 8)
        for _ in range(10):
            assert summary(reader.load(hashes[:7], keep=False)) == (7, "ok")
        assert moved(far, "source_write") == 0
        assert gateway.route("test", hashes).node == near.listen
        client.report_load(1_000_000)
        choices = [far.listen, near.listen]
        eventually(
            lambda: all(
                gateway.route("test", hashes, candidates=choices).node == far.listen for _ in range(20)
            )
        )
        client.close()
        eventually(lambda: gateway.route("test", hashes, candidates=choices).node == near.listen)


def test_the_example_names_the_engine_that_has_a_prompt(connect, cluster):
    router, urls = cluster.router(), ["http://127.0.0.1:1", "http://127.0.0.1:2"]
    nodes = [cluster.node(MIB, router, "--engine-url", url) for url in urls]
    cluster.wait_ready()
    tokenizer, prompts = (
        AutoTokenizer.from_pretrained(DEMO_MODEL),
        ["A long document. " * 100, "Another. " * 200],
    )
    for node, prompt in zip(nodes, prompts, strict=True):
        Engine(connect(node), 40, 64, model=f"{DEMO_MODEL}@1").store(
            page_hashes(tokenizer.encode(prompt), 16)
        ).result()
    eventually(lambda: router.metric("kvrouterd_router_pages") >= 50)
    routes = [choose(router.listen, DEMO_MODEL, prompt, 16) for prompt in prompts]
    assert [(route.engine_url, route.cached_pages) for route in routes] == [(url, 25) for url in urls]
