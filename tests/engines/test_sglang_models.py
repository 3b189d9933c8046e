"""Other kinds of KV in real SGLang. The models are tiny and random, so answers are log probabilities."""

import json
import random
from pathlib import Path
from subprocess import PIPE, Popen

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
from tests.support import MIB, claimed, eventually, kill, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PAGES = 10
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
    # A claim counts as a delivery too.
    assert delivered_bytes == (PAGES + 2) * pool_page_bytes * (2 if flags is linker_flags else 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_two_ranks_split_an_mla_load(cluster, tmp_path, version):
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

    def flags(node):
        return [*linker_flags(node, {"split_load": True}), "--tp-size", "2"]

    model = save_model(tmp_path / "model", config, moe_layer_freq=1)
    delivered_bytes = delivered_by_a_hit(cluster, version, tmp_path, model, flags)
    # The ranks between them check each page once in their claims, and copy it once.
    assert delivered_bytes == 2 * PAGES * 3 * (32 + 16) * 4 * PAGE_TOKENS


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
