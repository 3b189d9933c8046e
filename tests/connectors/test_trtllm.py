"""The TensorRT-LLM connector against real nodes. The engine is a stand-in."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.connectors.trtllm_engine import (
    BUFFER_BYTES,
    EAGLE,
    PAGE_TOKENS,
    Executor,
    new_tokens,
    speculation,
)
from tests.connectors.trtllm_interface import install_stand_ins
from tests.support import MIB, claimed, eventually, kill, moved

LAYER_BYTES = 2 * BUFFER_BYTES
FULL = [(None, (0, 1, 2))]
WINDOWED = [(20, (0, 2)), (None, (1, 3))]


@pytest.fixture
def start(monkeypatch):
    install_stand_ins(monkeypatch.setitem)
    executors = []

    def start(*arguments, **options):
        executors.append(Executor(*arguments, **options))
        return executors[-1]

    yield start
    for executor in executors:
        executor.close()


def publish(fleet, executor, tokens, **options):
    def known():
        return fleet.router.metric("kvrouterd_router_page_events_total")

    def held():
        return fleet.a.metric("kvrouterd_pool_pages")

    known_before, held_before = known(), held()
    assert executor.serve(tokens, **options) == (0, True)
    eventually(lambda: known() - known_before >= held() - held_before)


@pytest.mark.parametrize("groups", [None, FULL], ids=["one tensor", "layout"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_engine_loads_what_the_first_computed_in_chunks(fleet, start, groups, ranks):
    tokens, before = new_tokens(9), moved(fleet.a, "source_write")
    publish(fleet, start(fleet.a, ranks, groups), tokens, chunk=20)
    assert start(fleet.b, ranks, groups).serve(tokens) == (9 * PAGE_TOKENS, True)
    assert moved(fleet.a, "source_write") - before == 9 * 3 * ranks * LAYER_BYTES


def test_the_second_manager_may_reuse_blocks_as_soon_as_their_pass_ends(fleet, start):
    executor, tokens = start(fleet.a, groups=FULL), new_tokens(4)
    (worker,) = executor.workers
    wait_for_save = worker.wait_for_save

    def pause_after_the_pass(stream):
        wait_for_save(stream)
        for tensor in executor.memory[0]:
            tensor.zero_()

    worker.wait_for_save = pause_after_the_pass
    executor.serve(tokens)
    worker.wait_for_save = wait_for_save
    assert executor.serve(tokens) == (4 * PAGE_TOKENS, True)


def test_altered_kv_is_noticed(fleet, start):
    tokens = new_tokens(4)
    publish(fleet, start(fleet.a), tokens, alter=True)
    assert start(fleet.b).serve(tokens) == (4 * PAGE_TOKENS, False)


def test_an_offer_starts_at_the_local_match_and_leaves_a_token(fleet, start):
    engine, tokens = start(fleet.a), new_tokens(6, more=0)
    engine.serve(tokens)
    assert engine.serve(tokens, local=2 * PAGE_TOKENS) == (3 * PAGE_TOKENS, True)
    assert engine.serve(tokens, local=2 * PAGE_TOKENS + 1) == (0, True)
    assert engine.serve(tokens[: 3 * PAGE_TOKENS] + new_tokens(2)) == (3 * PAGE_TOKENS, True)


def test_an_engine_may_take_part_of_an_offer(fleet, start):
    engine, tokens = start(fleet.a, groups=FULL), new_tokens(8)
    engine.serve(tokens[: 6 * PAGE_TOKENS + 1])
    assert engine.serve(tokens, honour=2 * PAGE_TOKENS, chunk=PAGE_TOKENS) == (2 * PAGE_TOKENS, True)
    assert engine.serve(tokens) == (8 * PAGE_TOKENS, True)


def test_a_windowed_group_loads_only_its_window(fleet, start):
    tokens, before = new_tokens(10), moved(fleet.a, "source_write")
    publish(fleet, start(fleet.a, groups=WINDOWED), tokens, chunk=20)
    reader = start(fleet.b, groups=WINDOWED)
    assert reader.serve(tokens) == (10 * PAGE_TOKENS, True)
    assert moved(fleet.a, "source_write") - before == (10 + 3) * 2 * LAYER_BYTES
    assert reader.serve(tokens[: 5 * PAGE_TOKENS] + new_tokens(2)) == (5 * PAGE_TOKENS, True)


def test_a_draft_has_its_own_domain_and_depends_on_the_next_token(fleet, start):
    def draft_bytes():
        return fleet.a.metric("kvrouterd_domain_bytes", domain="draft")

    drafting = {"groups": [(None, (0, 1, 2, 3))], "speculative_config": EAGLE}
    tokens, before = new_tokens(5), draft_bytes()
    publish(fleet, start(fleet.a, **drafting), tokens)
    assert draft_bytes() > before
    reader = start(fleet.b, **drafting)
    assert reader.serve(tokens) == (5 * PAGE_TOKENS, True)
    assert reader.serve(tokens[: 4 * PAGE_TOKENS] + [50_001] * 3) == (3 * PAGE_TOKENS, True)
    assert start(fleet.b, groups=FULL).serve(tokens) == (5 * PAGE_TOKENS, True)


def test_attention_dp_ranks_share_with_a_single_rank(fleet, start):
    tokens = new_tokens(3)
    start(fleet.a, groups=FULL, tensor_parallel_size=4, enable_attention_dp=True).serve(tokens)
    assert start(fleet.a, groups=FULL).serve(tokens) == (3 * PAGE_TOKENS, True)


@pytest.mark.parametrize(
    "difference",
    [
        {"options": {"revision": "2"}},
        {"model": "org/other"},
        {"dtype": "bfloat16"},
        {"cache": {"dtype": "fp8"}},
        {"ranks": 2},
        {"model_kwargs": {"rope_theta": 5}},
        {"force_dynamic_quantization": True},
    ],
    ids=str,
)
def test_engines_that_differ_share_nothing(fleet, start, difference):
    tokens = new_tokens(3)
    start(fleet.a).serve(tokens)
    assert start(fleet.a, **difference).serve(tokens) == (0, True)


def write_model(folder, weights=b"weights", name="config.json", **config):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(weights)
    (folder / name).write_text(json.dumps(config))
    return str(folder)


def test_a_draft_that_is_retrained_in_place_gets_no_old_pages(fleet, start, tmp_path):
    def engine(weights, folder="draft"):
        config = speculation("EAGLE3_ONE_MODEL", speculative_model=write_model(tmp_path / folder, weights))
        return start(fleet.a, groups=FULL, speculative_config=config)

    tokens = new_tokens(3)
    engine(b"first").serve(tokens)
    assert engine(b"first", folder="copy").serve(tokens) == (3 * PAGE_TOKENS, True)
    assert engine(b"second").serve(tokens) == (0, True)


def test_an_adapter_named_at_start_is_known_by_its_content(fleet, start, tmp_path):
    def engine(weights):
        folder = write_model(tmp_path, weights, "adapter_config.json")
        return start(fleet.a, lora_config=SimpleNamespace(lora_dir=[folder]))

    tokens = new_tokens(3)
    engine(b"first").serve(tokens)
    assert engine(b"first").serve(tokens) == (3 * PAGE_TOKENS, True)
    assert engine(b"second").serve(tokens) == start(fleet.a).serve(tokens) == (0, True)


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json"])
def test_an_edited_configuration_shares_nothing_under_one_revision(fleet, start, tmp_path, name):
    tokens = new_tokens(3)
    start(fleet.a, model=write_model(tmp_path, name=name, value=1)).serve(tokens)
    assert start(fleet.a, model=str(tmp_path)).serve(tokens) == (3 * PAGE_TOKENS, True)
    assert start(fleet.a, model=write_model(tmp_path, name=name, value=2)).serve(tokens) == (0, True)


@pytest.mark.parametrize(("rope", "shared_pages"), [("yarn", 3), ("longrope", 0), ("dynamic", 0)])
def test_the_longest_sequence_matters_only_where_rope_uses_it(fleet, start, tmp_path, rope, shared_pages):
    model, tokens = write_model(tmp_path, rope_scaling={"rope_type": rope}), new_tokens(3)
    start(fleet.a, model=model).serve(tokens)
    assert start(fleet.a, model=model, max_seq_len=8192).serve(tokens) == (shared_pages * PAGE_TOKENS, True)


def test_full_layers_are_not_shared_across_the_windows_of_other_layers(fleet, start):
    tokens, wider = new_tokens(4), [(28, (0, 2)), (None, (1, 3))]
    start(fleet.a, groups=WINDOWED).serve(tokens, alter=True)
    assert start(fleet.a, groups=wider).serve(tokens) == (0, True)
    assert start(fleet.a, groups=wider).serve(tokens) == (4 * PAGE_TOKENS, True)


def test_buffers_that_the_layout_lists_as_replicated_are_loaded(fleet, start):
    engine, tokens = start(fleet.a, groups=FULL, replicated=True), new_tokens(3)
    engine.serve(tokens)
    assert engine.serve(tokens) == (3 * PAGE_TOKENS, True)


@pytest.mark.parametrize("key", ["vision_config", "index_topk"])
def test_the_first_manager_is_refused_for_state_that_it_hides(fleet, start, tmp_path, key):
    model, tokens = write_model(tmp_path, **{key: 1}), new_tokens(1)
    with pytest.raises(ValueError, match=f"use_kv_cache_manager_v2 for a model with {key}"):
        start(fleet.a, model=model)
    assert start(fleet.a, model=model, groups=FULL).serve(tokens, py_multimodal_data={}) == (0, True)
    assert start(fleet.a, model=model, groups=FULL).serve(tokens) == (PAGE_TOKENS, True)


def test_what_tokens_do_not_name_is_kept_apart(fleet, start):
    engine, tokens = start(fleet.a), new_tokens(3)
    engine.serve(tokens, lora_task_id=0)
    engine.serve(tokens, multimodal_hashes=[[1] * 8])
    engine.serve(tokens, py_multimodal_data={"image": "one that could not be hashed"})
    engine.serve(tokens, multimodal_embedding=torch.zeros(2, 2))
    engine.serve(tokens, prompt_vocab_size=4)
    engine.serve(tokens, position_ids=list(range(5, 5 + len(tokens))))
    engine.serve(tokens, cache_salt="theirs")
    assert engine.serve(tokens) == (0, True)
    assert engine.serve(tokens, lora_task_id=0) == (0, True)
    assert engine.serve(tokens, return_context_logits=True) == (0, True)
    assert engine.serve(tokens, py_return_context_logits=True) == (0, True)
    assert engine.serve(tokens, cache_salt="theirs") == (3 * PAGE_TOKENS, True)


def test_a_request_dropped_after_its_offer_frees_its_claim(fleet, start):
    engine, tokens = start(fleet.a), new_tokens(3)
    engine.serve(tokens)
    request = SimpleNamespace(request_id=99, cache_salt=None, get_tokens=lambda beam: tokens)
    assert engine.scheduler.get_num_new_matched_tokens(request, 0) == (3 * PAGE_TOKENS, False)
    assert claimed(fleet.a) == 3
    assert engine.scheduler.request_finished(request, []) is False
    eventually(lambda: claimed(fleet.a) == 0, timeout_s=3)


def test_nodes_that_die_around_an_offer(cluster, start):
    router = cluster.router()
    fleet = SimpleNamespace(router=router, a=cluster.node(16 * MIB, router), b=cluster.node(16 * MIB, router))
    cluster.wait_ready()
    tokens = new_tokens(4)
    publish(fleet, start(fleet.a, ranks=2), tokens)
    sharded, single = start(fleet.b, ranks=2), start(fleet.b, groups=FULL)
    # Every rank's shard has been claimed by the time of the offer.
    assert sharded.serve(tokens, after_offer=lambda: kill(fleet.a)) == (4 * PAGE_TOKENS, True)

    single.serve(tokens)
    sharded.serve(local := new_tokens(4))
    restarts = []

    def kill_under_both():
        restarts.append(single.serve(tokens, after_offer=lambda: kill(fleet.b)))

    with pytest.raises(RuntimeError, match="lost pages that it had claimed"):
        sharded.serve(local, after_offer=kill_under_both)
    assert restarts == [(0, True)]
    assert single.workers[0].pools.statistics.totals()["load_unavailable"] == 1
    assert sharded.serve(local) == start(fleet.b).serve(tokens) == (0, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"sparse_attention_config": object()}, "sparse_attention_config"),
        ({"kv_cache_compression_config": object()}, "kv_cache_compression_config"),
        ({"ray_worker_extension_cls": "updates.Weights"}, "ray_worker_extension_cls"),
        ({"cache": {"sink_token_length": 4}}, "sink_token_length"),
        ({"checkpoint_loader": object(), "options": {"revision": ""}}, "checkpoint_loader"),
        ({"lora_config": SimpleNamespace(lora_dir=["no/adapter"])}, "lora_config.lora_dir"),
        ({"cache": {"max_attention_window": [128]}}, "use_kv_cache_manager_v2 for .*max_attention_window"),
        ({"speculative_config": speculation("NGRAM")}, "speculative_config.*only one-model"),
        ({"options": {"adress": ""}}, "did you mean 'address'"),
    ],
)
def test_what_cannot_work_is_refused_at_start(fleet, start, options, message):
    with pytest.raises(ValueError, match=message):
        start(fleet.a, **options)
