"""What the chart's rollout needs of vLLM."""

import json

import pytest

from tests.engines.vllm_support import Server, connector, new_prompt, start_nodes, tiny_model
from tests.support import command

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


def test_a_request_finishes_after_sigterm_beside_a_drained_node(cluster, tmp_path):
    (node,) = start_nodes(cluster, 1)
    with Server(tmp_path, tiny_model(tmp_path, "llama"), connector(node), "--shutdown-timeout=120") as server:
        server.wait_ready()
        with server.open("/v1/completions", server.body(new_prompt(200), 1000, stream=True)) as stream:
            lines = [stream.readline()]
            assert command("drain", "--no-copy", "--node", node.address).exit_code == 0
            server.process.terminate()
            lines += stream.readlines()
        assert server.process.wait(120) == 0
    assert "draining in-flight requests count=1" in server.log
    *events, end = (line.removeprefix(b"data: ").strip() for line in lines if line.strip())
    choices = [json.loads(each)["choices"][0] for each in events]
    assert sum(len(each["token_ids"]) for each in choices) == 1000
    assert (choices[-1]["finish_reason"], end) == ("length", b"[DONE]")
