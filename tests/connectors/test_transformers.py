import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Lfm2Config, LlamaConfig

from kvrouterd.serving.recipes import check_recipe, prompt_hashes
from kvrouterd_client import Client, RouterClient
from kvrouterd_client.connectors.transformers import FleetCache
from tests.support import engines_of, eventually, generate, moved, summary


def tiny_model(seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=100, **sizes, **settings)).eval()


def test_the_real_model_gives_the_same_tokens_from_a_peers_pages(connect, fleet, real_model):
    model, prompt = real_model
    writer, reader = (FleetCache(connect(node), model, page_tokens=64) for node in (fleet.a, fleet.b))
    pages, past = (prompt.shape[1] - 1) // 64, writer.restore(prompt)
    assert past.get_seq_length() == 0
    cold = generate(model, prompt, past)
    assert summary(writer.store(prompt, past)) == (pages, "ok")
    before = moved(fleet.b, "remote_deliver")

    eventually(lambda: reader.restore(prompt).get_seq_length() == pages * 64)

    assert moved(fleet.b, "remote_deliver") - before == pages * 64 * 46_080
    assert generate(model, prompt, reader.restore(prompt)) == cold == generate(model, prompt, None)

    # The control: altered KV goes the same way, and changes the answer.
    for layer in past.layers:
        layer.values = layer.values.flip(2)
    writer.store(prompt, past, salt=b"altered")
    eventually(lambda: reader.restore(prompt, salt=b"altered").get_seq_length() == pages * 64)
    assert generate(model, prompt, reader.restore(prompt, salt=b"altered")) != cold


def test_its_report_leads_to_its_pages(connect, fleet):
    model, prompt = tiny_model(), torch.arange(33)[None]
    cache = FleetCache(connect(fleet.c), model, tenant="t")
    past = cache.restore(prompt)
    generate(model, prompt, past, 1)
    cache.store(prompt, past, salt=b"pepper")
    eventually(lambda: engines_of(fleet.c).connectors)
    check_recipe(report := engines_of(fleet.c).connectors[-1].report)
    hashes = prompt_hashes(report, range(33), "pepper").pages
    with RouterClient(fleet.router.listen) as router:
        eventually(lambda: router.match(report.model, hashes, tenant=report.tenant).fleet_pages == 2)


def test_other_weights_or_settings_miss_and_the_last_token_is_left_to_compute(connect, fleet):
    client, prompt, model = connect(fleet.a), torch.arange(32)[None], tiny_model()
    cache = FleetCache(client, model)
    past = cache.restore(prompt)
    cold = generate(model, prompt, past)
    assert cache.store(prompt, past).pages == 2
    past = FleetCache(client, tiny_model()).restore(prompt)
    assert past.get_seq_length() == 16
    assert generate(model, prompt, past) == cold
    for other in (tiny_model(seed=1), tiny_model(rms_norm_eps=0.1), tiny_model().to(torch.bfloat16)):
        assert FleetCache(client, other).restore(prompt).get_seq_length() == 0


def reused_tokens(cache, model, prompt, **options):
    """Answers and stores a prompt, and checks the answer against a cold run."""
    past = cache.restore(prompt, **options)
    tokens = past.get_seq_length()
    assert generate(model, prompt, past) == generate(model, prompt, None)
    cache.store(prompt, past, **options)
    return tokens


@pytest.mark.parametrize("revision", [None, "1"])
def test_weights_that_change_in_place_never_get_the_old_kv(connect, fleet, revision):
    model, prompt = tiny_model(seed=2), torch.arange(33)[None]
    cache = FleetCache(connect(fleet.a), model, revision=revision, tenant=f"in place {revision}")
    assert [reused_tokens(cache, model, prompt) for _ in "ab"] == [0, 32]
    old = cache.restore(prompt)
    model.load_state_dict(tiny_model(seed=3).state_dict())
    with pytest.raises(ValueError, match="have changed since"):
        cache.store(prompt, old)
    assert [reused_tokens(cache, model, prompt) for _ in "ab"] == [0, 32]


def test_a_fused_optimizers_step_never_gets_the_old_kv(connect, fleet):
    client, model, prompt = connect(fleet.a), tiny_model(seed=4), torch.arange(33)[None]
    cache, frozen = FleetCache(client, model), tiny_model(seed=5)
    frozen_cache = FleetCache(client, frozen, revision="frozen")
    assert reused_tokens(cache, model, prompt) == reused_tokens(frozen_cache, frozen, prompt) == 0
    model(prompt, labels=prompt).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    assert [reused_tokens(cache, model, prompt) for _ in "ab"] == [0, 32]
    assert reused_tokens(frozen_cache, frozen, prompt) == 32


@pytest.mark.parametrize("revision", [None, "1"])
def test_peft_adapters_never_get_each_others_kv(connect, fleet, revision):
    client, prompt = connect(fleet.a), torch.arange(33)[None]

    def adapted(seed):
        base = tiny_model()
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config, "first")
        model.add_adapter("second", config)
        return model.eval(), FleetCache(client, model, revision=revision, tenant=f"peft {revision}")

    def twice():
        return [reused_tokens(cache, model, prompt) for _ in "ab"]

    model, cache = adapted(1)
    assert twice() == [0, 32]
    model.set_adapter("second")
    assert twice() == [0, 32]
    with model.disable_adapter():
        assert twice() == [0, 32]
    model, cache = adapted(1)
    assert twice() == [32, 32]
    model, cache = adapted(2)
    assert twice() == [0, 32]
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with pytest.raises(ValueError, match="prompt and prefix tuning"):
        FleetCache(client, peft.get_peft_model(tiny_model(), tuning))


def test_without_a_salt_a_prefix_ends_before_the_first_image(connect, fleet):
    model, prompt = tiny_model(image_token_id=20), torch.arange(49)[None]
    cache = FleetCache(connect(fleet.a), model)
    assert [reused_tokens(cache, model, prompt) for _ in "ab"] == [0, 16]
    assert [reused_tokens(cache, model, prompt, salt=b"an image's digest") for _ in "ab"] == [0, 48]


def test_a_model_with_state_space_layers_is_refused(connect, fleet):
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = Lfm2Config(layer_types=["full_attention", "conv"], **sizes, **heads)
    with pytest.raises(ValueError, match="layer 1 keeps a"):
        FleetCache(connect(fleet.a), AutoModelForCausalLM.from_config(config))


def test_without_a_node_the_engine_runs_cold(tmp_path):
    model, prompt = tiny_model(), torch.arange(40)[None]
    with Client(f"unix:{tmp_path}/absent") as client:
        cache = FleetCache(client, model)
        past = cache.restore(prompt)
        assert generate(model, prompt, past) == generate(model, prompt, None)
        assert summary(cache.store(prompt, past)) == (0, "unavailable")
        with pytest.raises(ValueError, match="one prompt"):
            cache.restore(prompt.repeat(2, 1))
        with pytest.raises(ValueError, match="depends on the prompt's length"):
            FleetCache(client, tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}))
