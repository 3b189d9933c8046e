"""A caller's trace through a real SGLang and its linker, to the node that holds the prompt's pages."""

import os
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from tests.engines import sglang_servers
from tests.engines.sglang_servers import Server, new_prompt
from tests.engines.test_sglang import FLAGS
from tests.support import MIB, eventually, moved
from tests.tracing.collector import Collector, Trace

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


@pytest.fixture
def with_sdk(tmp_path, monkeypatch):
    """SGLang's environment lacks OpenTelemetry's SDK, so it borrows the project's, which is pure Python."""
    packages, borrowed = Path(sysconfig.get_path("purelib")), tmp_path / "packages"
    (borrowed / "google").mkdir(parents=True)
    for path in (*packages.glob("opentelemetry*"), packages / "google/rpc"):
        (borrowed / path.relative_to(packages)).symlink_to(path)
    environment = sglang_servers.environment

    def with_borrowed(version):
        variables = environment(version)
        return variables | {"PYTHONPATH": f"{variables['PYTHONPATH']}:{borrowed}"}

    monkeypatch.setattr(sglang_servers, "environment", with_borrowed)


@pytest.mark.parametrize("pair", ["linker-0.5.23", "linker-1.0.1", "layerwise-1.0.1", "prefetch-1.0.1"])
def test_a_requests_lookup_and_load_are_in_its_trace(cluster, tmp_path, with_sdk, pair):
    kind, version = pair.split("-")
    with Collector() as collector, mock.patch.dict(os.environ, collector.variables()):
        node = cluster.node(256 * MIB, None)
        node.wait_ready()
        endpoint = collector.endpoint().removeprefix("http://")
        flags = [*FLAGS[kind](node), "--enable-trace", "--otlp-traces-endpoint", endpoint]
        with Server(version, tmp_path / "server", flags) as server:
            server.wait_ready()
            prompt, trace = new_prompt("traced"), Trace(collector)
            expected = server.generate(prompt)
            eventually(lambda: moved(node, "store"))
            server.forget()
            answer = server.generate(prompt, external_trace_header=trace.headers)
            assert answer["text"] == expected["text"] and answer["meta_info"]["cached_tokens"]

            # SGLang's span of the request is the caller's child, and the parent of ours.
            eventually(lambda: any(span.parent_id == trace.callers_span_id for span in trace.spans))
            (request,) = {span.name for span in trace.spans if span.parent_id == trace.callers_span_id}
            assert trace.wait_for(request, "client.lookup", "node.lookup")
            assert trace.wait_for(request, "client.load", "node.load", "node.source.pool")
            assert trace.wait_for(request, "client.load", "client.copy")
            server.check_log()
