"""A caller's trace through a gateway and a real vLLM, to the node that holds the prompt's pages."""

import os
from unittest import mock

import pytest

from tests.engines.vllm_support import (
    PAGE_TOKENS,
    Server,
    connector,
    new_prompt,
    start_nodes,
    tiering,
    tiny_model,
    wait_for_router,
)
from tests.gateway.calls import call
from tests.support import eventually
from tests.tracing.collector import Collector, Trace

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

ENGINE = "gateway.request", "gateway.engine"
LOAD = *ENGINE, "client.load"


@pytest.mark.parametrize("kind", ["connector", "tier"])
def test_a_trace_runs_from_the_gateway_to_the_owner(cluster, tmp_path, kind):
    """The connector's reader has its worker in another process than its scheduler."""
    model, prompt = tiny_model(tmp_path, "llama"), new_prompt(4 * PAGE_TOKENS + 5)
    with Collector() as collector, mock.patch.dict(os.environ, collector.variables()):

        def start(node, in_process):
            config = (
                connector(node, lookup_timeout=5, load_timeout=20) if kind == "connector" else tiering(node)
            )
            flags = "--otlp-traces-endpoint", collector.endpoint()
            return Server(tmp_path, model, config, *flags, in_process=in_process)

        with mock.patch("kvrouterd_client._protocol.tracing.start"):  # The tests' own process does not trace.
            a, b = start_nodes(cluster, 2)
            with start(a, True) as writer, start(b, kind == "tier") as reader:
                writer.wait_ready()
                reader.wait_ready()
                stored, loaded = Trace(collector), Trace(collector)
                expected = writer.post("/v1/completions", writer.body(prompt, 8), stored.headers)
                eventually(lambda: sum(each.attributes["pages"] for each in stored.find("client.store")) == 4)
                wait_for_router(a)
                gateway = cluster.gateway(None, f"--engine-url=http://{reader.http}")
                gateway.wait_ready()
                reply = call(gateway, "/v1/completions", reader.body(prompt, 8), loaded.headers)
                assert reply.json["choices"][0]["token_ids"] == expected["choices"][0]["token_ids"]

                assert loaded.wait_for(*ENGINE, "client.lookup", "node.lookup", "node.locate")
                assert loaded.one(*LOAD).attributes["pages"] == 4
                assert loaded.one(*LOAD, "client.copy").attributes["pages"] == 4
                assert loaded.one(*LOAD, "node.load", "node.source.peer", "node.wire", "node.send")
                assert loaded.one(*ENGINE, "llm_request"), "vLLM's own span is beside ours"
