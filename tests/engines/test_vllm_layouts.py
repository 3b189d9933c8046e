"""Ranks, layer-wise transfers, preemption and hybrid models, in real vLLM with tiny random models."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd_client._protocol.pool_file import HEADER_BYTES
from tests.engines.vllm_support import (
    Server,
    connector,
    new_prompt,
    restart,
    rise_of,
    share,
    start_nodes,
    tiny_model,
)
from tests.support import eventually, frozen, kill, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PAGE_BYTES = 32 * 4 * 2 * 2 * 64 * 4
PATIENT = {"lookup_timeout": 5, "load_timeout": 20}
HYBRIDS = {
    "window": {
        "kind": "llama",
        "sliding_window": 48,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "state": {
        "kind": "lfm2",
        "layer_types": ["conv", "full_attention"] * 2,
        "block_auto_adjust_ff_dim": False,
        "conv_dim": 256,
        "block_dim": 256,
    },
}


@pytest.fixture(scope="module")
def nodes():
    with Cluster(512 << 20) as cluster:
        yield start_nodes(cluster, 2)


class TestRanksAndLayers:
    """One engine has two tensor-parallel ranks. The other has a small cache, and works layer by layer."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, nodes, tmp_path_factory):
        folder, (a, b) = tmp_path_factory.mktemp("ranks"), nodes
        model, small = (
            tiny_model(folder, "llama"),
            ("--max-model-len", "512", "--num-gpu-blocks-override", "24"),
        )
        with (
            Server(folder, model, connector(a, "fail", **PATIENT), "--tensor-parallel-size", "2") as ranks,
            Server(
                folder, model, connector(b, layerwise=True, **PATIENT), *small, in_process=True
            ) as layerwise,
        ):
            yield SimpleNamespace(a=a, b=b, ranks=ranks.wait_ready(), layerwise=layerwise.wait_ready())

    def test_a_policy_of_fail_draws_a_warning(self, pair):
        assert 'set "kv_load_failure_policy": "recompute"' in pair.ranks.log

    def test_pages_of_two_ranks_load_into_one_and_back(self, pair):
        for source, owner, reader in (
            (pair.ranks, pair.a, pair.layerwise),
            (pair.layerwise, pair.b, pair.ranks),
        ):
            prompt, sent = new_prompt(170), rise_of(moved, owner, "source_write")
            expected = share(source, owner, prompt)
            answer = reader.complete(prompt)
            assert answer.is_like(expected)
            assert answer.cached_tokens == 160
            assert sent() >= 5 * PAGE_BYTES

    def test_two_ranks_prefill_for_one_and_back(self, pair):
        for source, reader in ((pair.ranks, pair.layerwise), (pair.layerwise, pair.ranks)):
            prompt, taken = new_prompt(110), rise_of(reader.ended, "take")
            answer = reader.complete(prompt, kv_transfer_params=source.prefill(prompt))
            assert answer.is_like(source.compute(prompt))
            eventually(taken)

    def test_preempted_requests_resume_from_their_saved_pages(self, pair):
        prompts, server = [new_prompt(200) for _ in range(3)], pair.layerwise
        expected = [server.compute(prompt, 120) for prompt in prompts]
        preempted, loaded = (
            rise_of(server.metric, "vllm:num_preemptions_total"),
            rise_of(server.pages, "load"),
        )
        with ThreadPoolExecutor(3) as threads:
            answers = list(threads.map(lambda prompt: server.complete(prompt, 120), prompts))
        assert all(answer.is_like(other) for answer, other in zip(answers, expected, strict=True))
        eventually(lambda: preempted() and loaded())
        server.forget()

    def test_a_layerwise_load_that_fails_leaves_no_wrong_page(self, pair):
        prompt, failed = new_prompt(170), rise_of(pair.layerwise.ended, "load", "unavailable")
        expected = share(pair.ranks, pair.a, prompt)
        with frozen(pair.a.process):
            assert pair.layerwise.complete(prompt).is_like(expected)
            kill(pair.a)
        restart(pair.a)
        eventually(lambda: failed() == 1)
        pair.layerwise.forget()
        answer = pair.layerwise.complete(prompt)
        assert answer.is_like(expected)
        assert answer.cached_tokens == 160


def test_pipeline_stages_each_keep_their_layers(nodes, tmp_path):
    flags, prompt = ("--pipeline-parallel-size", "2"), new_prompt(170)
    with Server(tmp_path, tiny_model(tmp_path, "llama"), connector(nodes[0], **PATIENT), *flags) as server:
        loaded = rise_of(moved, nodes[0], "local_deliver")
        server.wait_ready().post("/collective_rpc", {"method": "prepare_pipeline"})
        expected = share(server, nodes[0], prompt)
        assert server.complete(prompt).is_like(expected)
        assert loaded() == 5 * PAGE_BYTES


class TestHybrids:
    @pytest.fixture(scope="class", params=HYBRIDS)
    @classmethod
    def server(cls, request, nodes, tmp_path_factory):
        folder = tmp_path_factory.mktemp(request.param)
        flags = "--enable-prefix-caching", "--max-num-batched-tokens", "128", "--max-num-seqs", "4"
        model, config = tiny_model(folder, **HYBRIDS[request.param]), connector(nodes[0], **PATIENT)
        with Server(folder, model, config, *flags, in_process=True) as server:
            server.kind = request.param
            yield server.wait_ready()

    def test_a_hit_loads_only_what_each_group_needs(self, server, nodes):
        prompt, loaded = new_prompt(330), rise_of(server.pages, "load")
        expected = share(server, nodes[0], prompt)
        answer = server.complete(prompt)
        assert answer.is_like(expected)
        assert answer.cached_tokens == 320
        eventually(lambda: loaded() == 10 + {"window": 2, "state": 1}[server.kind])

    def test_a_prompt_that_shares_only_its_start(self, server, nodes):
        prompt = new_prompt(330)
        share(server, nodes[0], prompt)
        other = prompt[:200] + new_prompt(30)
        answer = server.complete(other)
        assert answer.is_like(server.compute(other))
        # vLLM keeps a state only at the end of a prompt.
        assert answer.cached_tokens == {"window": 192, "state": 0}[server.kind]

    def test_prefill_and_decode(self, server):
        # The window of the last token begins a page before that of the next.
        prompt, taken = new_prompt(175), rise_of(server.pages, "take")
        params = server.prefill(prompt)
        server.forget()
        answer = server.complete(prompt, kv_transfer_params=params)
        assert answer.is_like(server.compute(prompt))
        eventually(lambda: taken() == {"window": 6 + 3, "state": 5 + 1}[server.kind])

    def test_a_failed_load_starts_the_request_over(self, server, nodes):
        prompt, failed = new_prompt(100), rise_of(server.ended, "load", "corrupt")
        expected = share(server, nodes[0], prompt)
        with open(nodes[0].folder / "host.pool", "r+b") as pool:
            end = len(pool.read().rstrip(b"\0"))
            pool.seek(HEADER_BYTES)
            pool.write(bytes(end - HEADER_BYTES))
        assert server.complete(prompt).is_like(expected)
        eventually(failed)
