"""Two `vllm serve` processes with a real model, each on its own node."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd.cli.main import DEMO_MODEL
from kvrouterd_client import page_hashes
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from tests.engines.vllm_support import (
    PAGE_TOKENS,
    Server,
    connector,
    download,
    new_prompt,
    restart,
    rise_of,
    share,
    start_nodes,
    wait_for_router,
)
from tests.support import claimed, eventually, frozen, kill, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PAGE_BYTES = PAGE_TOKENS * 46_080


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("fleet"), download(DEMO_MODEL)
    revision = folder / "revision"
    revision.write_text("first\n")
    options = {"revision_file": str(revision), "load_timeout": 20, "lookup_timeout": 5}
    with Cluster(512 << 20) as cluster:
        a, b = start_nodes(cluster, 2)
        kill(b)
        with (
            Server(folder, model, connector(a, **options)) as first,
            Server(folder, model, connector(b, **options), in_process=True) as second,
        ):
            first.wait_ready()
            prompt = new_prompt(70)
            without_node = second.wait_ready().complete(prompt), first.complete(prompt)
            yield SimpleNamespace(
                a=a, b=b, first=first, second=second, revision=revision, without_node=without_node
            )


@pytest.fixture
def pair(started):
    for node in (started.a, started.b):
        if node.process.poll() is not None:
            restart(node)
    for server in (started.first, started.second):
        stored = rise_of(server.ended, "store")
        eventually(lambda server=server, stored=stored: server.complete(new_prompt(33), 1) and stored())
        server.forget()
    yield started
    # No block of an engine stays pinned, and no page of a node stays claimed.
    started.first.forget()
    started.second.forget()
    eventually(
        lambda: not any(claimed(node) for node in (started.a, started.b) if node.process.poll() is None)
    )


def is_loading(server):
    return server.metric("vllm:num_requests_waiting") and server.metric("vllm:kv_cache_usage_perc")


def test_an_engine_starts_and_serves_while_its_node_is_down(started):
    assert started.without_node[0].is_like(started.without_node[1])
    assert "kv_load_failure_policy" not in started.second.log.replace("kv_load_failure_policy=", "")


@pytest.mark.parametrize("tokens", [330, 128])
def test_the_second_engine_reuses_every_full_page(pair, tokens):
    prompt, pages = new_prompt(tokens), tokens // PAGE_TOKENS
    sent, received = rise_of(moved, pair.a, "source_write"), rise_of(moved, pair.b, "remote_deliver")
    loaded = rise_of(pair.second.pages, "load")
    expected = share(pair.first, pair.a, prompt)
    answer = pair.second.complete(prompt)
    assert answer.is_like(expected)
    assert answer.cached_tokens == min(pages * PAGE_TOKENS, tokens - 1)
    assert sent() == received() == pages * PAGE_BYTES
    eventually(lambda: loaded() == pages)
    for node in (pair.a, pair.b):
        kernels = {
            labels["kernel"] for labels, clients in node.samples("kvrouterd_client_kernels") if clients
        }
        assert kernels == {INSTRUCTION_SETS[0]}


def test_altered_kv_changes_the_output(pair):
    prompt = new_prompt(100)
    expected = pair.first.complete(prompt)
    # The first engine stores the prompt again, from its own cache, after that has been zeroed.
    restart(pair.a)
    pair.first.post("/collective_rpc", {"method": "zero_kv"})
    eventually(lambda: pair.first.complete(prompt, 1) and moved(pair.a, "store") == 3 * PAGE_BYTES)
    wait_for_router(pair.a)
    received = rise_of(moved, pair.b, "remote_deliver")
    assert pair.second.complete(prompt).tokens != expected.tokens
    assert received() == 3 * PAGE_BYTES


def test_only_the_pages_that_the_engine_lacks_are_loaded(pair):
    prompt = new_prompt(170)
    pair.second.complete(prompt[:70], 1)
    wait_for_router(pair.b)
    expected, received = share(pair.first, pair.a, prompt), rise_of(moved, pair.b, "remote_deliver")
    assert pair.second.complete(prompt).is_like(expected)
    assert received() == 3 * PAGE_BYTES


def test_the_pages_of_an_answer_serve_the_next_turn(pair):
    prompt = new_prompt(60)
    prompt += share(pair.first, pair.a, prompt).tokens
    assert pair.second.complete(prompt).cached_tokens == 64


def test_a_damaged_page_is_recomputed_and_those_before_it_are_kept(pair):
    restart(pair.a)
    prompt = new_prompt(170)
    eventually(lambda: pair.first.complete(prompt, 1) and moved(pair.a, "store") == 5 * PAGE_BYTES)
    expected = share(pair.first, pair.a, prompt)
    with open(pair.a.folder / "host.pool", "r+b") as pool:
        end = len(pool.read().rstrip(b"\0"))
        pool.seek(end - 2 * PAGE_BYTES + PAGE_BYTES // 2)
        pool.write(b"damage")
    loaded, stored = rise_of(pair.second.pages, "load"), rise_of(moved, pair.b, "store")
    assert pair.second.complete(prompt).is_like(expected)
    eventually(lambda: loaded() == 3 and stored() >= PAGE_BYTES)


@pytest.mark.parametrize("victim", ["source", "local"])
@pytest.mark.parametrize("when", ["before", "during"])
def test_killing_a_node_around_a_request_changes_nothing(pair, victim, when):
    prompt, node = new_prompt(100), pair.a if victim == "source" else pair.b
    expected, loaded = share(pair.first, pair.a, prompt), rise_of(pair.second.pages, "load")
    failed = rise_of(pair.second.ended, "load", "unavailable")
    if when == "before":
        kill(node)
        assert pair.second.complete(prompt).is_like(expected)
    else:
        with ThreadPoolExecutor() as threads, frozen(pair.a.process):
            answer = threads.submit(pair.second.complete, prompt)
            eventually(lambda: is_loading(pair.second))
            kill(node)
            assert answer.result().is_like(expected)
        eventually(lambda: failed() == 1)
    assert loaded() == 0


def test_an_abort_during_a_load_frees_its_blocks(pair):
    prompt, cancelled = new_prompt(100), rise_of(pair.second.ended, "load", "cancelled")
    expected = share(pair.first, pair.a, prompt)
    with frozen(pair.a.process):
        connection = http.client.HTTPConnection(pair.second.http)
        body = json.dumps(pair.second.body(prompt, 8))
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        eventually(lambda: is_loading(pair.second))
        connection.close()
        pair.second.forget()
    assert pair.second.complete(prompt).is_like(expected)
    eventually(lambda: cancelled() == 1)


@pytest.mark.parametrize(("tokens", "held_pages"), [(20, 0), (110, 0), (110, 2)])
def test_prefill_and_decode(pair, tokens, held_pages):
    prompt = new_prompt(tokens)
    expected = pair.first.compute(prompt)
    if held_pages:
        pair.second.complete(prompt[: held_pages * PAGE_TOKENS + 1], 1)
    params, taken = pair.first.prefill(prompt), rise_of(pair.second.ended, "take")
    received = rise_of(moved, pair.b, "remote_deliver")
    assert pair.second.complete(prompt, kv_transfer_params=params).is_like(expected)
    assert received() // PAGE_BYTES == tokens // PAGE_TOKENS + 1 - held_pages
    eventually(lambda: taken() == 1)


def test_decode_survives_the_loss_of_the_prefill_node(pair):
    prompt = new_prompt(50)
    expected, params = pair.first.compute(prompt), pair.first.prefill(prompt)
    pair.first.forget()
    wait_for_router(pair.a)
    with ThreadPoolExecutor() as threads, frozen(pair.a.process):
        answer = threads.submit(pair.second.complete, prompt, kv_transfer_params=params)
        eventually(lambda: is_loading(pair.second))
        kill(pair.a)
        assert answer.result().is_like(expected)


def test_the_handoff_of_another_prompt_is_refused(pair):
    prompt, refused = new_prompt(20), rise_of(pair.second.ended, "take", "invalid")
    params = pair.first.prefill([*prompt[:10], 99, *prompt[11:]])
    assert pair.second.complete(prompt, kv_transfer_params=params).is_like(pair.first.compute(prompt))
    eventually(lambda: refused() == 1)
    restart(pair.a)  # Nobody will take the offer.


def test_a_stale_or_malformed_hint_falls_back_to_the_router(pair):
    others = [int.from_bytes(each[-8:]) for each in page_hashes(range(4), 1)]
    stale = {"source_control_endpoint": f"tcp://{pair.a.listen}", "block_hashes": others}
    for outcome, hint in (("stale", stale), ("malformed", {"actions": 7})):
        prompt, received = new_prompt(40), rise_of(moved, pair.b, "remote_deliver")
        counted = rise_of(pair.b.metric, "kvrouterd_hints_total", outcome=outcome)
        expected = share(pair.first, pair.a, prompt)
        assert pair.second.complete(prompt, kv_transfer_params={"kv_hints": hint}).is_like(expected)
        assert counted() and received() == PAGE_BYTES


def test_new_weights_get_a_new_revision(pair):
    def reset(server):
        assert server.post("/reset_prefix_cache?reset_external=true")["success"]

    old, new = new_prompt(40), new_prompt(40)
    share(pair.first, pair.a, old)
    reset(pair.first)
    reset(pair.second)
    pair.revision.write_text("second")
    share(pair.first, pair.a, new)
    assert pair.second.complete(old).cached_tokens == 0
    assert pair.second.complete(new).cached_tokens == PAGE_TOKENS
