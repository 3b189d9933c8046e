"""Two SGLang servers behind a gateway, with nothing matched by hand."""

import os
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from tests.engines import chats
from tests.engines.sglang_servers import (
    PAGE_TOKENS,
    VERSIONS,
    hicache_flags,
    node_for_engine,
    server_with_events,
)
from tests.engines.vllm_support import wait_for_router
from tests.gateway.calls import call, chat_body, receive, send, text

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


@pytest.fixture(scope="module", params=VERSIONS[-1:])
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    model = chats.chat_model(folder)
    with Cluster(512 << 20) as cluster, ExitStack() as stack:
        router, servers = cluster.router(), []
        nodes = [node_for_engine(cluster, router) for _ in "ab"]
        for name, node in zip("ab", nodes, strict=True):
            flags = [*hicache_flags(node), "--max-total-tokens", "8192"]
            server = server_with_events(request.param, folder / name, node, flags, model=model)
            servers.append(stack.enter_context(server))
        for server in servers:
            server.wait_ready()
        gateway = chats.start_gateway(cluster, router)
        yield SimpleNamespace(**locals())
        assert "Traceback" not in gateway.log, gateway.log
        for server in servers:
            server.check_log()


def test_later_turns_reach_the_engine_with_their_prefix(fleet):
    chats.check_later_turns_reach_their_prefix(fleet, PAGE_TOKENS)


def test_a_salted_chat_on_the_other_engine_follows_the_gateways_hint(fleet):
    source, target = fleet.nodes
    body = chat_body(text(300), model=fleet.model, max_tokens=6, temperature=0, cache_salt="pepper")
    # A prefill engine answers no request itself.
    gateway = chats.start_gateway(
        fleet.cluster, fleet.router, f"--prefill-url=http://{source.engine_address}"
    )
    cold = receive(
        send(source.engine_address, "/v1/chat/completions", body, {"Content-Type": "application/json"})
    )
    fleet.servers[0].forget()
    wait_for_router(source)
    warm = call(gateway, "/v1/chat/completions", body)
    gateway.stop()
    assert (warm.route["engine"], warm.route["reason"]) == (f"http://{target.engine_address}", "peer")
    assert warm.json["choices"] == cold.json["choices"]
    usage = warm.json["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - PAGE_TOKENS
    assert target.metric("kvrouterd_hints_total", outcome="followed") > 0


def test_prefill_and_decode(fleet):
    for reply in chats.check_prefill_and_decode(fleet):
        assert reply.cached_tokens >= reply.json["usage"]["prompt_tokens"] - PAGE_TOKENS


def test_no_request_fails_when_the_router_a_node_or_an_idle_engine_is_killed(fleet):
    chats.check_no_request_fails_through_kills(
        fleet, lambda: os.killpg(fleet.servers[1].process.pid, signal.SIGKILL)
    )
