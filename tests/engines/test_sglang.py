"""Two real SGLang servers on two nodes, through each connector and in each version."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd.cli.main import DEMO_MODEL
from kvrouterd.serving.hints import write_hint
from kvrouterd.serving.recipes import prompt_hashes
from tests.engines.reports import report_of
from tests.engines.sglang_servers import (
    PAGE_TOKENS,
    VERSIONS,
    Server,
    hicache_flags,
    linker_flags,
    new_prompt,
)
from tests.support import MIB, claimed, eventually, kill, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PAGE_BYTES = PAGE_TOKENS * 46_080
FLAGS = {
    "hicache": hicache_flags,
    "linker": linker_flags,
    "layerwise": lambda node: linker_flags(node, {"layerwise": True}),
    "prefetch": lambda node: linker_flags(
        node, load_mode="prefetch", prefetch_async_lookup=True, prefetch_policy="wait_complete"
    ),
}
PAIRS = [f"{kind}-{version}" for version in VERSIONS for kind in ("hicache", "linker")]
PAIRS += ["prefetch-1.0.1", "layerwise-1.0.1"]


@pytest.fixture(scope="module", params=PAIRS)
def pair(request, tmp_path_factory):
    """`reader` starts, and serves a request, before its node does."""
    kind, version = request.param.split("-")
    folder = tmp_path_factory.mktemp("sglang")
    with Cluster(512 * MIB) as cluster, ExitStack() as servers:
        router = cluster.router()
        a, b = cluster.node(256 * MIB, router), cluster.node(256 * MIB, router)
        cluster.wait_ready()
        b.stop()
        writer = servers.enter_context(Server(version, folder / "writer", FLAGS[kind](a)))
        reader = servers.enter_context(Server(version, folder / "reader", FLAGS[kind](b)))
        writer.wait_ready()
        reader.wait_ready()
        without_node = reader.generate(new_prompt("without node"))
        pair = SimpleNamespace(**locals())
        revive(pair, b)
        yield pair
        for server in (writer, reader):
            server.check_log()


def revive(pair, node):
    """Starts a node again, and waits until its engine has found it."""
    node.start()
    node.wait_ready()
    server = pair.writer if node is pair.a else pair.reader
    seeds = iter(range(1000))

    def stores():
        server.generate(new_prompt(f"{node.process.pid} {next(seeds)}")[:80], {"max_new_tokens": 1})
        server.forget()
        return moved(node, "store")

    eventually(stores, timeout_s=120)


def publish(pair, prompt, **fields):
    """The writer's answer from a cold cache, once the router knows of its pages."""
    before = pair.router.metric("kvrouterd_router_pages")
    answer = pair.writer.generate(prompt, **fields)
    assert answer["meta_info"]["cached_tokens"] == 0
    pair.writer.forget()
    eventually(lambda: pair.router.metric("kvrouterd_router_pages") - before >= full_pages(answer))
    return answer


def full_pages(answer):
    """The last token is always computed."""
    return (answer["meta_info"]["prompt_tokens"] - 1) // PAGE_TOKENS


def read(pair, prompt, **fields):
    """The reader's answer, and the pages that the writer's node sent for it."""
    before = moved(pair.a, "source_write")
    answer = pair.reader.generate(prompt, **fields)
    pair.reader.forget()
    eventually(lambda: claimed(pair.a) == claimed(pair.b) == 0)
    return answer, (moved(pair.a, "source_write") - before) / PAGE_BYTES


def test_the_second_engine_reuses_every_full_page(pair):
    prompt = new_prompt("shared")
    cold = publish(pair, prompt)
    before = moved(pair.b, "remote_deliver")
    warm, sent_pages = read(pair, prompt)
    assert (warm["text"], warm["output_ids"]) == (cold["text"], cold["output_ids"])
    assert warm["scores"] == pytest.approx(cold["scores"], abs=1e-3)
    assert sent_pages == full_pages(cold) >= 8
    assert moved(pair.b, "remote_deliver") - before == sent_pages * PAGE_BYTES
    assert warm["meta_info"]["cached_tokens"] == sent_pages * PAGE_TOKENS


def test_altered_kv_changes_the_answer(pair):
    prompt, sampling = new_prompt("altered"), {"max_new_tokens": 12}
    pair.writer.alter_kv_if.touch()
    try:
        cold = publish(pair, prompt, sampling=sampling)
    finally:
        pair.writer.alter_kv_if.unlink()
    altered, sent_pages = read(pair, prompt, sampling=sampling)
    assert sent_pages == full_pages(cold)
    assert altered["output_ids"] != cold["output_ids"]


def test_a_salt_keeps_pages_apart(pair):
    prompt = new_prompt("salted")
    cold = publish(pair, prompt, cache_salt="ours")
    assert read(pair, prompt, cache_salt="theirs")[1] == 0
    assert read(pair, prompt, cache_salt="ours")[1] == full_pages(cold)


def test_an_engine_that_starts_before_its_node_serves(pair):
    assert pair.writer.generate(new_prompt("without node"))["text"] == pair.without_node["text"]
    pair.writer.forget()


@pytest.mark.parametrize("victim", ["a", "b"], ids=["source", "local"])
def test_a_dead_node_costs_only_the_hit(pair, victim):
    prompt, node = new_prompt(f"dead {victim}"), getattr(pair, victim)
    cold = publish(pair, prompt)
    kill(node)
    try:
        answer = pair.reader.generate(prompt)
    finally:
        revive(pair, node)
    assert (answer["text"], answer["meta_info"]["cached_tokens"]) == (cold["text"], 0)


def test_a_request_whose_node_dies_between_lookup_and_copy_is_recomputed(pair):
    if pair.kind == "layerwise":
        pytest.skip("SGLang aborts a request whose layer-wise load fails")
    prompt = new_prompt("dies in a load")
    cold = publish(pair, prompt)
    with ThreadPoolExecutor(1) as threads:
        with pair.reader.held_load(lambda: threads.submit(pair.reader.generate, prompt)) as request:
            kill(pair.b)
        try:
            answer = request.result()
            # What the engine has kept of that request is right too.
            again = pair.reader.generate(prompt)
        finally:
            revive(pair, pair.b)
    assert (answer["output_ids"], answer["meta_info"]["cached_tokens"]) == (cold["output_ids"], 0)
    assert answer["scores"] == pytest.approx(cold["scores"], abs=1e-5)
    assert again["output_ids"] == cold["output_ids"]


def hint_for(source, hashes):
    """As Dynamo writes it: the first 8 bytes of each hash, signed."""
    blocks = [int.from_bytes(each[:8], "big", signed=True) for each in hashes]
    payload = {"source_control_endpoint": source, "block_hashes": blocks}
    action = {"action_id": "1", "action_type": "kv.fetch", "action_version": "1.0", "payload": payload}
    return {"protocol_version": "0.1", "message_id": "1", "actions": [action]}


def check_hint(pair, tokens, outcome, is_passed, salt=None, **fields):
    cold = publish(pair, tokens, cache_salt=salt)
    before = pair.b.metric("kvrouterd_hints_total", outcome=outcome)
    queries = pair.router.metric("kvrouterd_router_query_seconds_count")
    warm, sent_pages = read(pair, tokens, cache_salt=salt, **fields)
    assert (warm["output_ids"], sent_pages) == (cold["output_ids"], 4)
    assert (pair.b.metric("kvrouterd_hints_total", outcome=outcome) > before) == is_passed
    skipped_router = pair.router.metric("kvrouterd_router_query_seconds_count") == queries
    assert skipped_router == (is_passed and outcome == "followed")


def four_pages(seed):
    return random.Random(seed).choices(range(100, 40_000), k=4 * PAGE_TOKENS + 3)


@pytest.mark.parametrize("outcome", ["followed", "stale", "malformed"])
def test_a_hint_names_the_source_or_falls_back_to_the_router(pair, outcome):
    tokens = four_pages(outcome)
    source = {"followed": f"tcp://{pair.a.listen}", "stale": f"tcp://{pair.router.listen}", "malformed": 7}
    hint = hint_for(source[outcome], prompt_hashes(report_of(pair.a), tokens).pages)
    check_hint(pair, tokens, outcome, pair.version == "1.0.1", kv_hints=hint)


def test_a_salted_request_keeps_the_routers_hint(pair):
    tokens = four_pages("salted hint")
    hint = write_hint(pair.a.listen, prompt_hashes(report_of(pair.a), tokens, "pepper").pages)
    is_passed = (pair.kind, pair.version) != ("hicache", "0.5.23")
    sampling = {"custom_params": {"supernode_peer": hint}}
    check_hint(pair, tokens, "followed", is_passed, "pepper", sampling=sampling)


def test_a_salted_request_keeps_a_hint_that_names_its_events(pair):
    if (pair.kind, pair.version) != ("hicache", "1.0.1"):
        pytest.skip("SGLang gives the hashes of a request's events only to a HiCache backend, from 1.0")
    tokens = four_pages("salted events")
    hint = hint_for(f"tcp://{pair.a.listen}", prompt_hashes(report_of(pair.a), tokens, "pepper").events)
    check_hint(pair, tokens, "followed", True, "pepper", kv_hints=hint)


def test_new_weights_are_a_new_revision(pair):
    def reload(server, **fields):
        assert json.loads(server.call("/update_weights_from_disk", {"model_path": DEMO_MODEL, **fields}))[
            "success"
        ]

    old, new = new_prompt("old weights"), new_prompt("new weights")
    publish(pair, old)
    reload(pair.reader)
    assert read(pair, old)[1] == 0
    for server in (pair.writer, pair.reader):
        reload(server, weight_version="step-2")
    assert read(pair, old)[1] == 0
    assert full_pages(publish(pair, new)) == read(pair, new)[1]
