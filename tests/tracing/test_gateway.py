"""A request's trace through the gateway or the Endpoint Picker, and on through its engine's client."""

import os
from contextlib import ExitStack, closing
from types import SimpleNamespace

import grpc
import pytest

from kvrouterd.cli.cluster import Cluster, free_address
from kvrouterd_client import continue_trace
from tests.conftest import check_clean
from tests.gateway.calls import call, chat, chat_body, start_fleet, text
from tests.gateway.simulated import SimulatedEngine, byte_tokens, vllm_hashes
from tests.gateway.test_picker import CHAT, Exchange
from tests.support import eventually
from tests.tracing.collector import Trace

ENGINE = "gateway.request", "gateway.engine"


class TracedEngine(SimulatedEngine):
    async def _generate(self, request, body):
        with continue_trace(request.headers):
            return await super()._generate(request, body)


@pytest.fixture(scope="module")
def fleet(collector):
    os.environ.update(collector.variables())
    with Cluster() as cluster, ExitStack() as stack:
        engine, address = stack.enter_context(closing(TracedEngine())), free_address()
        gateway, router, _ = start_fleet(cluster, [engine], f"--picker-listen={address}")
        picker = stack.enter_context(grpc.insecure_channel(address))
        yield SimpleNamespace(cluster=cluster, router=router, engine=engine, gateway=gateway, picker=picker)
        check_clean(cluster.daemons)


@pytest.mark.parametrize("listener", ["front", "picker"])
def test_a_callers_trace_reaches_the_node_and_holds_nothing_private(collector, fleet, listener):
    trace, prompt, salt, key = Trace(collector), text(), text(32), text(32)
    headers = trace.headers | {"authorization": f"Bearer {key}", "tracestate": "vendor=state"}
    body = chat_body(prompt, cache_salt=salt)
    if listener == "front":
        assert call(fleet.gateway, CHAT, body, headers).status == 200
    else:
        Exchange(fleet.picker, body, headers=headers).finish()

    assert trace.one(*ENGINE, "client.load", "node.load").service == "kvrouterd-node"
    assert trace.one(*ENGINE, "client.store").attributes["status"] == "ok"
    engine = trace.one(*ENGINE)
    assert (engine.service, engine.events) == ("kvrouterd-gateway", ["first_byte"])
    assert (engine.attributes["http_status"], engine.attributes["status"]) == (200, "ok")
    assert trace.one("gateway.request").attributes == {"route": CHAT, "status": "ok"}
    for step in ("gateway.tokenize", "gateway.match"):
        assert trace.one("gateway.request", "gateway.choose", step).attributes == {"status": "ok"}
    assert fleet.engine.received[-1][1]["tracestate"] == "vendor=state"
    hashes = vllm_hashes(byte_tokens(body), 16, salt)
    for private in (prompt[:32], salt, key, *(each.hex() for each in hashes)):
        assert private.encode() not in collector.received
    assert not any(each in collector.received for each in hashes)


def test_a_request_with_no_trace_begins_one(collector, fleet):
    assert chat(fleet.gateway, text()).status == 200
    trace = Trace(collector)
    trace.id, trace.callers_span_id = fleet.engine.received[-1][1]["traceparent"].split("-")[1], ""
    assert trace.one(*ENGINE, "client.load", "node.load").attributes["status"] == "miss"


def test_failures_are_errors_and_an_unknown_path_is_not_recorded(collector, fleet):
    failed, refused, path = Trace(collector), Trace(collector), text(32)
    fleet.engine.faults.add("error")
    assert chat(fleet.gateway, text(), headers=failed.headers).status == 500
    fleet.engine.faults.clear()
    assert failed.one(*ENGINE).is_error and failed.one("gateway.request").is_error
    assert call(fleet.gateway, f"/{path}", {}, refused.headers).status == 404
    assert refused.one("gateway.request").attributes == {"status": "refused"}
    assert path.encode() not in collector.received


def test_the_sampler_decides_and_the_engine_is_told(collector, fleet, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    gateway = fleet.cluster.gateway(fleet.router)
    gateway.wait_ready()
    eventually(lambda: chat(gateway, text()).status == 200)
    _, trace_id, _, flags = fleet.engine.received[-1][1]["traceparent"].split("-")
    assert not int(flags, 16) & 1
    sampled = Trace(collector)
    assert chat(gateway, text(), headers=sampled.headers).status == 200
    sampled.one(*ENGINE, "client.load", "node.load")
    assert not any(span.trace_id == trace_id for span in collector.spans)


def test_a_prefill_engine_has_a_span_of_its_own(collector, fleet, cluster):
    with closing(TracedEngine()) as prefill, closing(TracedEngine()) as decode:
        flags = f"--prefill-url={prefill.url}", f"--engine-url={decode.url}"
        gateway, trace = cluster.gateway(None, *flags), Trace(collector)
        gateway.wait_ready()
        eventually(lambda: chat(gateway, text(2000)).route.get("prefill"))
        assert chat(gateway, text(2000), headers=trace.headers).route["prefill"]
        for engine, name in ((prefill, "gateway.prefill"), (decode, "gateway.engine")):
            assert trace.one("gateway.request", name).span_id in engine.received[-1][1]["traceparent"]
