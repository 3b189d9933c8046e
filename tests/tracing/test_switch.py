"""What turns tracing on, and what a process does when tracing cannot work."""

import os
import socket
import subprocess
import sys
from unittest import mock

import pytest

from kvrouterd.cli.cluster import Cluster, start_child
from tests.support import MIB, eventually
from tests.tracing.collector import PROTOCOLS, Collector

# It prints whether OpenTelemetry was imported, and exits once its input is closed.
ENGINE = """
import sys, numpy
if "lacks_extra" in sys.argv:
    sys.modules["opentelemetry"] = None
from kvrouterd_client import Client, continue_trace
if "with_daemons" in sys.argv:
    import kvrouterd.cli.daemons, kvrouterd.gateway.daemon, kvrouterd.node.daemon
for _ in range(2):
    with Client(sys.argv[1]) as client, continue_trace({"traceparent": f"00-{1:032x}-{1:016x}-01"}):
        cache = client.register(model="m", page_tokens=1, layers=[numpy.ones((1, 64))])
        assert cache.store([b"a" * 8], [0], 30).result().pages == 1
        assert all(cache.load([b"a" * 8], [0], 30).result().pages == 1 for _ in range(20))
print(bool(sys.modules.get("opentelemetry")), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def node(collector):
    with Cluster() as cluster:
        cluster.node(MIB, None).wait_ready()
        yield cluster.daemons[0]


def run_engine(node, variables, *words):
    command = [sys.executable, "-c", ENGINE, node.address, *words]
    return subprocess.run(
        command, env=os.environ | variables, input="", capture_output=True, text=True, timeout=60, check=True
    )


def test_opentelemetry_is_not_imported_while_tracing_is_off(collector, node):
    for variables, words in (
        ({}, ["with_daemons"]),
        (collector.variables(OTEL_SDK_DISABLED="True"), []),
        (collector.variables(OTEL_TRACES_EXPORTER="none"), []),
    ):
        ended = run_engine(node, variables, *words)
        assert (ended.stdout, ended.stderr) == ("False\n", "")


def test_a_missing_extra_or_a_bad_protocol_is_one_warning(collector, node):
    (line,) = run_engine(node, collector.variables(), "lacks_extra").stderr.splitlines()
    assert "tracing is off" in line and "pip install 'kvrouterd-client[tracing]'" in line
    variables = collector.variables(OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/json")
    (line,) = run_engine(node, variables).stderr.splitlines()
    assert "must be grpc or http/protobuf, not 'http/json'" in line


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_collector_that_never_answers_holds_up_no_load_and_no_exit(collector, cluster, protocol):
    """The exporter would wait an hour, and its queue holds four spans."""
    with Collector() as silent:
        silent.may_answer.clear()
        limits = {"OTEL_BSP_MAX_QUEUE_SIZE": "4", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4"}
        variables = silent.variables(protocol, OTEL_EXPORTER_OTLP_TIMEOUT="3600", **limits)
        # A forked daemon would skip the exit that is being tested.
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch("kvrouterd.cli.cluster.start_child", start_child),
        ):
            node = cluster.node(MIB, None)
        node.wait_ready()
        command = [sys.executable, "-c", ENGINE, node.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | variables, **pipes) as engine:
            try:
                assert engine.stdout.readline() == "True\n"
                eventually(lambda: len({span.service for span in silent.spans}) == 2)
                engine.stdin.close()
                node.process.terminate()
                assert (engine.wait(20), node.process.wait(20)) == (0, 0)
            finally:
                engine.kill()


def test_a_collector_that_refuses_connections_fails_nothing(collector, node):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        assert run_engine(node, collector.variables(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)).stdout == "True\n"
