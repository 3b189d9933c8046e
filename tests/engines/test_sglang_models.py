"""Other kinds of KV in real SGLang. The models are tiny and random, so answers are log probabilities."""

import json
import random
from pathlib import Path
from subprocess import PIPE, Popen, run

import pytest

from tests.engines.sglang_servers import (
    PAGE_TOKENS,
    PYTHON,
    VERSIONS,
    Server,
    environment,
    hicache_flags,
    linker_flags,
)
from tests.engines.vllm_support import new_prompt, tiny_model
from tests.support import MIB, claimed, eventually, kill, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PAGES = 10
MLA_PAGE_BYTES = 3 * (32 + 16) * 4 * PAGE_TOKENS
SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.2}


def save_model(folder, config, **settings):
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def delivered_by_a_hit(cluster, version, folder, model, flags):
    """Checks that a hit gives the cold answer, and altered KV another. Returns the bytes of the hit."""
    node = cluster.node(64 * MIB, None)
    node.wait_ready()

    def answer(tokens):
        before = moved(node, "local_deliver")
        reply = server.generate(tokens)
        server.forget()
        eventually(lambda: claimed(node) == 0)
        return reply["scores"], reply["meta_info"]["cached_tokens"], moved(node, "local_deliver") - before

    tokens, others = (
        random.Random(seed).choices(range(3, 500), k=PAGES * PAGE_TOKENS + 3) for seed in (1, 2)
    )
    with Server(version, folder / "server", [*flags(node), "--skip-tokenizer-init"], model) as server:
        server.wait_ready()
        cold, *nothing = answer(tokens)
        warm, cached_tokens, delivered_bytes = answer(tokens)
        assert (nothing, cached_tokens) == ([0, 0], PAGES * PAGE_TOKENS)
        assert warm == pytest.approx(cold, abs=1e-3)
        server.alter_kv_if.touch()
        assert answer(others)[0] != pytest.approx(answer(others)[0], abs=1e-2)
        server.check_log()
    return delivered_bytes


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("flags", [hicache_flags, linker_flags], ids=["hicache", "linker"])
def test_a_windowed_model_loads_only_its_window(cluster, tmp_path, version, flags):
    from transformers import Gemma2Config

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = Gemma2Config(num_hidden_layers=4, sliding_window=2 * PAGE_TOKENS, **heads, **SIZES)
    windowed = {
        "is_hybrid_swa": True,
        "hybrid_layer_pattern": [1, 0, 1, 0],
        "hidden_act": "gelu_pytorch_tanh",
    }
    model = save_model(tmp_path / "model", config, architectures=["WindowedForCausalLM"], **windowed)
    delivered_bytes = delivered_by_a_hit(cluster, version, tmp_path, model, flags)
    pool_page_bytes = 2 * 2 * 2 * 32 * 4 * PAGE_TOKENS
    assert delivered_bytes == (PAGES + 2) * pool_page_bytes


def mla_model(folder):
    from transformers import DeepseekV3Config

    mla = {
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    rope = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
    config = DeepseekV3Config(
        num_hidden_layers=3, first_k_dense_replace=3, rope_parameters=rope, **heads, **mla, **SIZES
    )
    return save_model(folder / "model", config, moe_layer_freq=1)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("layerwise", [False, True], ids=["whole", "layerwise"])
def test_two_ranks_split_an_mla_load(cluster, tmp_path, version, layerwise):
    def flags(node):
        return [*linker_flags(node, {"split_load": True, "layerwise": layerwise}), "--tp-size", "2"]

    delivered_bytes = delivered_by_a_hit(cluster, version, tmp_path, mla_model(tmp_path), flags)
    # The ranks between them copy each page once. A layer-wise load's claim counts as a delivery too.
    assert delivered_bytes == (1 + layerwise) * PAGES * MLA_PAGE_BYTES


def test_hicache_loads_mla(cluster, tmp_path):
    delivered_bytes = delivered_by_a_hit(cluster, VERSIONS[-1], tmp_path, mla_model(tmp_path), hicache_flags)
    assert delivered_bytes == PAGES * MLA_PAGE_BYTES


@pytest.mark.parametrize(
    ("connector", "setting"),
    [
        pytest.param(hicache_flags, "--tp-size=2", id="hicache-tensor"),
        pytest.param(hicache_flags, "--pp-size=2", id="hicache-pipeline"),
        pytest.param(hicache_flags, "--dp-size=2", id="hicache-data"),
        pytest.param(linker_flags, "--dp-size=2", id="linker-data"),
    ],
)
def test_a_hit_under_parallelism(cluster, tmp_path, connector, setting):
    model = tiny_model(tmp_path, "llama")
    delivered_bytes = delivered_by_a_hit(
        cluster, VERSIONS[-1], tmp_path, model, lambda node: [*connector(node), setting]
    )
    assert delivered_bytes == PAGES * PAGE_TOKENS * 4 * 2 * 2 * 64 * 4


def test_every_rank_recomputes_a_load_that_one_rank_fails(cluster, tmp_path):
    node, prompt = cluster.node(64 * MIB, None), new_prompt(51)
    flags = [*linker_flags(node), "--tp-size=2", "--skip-tokenizer-init"]
    with Server(VERSIONS[-1], tmp_path / "server", flags, tiny_model(tmp_path, "llama")) as server:
        server.wait_ready()
        cold = server.generate(prompt)
        server.forget()
        warm = server.generate(prompt)
        server.forget()
        server.fail_second_rank_if.touch()
        recomputed = server.generate(prompt)
    assert [each["meta_info"]["cached_tokens"] for each in (cold, warm, recomputed)] == [0, 48, 0]
    assert cold["output_ids"] == warm["output_ids"] == recomputed["output_ids"]


def test_longrope_is_refused_where_a_prompt_can_pass_its_short_context(cluster, tmp_path):
    factors = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32, "factor": 4.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 512, "rope_theta": 1e4, **factors}
    model = tiny_model(tmp_path, "llama", rope_parameters=rope)
    flags = [*linker_flags(cluster.node(MIB, None)), "--skip-tokenizer-init"]
    with Server(VERSIONS[-1], tmp_path / "server", flags, model) as server:
        assert server.process.wait(timeout=300)
    assert "kvrouterd needs a --context-length of at most 512" in server.log


@pytest.mark.parametrize("version", VERSIONS)
def test_the_pools_of_models_that_need_a_gpu(cluster, version):
    router = cluster.router()
    a, b = cluster.node(64 * MIB, router), cluster.node(64 * MIB, router)
    cluster.wait_ready()
    command = [PYTHON, Path(__file__).with_name("sglang_pools.py"), a.address, b.address]
    with Popen(command, env=environment(version), stdin=PIPE, stdout=PIPE, text=True) as script:
        assert "promised\n" in script.stdout
        assert claimed(b) == 2 * 3
        kill(a)
        script.communicate("\n")
    assert script.returncode == 0


@pytest.mark.parametrize("version", VERSIONS)
def test_settings_and_files_that_change_the_kv_change_the_format(tmp_path, version):
    command = [PYTHON, Path(__file__).with_name("sglang_format.py"), tmp_path]
    done = run(command, env=environment(version), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
