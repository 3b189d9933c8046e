"""Real transformers models give the same tokens from delivered KV as from their own."""

import copy
import uuid

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    DeepseekV3Config,
    DynamicCache,
    Gemma2Config,
    LlamaConfig,
    MistralConfig,
)

from kvrouterd_client import Group
from kvrouterd_client.connectors.transformers import FleetCache
from tests.support import eventually, generate, moved, summary

SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
CONFIGS = {
    "window": MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=24),
    "window and full": Gemma2Config(
        **SIZES, num_key_value_heads=2, head_dim=16, sliding_window=24, tie_word_embeddings=False
    ),
    "mla": DeepseekV3Config(**SIZES, **MLA, num_key_value_heads=4, first_k_dense_replace=4),
}


def new_model(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIGS[kind]).eval()


@pytest.mark.parametrize("tokens", [9, 17, 30, 31, 32, 77])
@pytest.mark.parametrize("kind", CONFIGS)
def test_small_models(connect, fleet, kind, tokens):
    model, salt = new_model(kind), uuid.uuid4().bytes
    prompt, reusable = torch.randint(3, 200, (1, tokens)), (tokens - 1) // 8 * 8
    writer, reader = (FleetCache(connect(node), model, page_tokens=8) for node in (fleet.a, fleet.b))
    past, local = writer.restore(prompt, salt=salt), generate(model, prompt, None)
    assert generate(model, prompt, past) == local
    assert writer.store(prompt, past, salt=salt).status == "ok"
    eventually(lambda: reader.restore(prompt, salt=salt).get_seq_length() == reusable)
    assert generate(model, prompt, reader.restore(prompt, salt=salt)) == local

    altered = reader.restore(prompt, salt=salt)
    for layer in altered.layers:
        layer.values = -layer.values
    assert generate(model, prompt, altered) != local


def test_a_windowed_conversation_grows_and_never_stores_what_it_did_not_load(connect, fleet):
    model, prompt, salt = new_model("window"), torch.randint(3, 200, (1, 100)), uuid.uuid4().bytes
    cache, before = FleetCache(connect(fleet.a), model, page_tokens=8), moved(fleet.a, "local_deliver")
    for tokens, restored in ((60, 0), (70, 56), (100, 64)):
        past = cache.restore(prompt[:, :tokens], salt=salt)
        assert past.get_seq_length() == restored
        assert generate(model, prompt[:, :tokens], past) == generate(model, prompt[:, :tokens], None)
        assert cache.store(prompt[:, :tokens], past, salt=salt).status == "ok"
    assert moved(fleet.a, "local_deliver") - before == 2 * 3 * (4 * 2 * 2 * 8 * 16 * 4)
    with pytest.raises(ValueError, match="must cover the prefix"):
        FleetCache(connect(fleet.a), model, page_tokens=8).store(
            prompt[:, :30], copy.deepcopy(past), salt=salt
        )
    cropped = DynamicCache(config=model.config)
    generate(model, prompt, cropped)
    with pytest.raises(ValueError, match="dropped tokens"):
        cache.store(prompt, cropped)


def test_the_real_model_continues_from_a_handoff(connect, fleet, real_model):
    model, prompt = real_model[0], real_model[1][:, :77]
    with torch.no_grad():
        output = model(prompt, use_cache=True)
    first_token = int(output.logits[0, -1].argmax())
    # [layer, k or v, token, head, size]: prefill is token-major, and decode is head-major.
    sent, landed = torch.zeros(30, 2, 80, 3, 64), torch.zeros(30, 2, 5, 3, 16, 64)
    for index, layer in enumerate(output.cache.layers):
        sent[index, :, :77] = torch.cat([layer.keys, layer.values]).transpose(1, 2)
    prefill, decode = (
        connect(node).register(
            model="smol", page_tokens=16, groups=[Group([tuple(layer) for layer in kv], head_axis=axis)]
        )
        for node, kv, axis in ((fleet.a, sent.view(30, 2, 5, 16, 3, 64), 2), (fleet.b, landed, 1))
    )
    take = decode.take("smol", [range(5)], tokens=77)
    assert summary(prefill.offer("smol", [range(5)], tokens=77, metadata=b"%d" % first_token)) == (5, "ok")
    result, past = take.result(), DynamicCache()
    for index, layer in enumerate(landed.transpose(2, 3).flatten(3, 4)[:, :, None, :, : result.tokens]):
        past.update(*layer, index)
    assert past.get_seq_length() == result.position == 77
    so_far = torch.cat([prompt, torch.tensor([[int(result.metadata)]])], dim=1)
    assert [first_token, *generate(model, so_far, past, tokens=11)] == generate(model, prompt, None)


def test_a_window_that_the_model_ignores_is_stored_in_full(connect, fleet):
    model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES, sliding_window=24)).eval()
    cache, prompt = FleetCache(connect(fleet.a), model, page_tokens=8), torch.randint(3, 200, (1, 77))
    past = cache.restore(prompt)
    cold = generate(model, prompt, past)
    cache.store(prompt, past)
    restored = cache.restore(prompt)
    assert torch.equal(restored.layers[0].keys, past.layers[0].keys[:, :, :72])
    assert generate(model, prompt, restored) == cold
