"""The secondary tier, built by vLLM's factory and run by its tiering manager."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from tests.engines.vllm_support import (
    Server,
    environment,
    new_prompt,
    program,
    rise_of,
    start_nodes,
    tiering,
    tiny_model,
    wait_for_router,
)
from tests.support import eventually, frozen, kill, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

CHUNK_BYTES = 32 * 4 * 2 * 2 * 64 * 4
DETECTOR = {"backpressure_cls": "EMABackpressureDetector", "failure_threshold": 3}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tier")
    model = tiny_model(folder, "llama")
    with Cluster(768 << 20) as cluster:
        a, b = start_nodes(cluster, 2)
        with (
            Server(folder, model, tiering(a), in_process=True) as first,
            Server(folder, model, tiering(b, backpressure=DETECTOR), in_process=True) as second,
        ):
            first.wait_ready()
            second.wait_ready()
            yield SimpleNamespace(cluster=cluster, folder=folder, a=a, b=b, first=first, second=second)


def share(fleet, prompt):
    stored = rise_of(fleet.first.pages, "store")
    answer = fleet.first.complete(prompt)
    eventually(lambda: stored() == len(prompt) // 32)
    wait_for_router(fleet.a)
    return answer


@pytest.fixture(scope="module")
def reader(fleet):
    """What an engine saw whose node has no router, and so can find pages only through a hint."""
    node = fleet.cluster.node(256 << 20, None)
    prompts = {name: new_prompt(100) for name in ("typed", "none", "kv_hint", "router_hint")}
    expected = {name: share(fleet, prompt).tokens for name, prompt in prompts.items()}
    node.wait_ready()
    host, _, port = node.listen.rpartition(":")
    for_dynamo = {
        "router_capabilities": ["router_hint"],
        "control_advertise_host": host,
        "control_ports": [port],
    }
    config, report = tiering(node, backpressure=DETECTOR, **for_dynamo), fleet.folder / "reader.json"
    task = {"model": fleet.first.model, "config": config, "prompts": prompts, "source": fleet.a.listen}
    subprocess.run(
        [program("python"), "-m", "tier_reader", json.dumps(task), report],
        env=environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        check=True,
        timeout=600,
    )
    return SimpleNamespace(node=node, expected=expected, **json.loads(report.read_text()))


def test_a_second_engine_hits_through_the_tier(fleet):
    prompt, received = new_prompt(170), rise_of(moved, fleet.b, "remote_deliver")
    expected, answer = share(fleet, prompt), fleet.second.complete(prompt)
    assert answer.is_like(expected)
    assert answer.cached_tokens == 160
    assert received() == 5 * CHUNK_BYTES


def test_a_typed_hint_names_the_source(reader):
    assert reader.hinted == {"tokens": reader.expected["typed"], "cached_tokens": 96}
    assert reader.unhinted == {"tokens": reader.expected["none"], "cached_tokens": 0}
    assert reader.node.metric("kvrouterd_hints_total", outcome="followed")
    assert moved(reader.node, "remote_deliver") == 3 * 3 * CHUNK_BYTES


@pytest.mark.parametrize("key", ["kv_hint", "router_hint"])
def test_dynamos_hint_names_the_source(reader, key):
    assert reader.from_dynamo[key] == {"tokens": reader.expected[key], "cached_tokens": 96}


def test_backpressure_reaches_the_detector(reader):
    assert reader.under_pressure


def test_tiers_from_the_factory_with_and_without_a_detector(reader):
    assert "EMABackpressureDetector" in reader.factory[0].pop("detector")
    assert reader.factory[1].pop("detector") == "None"
    for seen in reader.factory:
        assert seen == {
            "stored": [True],
            "lookups": [["RETRY"] * 4, ["HIT", "HIT", "MISS", "HIT"]],
            "partial_load": [False, True, True],
            "after_failure": "MISS",
            "after_reset": ["MISS"],
        }


def test_the_engine_serves_through_a_frozen_source_and_a_dead_node(fleet):
    prompts = new_prompt(100), new_prompt(100)
    expected = [share(fleet, prompt) for prompt in prompts]
    with frozen(fleet.a.process):
        assert fleet.second.complete(prompts[0]).is_like(expected[0])
    kill(fleet.b)
    assert fleet.second.complete(prompts[1]).is_like(expected[1])
