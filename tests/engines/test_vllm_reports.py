"""Real vLLM's report, recipe, events and LoRA adapters, through the connector and through the tier."""

from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from kvrouterd.serving.recipes import Adapter
from tests.engines.reports import found, in_engines, own_cases, report_of, write_adapter
from tests.engines.vllm_support import (
    connector,
    environment,
    new_prompt,
    node_for_engine,
    program,
    restart,
    server_with_events,
    tiering,
    tiny_model,
)
from tests.serving.test_recipes import check_case
from tests.support import engines_of, eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


def test_recipes_give_the_hashes_of_vllms_own_functions():
    cases = own_cases(program("python"), "vllm", environment())
    assert len(cases) == 32
    for case in cases:
        check_case(case)


@pytest.fixture(scope="module", params=["connector", "tier"])
def engine(request, tmp_path_factory):
    """The tier's engine has a random seed, which vLLM draws only after it has built the tier."""
    folder, is_tier = tmp_path_factory.mktemp("reports"), request.param == "tier"
    model = tiny_model(folder, "llama")
    with Cluster(256 << 20) as cluster:
        node = node_for_engine(cluster, cluster.router())
        config = tiering(node, tenant="t") if is_tier else connector(node, tenant="t", lookup_timeout=5)
        flags = ["--enable-lora", "--num-gpu-blocks-override", "100"]
        flags += ["--prefix-caching-hash-algo", "xxhash_cbor" if is_tier else "sha256"]
        with server_with_events(folder, model, node, config, *flags, in_process=True) as server:
            cluster.wait_ready()
            server.wait_ready()
            yield SimpleNamespace(node=node, server=server, folder=folder, is_tier=is_tier)


def test_the_recipe_finds_a_prompts_pages_and_events(engine):
    node, server, prompt = engine.node, engine.server, new_prompt(100)
    report = report_of(node)
    assert (report.served_names, report.tenant, report.rank, report.role) == ([server.model], "t", 0, "")
    server.complete(prompt, 1, cache_salt="pepper")
    eventually(lambda: found(node, prompt, "pepper") == (3, 3))
    assert found(node, prompt) == (0, 0)
    server.complete(prompt, 1)
    eventually(lambda: found(node, prompt) == (3, 3))
    server.forget()
    server.complete(new_prompt(5), 1)  # vLLM publishes events only with a step.
    eventually(lambda: found(node, prompt) == (3, 0))


def test_a_restarted_node_learns_the_report_and_the_cache_of_an_idle_engine(engine):
    prompt = new_prompt(100)
    engine.server.complete(prompt, 1)
    eventually(lambda: found(engine.node, prompt) == (3, 3))
    restart(engine.node)
    eventually(lambda: found(engine.node, prompt) == (0, 3))


def test_a_block_that_full_reports_repeated_goes_with_its_eviction(engine):
    node, server, prompt = engine.node, engine.server, new_prompt(100)
    for _ in range(3):
        server.complete(prompt, 1, vllm_xargs={"kv_cache_report_mode": "full"})
    eventually(lambda: found(node, prompt) == (3, 3))
    for _ in range(3):
        server.complete(new_prompt(1500), 1)
    eventually(lambda: found(node, prompt)[1] == 0)


@pytest.mark.parametrize("how", ["in place", "unloaded"])
def test_a_retrained_adapter_never_gets_the_old_ones_kv(engine, how):
    node, server, prompt = engine.node, engine.server, new_prompt(100)
    name = how.replace(" ", "-")
    adapter = Adapter(name, str(engine.folder / name))

    def load(**fields):
        body = {"lora_name": name, "lora_path": adapter.path, **fields}
        server.open("/v1/load_lora_adapter", body).close()

    def ask(**fields):
        return server.complete(prompt, model=name, **fields)

    write_adapter(engine.folder / name, 1)
    load()
    old = ask()
    server.forget()
    assert (again := ask()).is_like(old) and again.cached_tokens == 96
    ticket = None if engine.is_tier else ask(kv_transfer_params={"do_remote_decode": True}).params

    write_adapter(engine.folder / name, 2)
    # Until the reload, the old weights answer, and must not be stored as the new ones.
    assert ask().is_like(old)
    if how == "unloaded":
        server.open("/v1/unload_lora_adapter", {"lora_name": name}).close()
    load(load_inplace=how == "in place")
    right = ask(cache_salt="from no cache")
    assert not right.is_like(old)
    assert (new := ask(kv_transfer_params=ticket)).is_like(right) and new.cached_tokens == 0
    eventually(lambda: found(node, prompt, adapter=adapter) == (3, 3))
    assert found(node, prompt) == (0, 0)
    server.forget()
    assert (again := ask()).is_like(right) and again.cached_tokens == 96


def test_new_weights_are_reported(engine):
    node, server, prompt = engine.node, engine.server, new_prompt(100)
    before = report_of(node).model
    eventually(lambda: server.post("/reset_prefix_cache?reset_external=true")["success"])
    server.complete(prompt, 1)
    eventually(lambda: report_of(node).model != before and found(node, prompt) == (3, 3))


def test_data_parallel_ranks_report_and_publish_apart(cluster, tmp_path, monkeypatch):
    # With any value, ranks may share a NUMA node. With another, they would also be bound to cores.
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "0")
    node = node_for_engine(cluster, cluster.router(), ranks=2)
    config = connector(node) | {"kv_role": "kv_producer"}
    model = tiny_model(tmp_path, "llama")
    flags = "--data-parallel-size", "2", "--api-server-count", "1"
    with server_with_events(tmp_path, model, node, config, *flags) as server:
        server.wait_ready()
        eventually(lambda: [each.failure for each in engines_of(node).event_sources] == ["", ""])
        listed = engines_of(node)
        assert {(each.report.rank, each.report.role) for each in listed.connectors} == {
            (0, "prefill"),
            (1, "prefill"),
        }
        assert [(each.rank, each.number) for each in listed.event_sources] == [(0, 0), (1, 1)]
        for rank in (0, 1):
            prompt = new_prompt(100)
            server.open(
                "/v1/completions", server.body(prompt, 1), {"X-data-parallel-rank": str(rank)}
            ).close()
            eventually(lambda: in_engines(node, prompt) == [(rank, 3)])  # noqa: B023
