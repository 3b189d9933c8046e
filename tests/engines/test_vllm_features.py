"""What changes KV beyond the tokens, in real vLLM: each gets a hit from another node, like a cold run."""

import json
import random
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvrouterd.cli.cluster import Cluster
from tests.engines import vllm_models
from tests.engines.reports import write_adapter
from tests.engines.vllm_support import (
    Answer,
    Server,
    connector,
    new_prompt,
    rise_of,
    share,
    start_nodes,
    tiny_model,
    vllm_version,
    wait_for_router,
    with_extras,
    with_triton,
)
from tests.support import eventually, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PATIENT = {"lookup_timeout": 5, "load_timeout": 20}
PAGE_BYTES = 32 * 4 * 2 * 2 * 64 * 4


@contextmanager
def two_engines(folder, model, *flags, reader_flags=(), **options):
    """A source and a reader, each on a node of its own."""
    with Cluster(512 << 20) as cluster:
        a, b = start_nodes(cluster, 2)
        with (
            Server(folder, model, connector(a, **PATIENT), *flags, in_process=True, **options) as source,
            Server(
                folder,
                model,
                connector(b, **PATIENT),
                *flags,
                *reader_flags,
                in_process=not reader_flags,
                **options,
            ) as reader,
        ):
            yield SimpleNamespace(
                a=a, b=b, source=source.wait_ready(), reader=reader.wait_ready(), folder=folder
            )


def check_remote_hit(pair, ask, tokens, page_bytes=PAGE_BYTES, page_tokens=32):
    """`ask(server)` is cold at the source, and then a hit of `tokens` at the reader. Returns the answer."""
    cold, received = ask(pair.source), rise_of(moved, pair.b, "remote_deliver")
    assert cold.cached_tokens == 0
    pair.source.forget()
    wait_for_router(pair.a)
    hit = ask(pair.reader)
    assert hit.is_like(cold)
    assert hit.cached_tokens == tokens
    assert received() == tokens // page_tokens * page_bytes
    return hit


def check_variants(pair, prompt, variants):
    """Each is cold although the fleet has the pages of those before it."""
    return [
        check_remote_hit(pair, lambda server, fields=fields: server.complete(prompt, **fields), 96)
        for fields in variants
    ]


class TestRequests:
    """The reader has two data-parallel ranks."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("requests")
        adapters = [f"{name}={folder / name}" for name in ("one", "two")]
        write_adapter(folder / "one", 1)
        write_adapter(folder / "two", 2)
        flags = "--enable-lora", "--lora-modules", *adapters
        with two_engines(
            folder,
            tiny_model(folder, "llama"),
            *flags,
            reader_flags=("--data-parallel-size", "2", "--api-server-count", "1"),
            variables={"VLLM_CPU_SIM_MULTI_NUMA": "0"},  # Lets the ranks share a NUMA node.
        ) as pair:
            yield pair

    def test_an_adapter_gets_only_its_own_pages(self, pair):
        answers = check_variants(pair, new_prompt(100), [{}, {"model": "one"}, {"model": "two"}])
        assert len({tuple(answer.tokens) for answer in answers}) == 3

    def test_a_salt_gets_only_its_own_pages(self, pair):
        salts = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a", "model": "one"}]
        check_variants(pair, new_prompt(100), salts)

    @pytest.mark.parametrize("rank", [0, 1])
    def test_each_data_parallel_rank_loads_and_saves(self, pair, rank):
        prompt, other = new_prompt(100), new_prompt(100)
        loaded = rise_of(pair.reader.metric, "vllm:kvrouterd_pages_total", operation="load", engine=str(rank))
        check_remote_hit(
            pair, lambda server: server.complete(prompt, rank=rank * (server is pair.reader)), 96
        )
        eventually(lambda: loaded() == 3)
        cold = pair.reader.complete(other, rank=rank)
        eventually(lambda: not pair.reader.metric("vllm:kv_cache_usage_perc"))
        wait_for_router(pair.b)
        for hit in (pair.reader.complete(other, rank=1 - rank), pair.source.complete(other)):
            assert hit.is_like(cold)
            assert hit.cached_tokens == 96


class TestSpeculation:
    """Wrong draft KV would not change an answer, so these also compare the blocks with a cold run's."""

    @pytest.fixture(scope="class", params=["ngram", "draft_model", "eagle"])
    @classmethod
    def pair(cls, request, tmp_path_factory):
        folder, method = tmp_path_factory.mktemp(request.param), request.param
        model = tiny_model(folder, "llama")
        config = {"method": method, "num_speculative_tokens": 3}
        if method == "ngram":
            config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
        else:
            write = vllm_models.eagle_head if method == "eagle" else vllm_models.draft_model
            config["model"] = str(write(model, folder / "draft"))
        flags = "--speculative-config", json.dumps(config), "--num-gpu-blocks-override", "24"
        flags += "--max-model-len", "512", "--max-num-seqs", "2", "--max-num-batched-tokens", "512"
        with two_engines(folder, model, *flags, variables=with_triton()) as pair:
            pair.method = method
            # 0.33 computes a hit's last page again. 0.35 hashes each page with the next token.
            pair.dropped_tokens = 32 * (method == "eagle" and vllm_version() < (0, 35))
            yield pair

    def answer_and_blocks(self, pair, prompt, **fields):
        server, path = pair.reader, pair.folder / "kv.pt"
        server.forget()
        server.post("/collective_rpc", {"method": "zero_kv"})
        answer = server.complete(prompt, 4, **fields)
        server.post("/collective_rpc", {"method": "save_kv", "args": [str(path)]})
        blocks = torch.load(path)[1:]
        return answer, blocks[blocks.count_nonzero(1) > 0.999 * blocks.shape[1]]

    def check_like_cold(self, pair, prompt, **fields):
        """Returns the tokens of the hit."""
        hit, blocks = self.answer_and_blocks(pair, prompt, **fields)
        cold, cold_blocks = self.answer_and_blocks(pair, prompt, cache_salt=str(random.random()))
        assert hit.is_like(cold)
        assert len(blocks) == len(cold_blocks) == len(prompt) // 32
        assert torch.cdist(blocks, cold_blocks, p=torch.inf).min(1).values.max() < 1e-2
        return hit.cached_tokens

    def test_pages_that_were_written_among_rejected_tokens(self, pair):
        prompt, received = new_prompt(120), rise_of(moved, pair.b, "remote_deliver")
        drafted = rise_of(pair.source.metric, "vllm:spec_decode_num_draft_tokens_total")
        accepted = rise_of(pair.source.metric, "vllm:spec_decode_num_accepted_tokens_total")
        answer = pair.source.complete(prompt, 45)
        pair.source.forget()
        wait_for_router(pair.a)
        assert drafted() > accepted() >= (pair.method == "draft_model")
        assert self.check_like_cold(pair, prompt + answer.tokens) == 160 - pair.dropped_tokens
        assert received() >= 4 * PAGE_BYTES

    def test_a_prompt_that_differs_just_after_a_page(self, pair):
        prompt = new_prompt(100)
        share(pair.source, pair.a, prompt)
        other = [*prompt[:64], 7, *prompt[65:]]
        assert self.check_like_cold(pair, other) == (32 if pair.method == "eagle" else 64)

    def test_prefill_and_decode(self, pair):
        prompt, taken = new_prompt(100), rise_of(pair.reader.pages, "take")
        self.check_like_cold(pair, prompt, kv_transfer_params=pair.source.prefill(prompt))
        eventually(lambda: taken() == 4)

    def test_a_handoff_for_a_prompt_with_another_last_token(self, pair):
        prompt = new_prompt(97)
        ended = rise_of(pair.reader.ended, "take", "invalid" if pair.method == "eagle" else "ok")
        self.check_like_cold(pair, [*prompt[:-1], 7], kv_transfer_params=pair.source.prefill(prompt))
        eventually(lambda: ended() == 1)


def test_latent_attention(tmp_path):
    prompt, other = new_prompt(100), new_prompt(100)
    model = vllm_models.mla_model(tmp_path)
    # With vLLM's CPU kernel for rotary embeddings, even a cold answer of this model is wrong.
    flags = "--compilation-config", '{"custom_ops": ["all", "-rotary_embedding"]}'
    with two_engines(tmp_path, model, *flags) as pair:
        hit = check_remote_hit(pair, lambda server: server.complete(prompt), 96, 16 * 2 * 576 * 4, 16)
        logits = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([prompt])).logits
        assert hit.logprobs[0] == pytest.approx(logits[0, -1].log_softmax(0).max().item(), abs=1e-3)
        answer = pair.reader.complete(other, kv_transfer_params=pair.source.prefill(other))
        assert answer.is_like(pair.source.compute(other))
        eventually(lambda: pair.reader.pages("take") == 7)


def test_fp8_kv(tmp_path):
    # The prompt is fixed, since a sum in another order can round to another fp8 value.
    prompt = random.Random(0).choices(range(100, 500), k=100)
    flags = "--kv-cache-dtype", "fp8", "--worker-extension-cls", "fp8_attention.Fp8Extension"
    with two_engines(tmp_path, tiny_model(tmp_path, "llama"), *flags) as pair:
        check_remote_hit(pair, lambda server: server.complete(prompt), 96, PAGE_BYTES // 4)


def test_an_image_gets_only_its_own_pages(tmp_path):
    text = " ".join(f"w{token}" for token in new_prompt(40))

    def ask(server, seed, **fields):
        image = {"type": "image_url", "image_url": {"url": vllm_models.image_url(seed)}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": text}]}]
        body = server.body(None, 8, messages=messages, logprobs=True, **fields)
        del body["prompt"]
        response = server.post("/v1/chat/completions", body)
        choice, details = response["choices"][0], response["usage"].get("prompt_tokens_details") or {}
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        return Answer(choice["token_ids"], logprobs, details.get("cached_tokens", 0), None)

    flags = "--chat-template-content-format", "string", "--trust-request-mm-kwargs"
    with two_engines(
        tmp_path, vllm_models.image_model(tmp_path), *flags, takes_text=True, variables=with_extras()
    ) as pair:
        first = check_remote_hit(pair, lambda server: ask(server, 1), 96)
        second = check_remote_hit(pair, lambda server: ask(server, 2), 96)
        raw = check_remote_hit(
            pair, lambda server: ask(server, 1, mm_processor_kwargs={"do_normalize": False}), 96
        )
        assert not first.is_like(second)
        assert not first.is_like(raw)


def test_prompt_embeddings_get_only_their_own_pages(tmp_path):
    variants = [{"prompt_embeds": vllm_models.prompt_embeddings(100, seed)} for seed in (1, 2)]
    flags = "--enable-prompt-embeds", "--max-model-len", "256", "--max-num-seqs", "2"
    with two_engines(tmp_path, tiny_model(tmp_path, "llama"), *flags, variables=with_triton()) as pair:
        first, second = check_variants(pair, None, variants)
        assert not first.is_like(second)
