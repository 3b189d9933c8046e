"""Two `vllm serve` processes behind a gateway, with nothing matched by hand."""

import os
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from tests.engines import chats
from tests.engines.vllm_support import PAGE_TOKENS, connector, node_for_engine, server_with_events
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    model = chats.chat_model(folder)
    with Cluster(512 << 20) as cluster, ExitStack() as stack:
        router, servers = cluster.router(), []
        nodes = [node_for_engine(cluster, router) for _ in "ab"]
        for node in nodes:
            config = connector(node, lookup_timeout=5, load_timeout=20)
            server = server_with_events(folder, model, node, config, in_process=True, takes_text=True)
            servers.append(stack.enter_context(server))
        for server in servers:
            server.wait_ready()
        gateway = chats.start_gateway(cluster, router)
        yield SimpleNamespace(**locals())
        assert "Traceback" not in gateway.log, gateway.log


def test_later_turns_reach_the_engine_with_their_prefix(fleet):
    chats.check_later_turns_reach_their_prefix(fleet, PAGE_TOKENS)


def test_prefill_and_decode(fleet):
    replies = chats.check_prefill_and_decode(fleet)
    eventually(lambda: fleet.servers[1].ended("take") == len(replies))


def test_no_request_fails_when_the_router_a_node_or_an_idle_engine_is_killed(fleet):
    chats.check_no_request_fails_through_kills(
        fleet, lambda: os.killpg(fleet.servers[1].process.pid, signal.SIGKILL)
    )
