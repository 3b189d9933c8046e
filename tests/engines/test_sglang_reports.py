"""Real SGLang's report, recipe, load, events and LoRA adapters, through each plug-in."""

import base64
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from kvrouterd.cli.cluster import Cluster
from tests.engines.reports import found, own_cases, report_of, write_adapter
from tests.engines.sglang_servers import (
    PYTHON,
    VERSIONS,
    Server,
    environment,
    hicache_flags,
    linker_flags,
    node_for_engine,
    server_with_events,
)
from tests.engines.vllm_support import new_prompt, restart, tiny_model
from tests.serving.test_recipes import check_case
from tests.support import MIB, engines_of, eventually, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

FLAGS = {"hicache": hicache_flags, "linker": linker_flags}


@pytest.mark.parametrize("version", VERSIONS)
def test_recipes_give_the_hashes_of_sglangs_own_functions(version):
    cases = own_cases(PYTHON, "sglang", environment(version))
    assert len(cases) == 4
    for case in cases:
        check_case(case)


@pytest.fixture(scope="module", params=[f"{kind}-{version}" for version in VERSIONS for kind in FLAGS])
def engine(request, tmp_path_factory):
    (kind, version), folder = request.param.split("-"), tmp_path_factory.mktemp("reports")
    model = str(tiny_model(folder, "llama"))
    with Cluster(256 * MIB) as cluster:
        node = node_for_engine(cluster, cluster.router())
        flags = [*FLAGS[kind](node), "--skip-tokenizer-init"]
        with server_with_events(version, folder / "server", node, flags, model=model) as server:
            cluster.wait_ready()
            server.wait_ready()
            yield SimpleNamespace(node=node, server=server, model=model)
            server.check_log()


def test_the_recipe_finds_a_prompts_pages_and_events(engine):
    node, server, prompt = engine.node, engine.server, new_prompt(51)
    report = report_of(node)
    assert (report.served_names, report.rank, report.role) == ([engine.model], 0, "")
    server.generate(prompt, cache_salt="pepper")
    eventually(lambda: found(node, prompt, "pepper") == (3, 3))
    assert found(node, prompt) == (0, 0)
    server.generate(prompt)
    eventually(lambda: found(node, prompt) == (3, 3))
    server.forget()
    eventually(lambda: found(node, prompt) == (3, 0))


def test_a_restarted_node_learns_the_report_and_the_cache_of_an_idle_engine(engine):
    prompt = new_prompt(51)
    engine.server.generate(prompt)
    eventually(lambda: found(engine.node, prompt) == (3, 3))
    restart(engine.node)
    eventually(lambda: found(engine.node, prompt) == (0, 3))


def test_the_load_is_reported(engine):
    def busy_requests():
        return engines_of(engine.node).connectors[0].busy_requests

    with ThreadPoolExecutor(2) as threads:
        answers = [
            threads.submit(engine.server.generate, new_prompt(20), {"max_new_tokens": 200}) for _ in "ab"
        ]
        eventually(lambda: busy_requests() == 2, 60)
    assert all(answer.result() for answer in answers)
    eventually(lambda: busy_requests() == 0)


def test_new_weights_are_reported_by_an_idle_engine(engine):
    node, prompt = engine.node, new_prompt(51)
    engine.server.call("/update_weights_from_disk", {"model_path": engine.model, "weight_version": "run/2"})
    eventually(lambda: report_of(node).model.endswith("@run/2"))
    engine.server.generate(prompt)
    eventually(lambda: found(node, prompt) == (3, 3))


def test_an_update_whose_flush_is_refused_shares_no_pages(engine):
    node, server = engine.node, engine.server
    before = report_of(node).model
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(server.generate, new_prompt(20), {"max_new_tokens": 400})
        eventually(lambda: engines_of(node).connectors[0].busy_requests, 60)
        server.call("/pause_generation", {"mode": "in_place"})
        update = {"model_path": engine.model, "weight_version": "run/unflushed"}
        succeeded = server.succeeds("/update_weights_from_disk", update)
        server.call("/continue_generation", {})
    assert answer.result() and not succeeded
    eventually(lambda: report_of(node).model != before)
    assert "@random-" in report_of(node).model


def test_an_update_from_tensors_never_gets_the_old_kv(engine):
    node, server, prompt = engine.node, engine.server, new_prompt(51)

    def update(scale, **fields):
        tensors = [("model.layers.0.input_layernorm.weight", torch.full((256,), scale))]
        fields["serialized_named_tensors"] = [base64.b64encode(pickle.dumps(tensors)).decode()]
        server.forget()
        server.call("/begin_weight_update", {})
        # A trainer sends its weights in several calls, each with the version.
        for _ in "ab":
            assert json.loads(server.call("/update_weights_from_tensor", fields))["success"]
        server.call("/end_weight_update", {})
        answer = server.generate(prompt)
        assert answer["meta_info"]["cached_tokens"] == 0
        eventually(lambda: found(node, prompt)[0] == 3)
        return answer["output_ids"]

    old = server.generate(prompt)["output_ids"]
    eventually(lambda: found(node, prompt)[0] == 3)
    assert update(2.0) != old
    assert "@random-" in report_of(node).model
    assert update(3.0, weight_version="run/3") != old
    assert report_of(node).model.endswith("@run/3")


@pytest.mark.parametrize("kind", FLAGS)
@pytest.mark.parametrize("version", VERSIONS[-1:])
def test_a_retrained_adapter_never_gets_the_old_ones_kv(cluster, tmp_path, version, kind):
    node, prompt = cluster.node(64 * MIB, None), new_prompt(51)
    model, adapter = str(tiny_model(tmp_path, "llama")), tmp_path / "adapter"
    flags = [*FLAGS[kind](node), "--skip-tokenizer-init", "--lora-backend", "torch_native"]
    answers = []
    for seed in (1, 2):
        write_adapter(adapter, seed)
        with Server(version, tmp_path / str(seed), [*flags, "--lora-paths", f"a={adapter}"], model) as server:
            server.wait_ready()
            first = server.generate(prompt, lora_path="a")
            eventually(lambda: moved(node, "store"))
            server.forget()
            again = server.generate(prompt, lora_path="a")
        assert [each["meta_info"]["cached_tokens"] for each in (first, again)] == [0, 48]
        assert again["output_ids"] == first["output_ids"]
        answers.append(first["output_ids"])
    assert answers[0] != answers[1]
