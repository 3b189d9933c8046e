"""The connector beside NIXL's under vLLM's MultiConnector: NIXL hands over, and kvrouterd keeps prefixes."""

from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from tests.engines.vllm_support import (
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
)
from tests.support import eventually, free_ports, kill, moved

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

PAGE_BYTES = 32 * 4 * 2 * 2 * 64 * 4
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}


def beside_nixl(folder, model, node, is_first):
    ours = connector(node, lookup_timeout=5, load_timeout=20)
    del ours["kv_load_failure_policy"]
    config = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": [ours, NIXL] if is_first else [NIXL, ours]},
    }
    variables = {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_ports(1)),
    }
    return Server(folder, model, config, in_process=True, variables=variables | with_extras())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The two engines list the connectors in opposite orders."""
    if vllm_version() < (0, 35):
        pytest.skip("this MultiConnector passes on only one handshake")
    folder = tmp_path_factory.mktemp("nixl")
    model = tiny_model(folder, "llama")
    with Cluster(512 << 20) as cluster:
        a, b = start_nodes(cluster, 2)
        with beside_nixl(folder, model, a, True) as first, beside_nixl(folder, model, b, False) as second:
            yield SimpleNamespace(a=a, b=b, first=first.wait_ready(), second=second.wait_ready())


def test_a_remote_hit_and_its_metrics(pair):
    for source, owner, reader in ((pair.first, pair.a, pair.second), (pair.second, pair.b, pair.first)):
        prompt, sent, loaded = (
            new_prompt(100),
            rise_of(moved, owner, "source_write"),
            rise_of(reader.pages, "load"),
        )
        cold = share(source, owner, prompt)
        assert reader.complete(prompt).is_like(cold)
        assert sent() == 3 * PAGE_BYTES
        eventually(lambda: loaded() == 3)  # noqa: B023
        assert 'kv_load_failure_policy": "recompute" in' not in reader.log


def test_nixl_takes_the_handoff_although_the_fleet_has_the_prefix(pair):
    for prefill, owner, decode in ((pair.first, pair.a, pair.second), (pair.second, pair.b, pair.first)):
        prompt, sent = new_prompt(100), rise_of(moved, owner, "source_write")
        cold, pulled = (
            share(prefill, owner, prompt),
            rise_of(decode.metric, "vllm:nixl_bytes_transferred_sum"),
        )
        loaded = rise_of(moved, owner, "local_deliver")
        params = prefill.prefill(prompt)
        assert "kvrouterd_handoff" not in params
        assert loaded() == 3 * PAGE_BYTES
        assert decode.complete(prompt, kv_transfer_params=params).is_like(cold)
        eventually(lambda: pulled() == 4 * PAGE_BYTES)  # noqa: B023
        assert sent() == 0
        # This waits until both connectors have let go of the prefill's blocks.
        prefill.forget()


def test_the_decoders_pages_serve_the_next_turn(pair):
    prompt = new_prompt(100)
    answer = pair.second.complete(prompt, 40, kv_transfer_params=pair.first.prefill(prompt))
    pair.second.forget()
    wait_for_router(pair.b)
    turn = prompt + answer.tokens + new_prompt(10)
    hit = pair.first.complete(turn)
    assert hit.cached_tokens == 128
    assert hit.is_like(pair.first.compute(turn))


def test_nixl_hands_over_while_the_nodes_are_down(pair):
    prompt, pulled = new_prompt(100), rise_of(pair.second.metric, "vllm:nixl_bytes_transferred_sum")
    kill(pair.a)
    kill(pair.b)
    answer = pair.second.complete(prompt, kv_transfer_params=pair.first.prefill(prompt))
    assert answer.is_like(pair.first.compute(prompt))
    eventually(lambda: pulled() == 4 * PAGE_BYTES)


def test_an_older_vllm_is_refused_at_the_start(cluster, tmp_path):
    if vllm_version() >= (0, 35):
        pytest.skip("this MultiConnector passes on every handshake")
    (node,) = start_nodes(cluster, 1)
    with beside_nixl(tmp_path, tiny_model(tmp_path, "llama"), node, True) as server:
        assert server.process.wait(600)
        assert "beside NixlConnector needs vLLM 0.35" in server.log
