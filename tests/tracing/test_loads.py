"""The spans of lookups and loads, across a client and two nodes."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
from opentelemetry.sdk.trace import TracerProvider

from kvrouterd.cli.cluster import Cluster
from kvrouterd_client import continue_trace
from tests.conftest import check_clean
from tests.support import MIB, PAGE_BYTES, Engine, claimed, eventually, flip_bit, frozen, new_hashes, summary
from tests.tracing.collector import Trace

LOAD = "client.load", "node.load"
WIRE = *LOAD, "node.source.peer", "node.wire"


@pytest.fixture(scope="module")
def nodes(collector, tmp_path_factory):
    """The owner has a disk, and exports over HTTP. The plain node does not trace."""
    with Cluster() as cluster:
        router = cluster.router()
        plain = cluster.node(16 * MIB, router)
        with mock.patch.dict(os.environ, collector.variables("http/protobuf", OTEL_SERVICE_NAME="owner")):
            owner = cluster.node(4 * MIB, router, "--disk-pool", f"{tmp_path_factory.mktemp('disk')}=32MiB")
        os.environ.update(collector.variables())
        reader = cluster.node(16 * MIB, router)
        cluster.wait_ready()
        yield SimpleNamespace(owner=owner, reader=reader, plain=plain)
        check_clean(cluster.daemons)


def traced_load(collector, engine, hashes, **options):
    engine.wait_for(hashes)
    with continue_trace((trace := Trace(collector)).headers):
        assert summary(engine.load(hashes, timeout=30, **options)) == (len(hashes), "ok")
    return trace


def test_a_trace_runs_from_the_caller_to_the_owner(collector, nodes, connect):
    writer, reader = (Engine(connect(node), 4, tenant="a-tenant") for node in (nodes.owner, nodes.reader))
    hashes = writer.publish(4)
    trace = traced_load(collector, reader, hashes, keep=False)
    assert reader.has_pages_of(writer, 4)

    send = trace.one(*WIRE, "node.send")
    assert (send.service, send.attributes) == ("owner", {"status": "ok", "pages": 4, "bytes": 4 * PAGE_BYTES})
    wire = trace.one(*WIRE)
    assert (wire.service, wire.attributes["peer"]) == ("kvrouterd-node", nodes.owner.listen)
    assert wire.attributes["transport"].startswith("tcp")
    copy = trace.one("client.load", "client.copy")
    assert (copy.service, copy.attributes["bytes"]) == ("kvrouterd-client", 4 * PAGE_BYTES)
    assert trace.one(*LOAD).attributes == {"status": "ok", "asked_pages": 4, "pages": 4}
    assert not any(span.is_error for span in trace.spans)
    for private in (*hashes, *(each.hex().encode() for each in hashes), b"a-tenant"):
        assert private not in collector.received


def test_a_miss_shows_the_routers_answer_and_is_no_error(collector, nodes, connect):
    engine, trace = Engine(connect(nodes.reader), 2), Trace(collector)
    with continue_trace(trace.headers):
        assert summary(engine.cache.lookup(new_hashes(2))) == (0, "miss")
        assert summary(engine.load(new_hashes(2))) == (0, "miss")
    for path in (("client.lookup", "node.lookup"), LOAD):
        assert trace.one(*path, "node.locate").attributes == {"status": "ok", "owners": 0}
        assert trace.one(*path).attributes == {"status": "miss", "asked_pages": 2, "pages": 0}
    assert not any(span.is_error for span in trace.spans)


def test_the_pool_and_the_disk_are_named(collector, nodes, connect):
    local, remote = Engine(connect(nodes.owner), 40), Engine(connect(nodes.reader), 40)
    stored = [local.publish(40) for _ in range(4)]
    eventually(lambda: claimed(nodes.owner) == 0)
    assert (
        traced_load(collector, local, stored[3][:1]).one(*LOAD, "node.source.pool").attributes["pages"] == 1
    )
    assert (
        traced_load(collector, local, stored[0][:2]).one(*LOAD, "node.source.disk").attributes["pages"] == 2
    )
    stage = traced_load(collector, remote, stored[1][:2]).one(*WIRE, "node.send", "node.stage")
    assert stage.attributes == {"status": "ok", "from_disk": True, "pages": 2}


def test_the_object_store_is_named(collector, nodes, cluster, connect, tmp_path):
    flag = f"--object-store=file://{tmp_path}"
    (first := cluster.node(16 * MIB, None, flag)).wait_ready()
    writer = Engine(connect(first), 2)
    writer.cache.pin(hashes := writer.publish(2), 60).result()
    eventually(lambda: first.metric("kvrouterd_object_store_pages") == 2)
    (second := cluster.node(16 * MIB, None, flag)).wait_ready()
    reader = Engine(connect(second), 2)
    reader.wait_for(hashes)
    span = traced_load(collector, reader, hashes).one(*LOAD, "node.source.object_store")
    assert (span.attributes["pages"], span.attributes["peer"]) == (2, f"file://{tmp_path}")


def test_each_peer_has_a_span_and_a_node_that_does_not_trace_still_serves(collector, nodes, connect):
    first, second, reader = (Engine(connect(node), 4) for node in (nodes.owner, nodes.plain, nodes.reader))
    hashes = new_hashes(4)
    first.store(hashes[:2]).result()
    second.store(hashes, first=2).result()
    trace = traced_load(collector, reader, hashes)
    sources = trace.wait_for(*LOAD, "node.source.peer", count=2)
    assert {span.attributes["peer"]: span.attributes["first_page"] for span in sources} == {
        nodes.owner.listen: 0,
        nodes.plain.listen: 2,
    }
    assert trace.one(*WIRE, "node.send").service == "owner"
    assert traced_load(collector, second, hashes).wait_for("client.load", "client.copy")


def test_a_layerwise_load_has_spans_for_each_band(collector, nodes, connect):
    writer, reader = (Engine(connect(node), 1, MIB) for node in (nodes.plain, nodes.reader))
    trace = traced_load(collector, reader, writer.publish(1), layerwise=True)
    for path in ((*LOAD, "node.source.peer"), ("client.load", "client.copy")):
        eventually(lambda path=path: sum(span.attributes["bytes"] for span in trace.find(*path)) == MIB)
        spans = trace.find(*path)
        assert sorted(span.attributes["band"] for span in spans) == list(range(len(spans)))
        assert len(spans) > 1


def test_a_shared_transfer_and_a_cancelled_load_are_named(collector, nodes, connect):
    writer, reader = Engine(connect(nodes.plain), 2), Engine(connect(nodes.reader), 2)
    reader.wait_for(hashes := writer.publish(2))
    first, second = Trace(collector), Trace(collector)
    with frozen(nodes.plain.process):
        with continue_trace(first.headers):
            cancelled = reader.load(hashes, timeout=30)
        eventually(lambda: claimed(nodes.reader))
        with continue_trace(second.headers):
            joined = reader.load(hashes, timeout=30)
        # The node answers this only after it has started the load.
        reader.cache.lookup([])
        cancelled.cancel()
    assert summary(joined) == (2, "ok")
    assert first.one(*LOAD, "node.source.peer").attributes["status"] == "cancelled"
    assert second.one(*LOAD, "node.source.shared").attributes["peer"] == nodes.plain.listen


def test_a_corrupt_page_is_an_error_of_the_copy(collector, nodes, connect):
    engine, trace = Engine(connect(nodes.reader), 1), Trace(collector)
    hashes = engine.publish(1)
    flip_bit(nodes.reader, engine.kv[0, 0, :64])
    with continue_trace(trace.headers):
        assert summary(engine.load(hashes)) == (0, "corrupt")
    for span in (trace.one("client.load", "client.copy"), trace.one("client.load")):
        assert (span.is_error, span.attributes["status"]) == (True, "corrupt")


def test_plain_calls_are_children_of_the_current_span(collector, nodes, connect):
    engine, trace = Engine(connect(nodes.reader), 1), Trace(collector)
    with TracerProvider(shutdown_on_exit=False).get_tracer("application").start_as_current_span("a") as span:
        engine.load(engine.publish(1)).result()
    context = span.get_span_context()
    trace.id, trace.callers_span_id = f"{context.trace_id:032x}", f"{context.span_id:016x}"
    assert trace.one("client.store").attributes["pages"] == 1
    assert trace.one(*LOAD, "node.source.pool").attributes["pages"] == 1


def test_a_trace_that_is_not_sampled_has_no_spans(collector, nodes, connect):
    engine, unsampled = Engine(connect(nodes.reader), 1), Trace(collector, is_sampled=False)
    hashes = engine.publish(1)
    with continue_trace(unsampled.headers):
        assert summary(engine.load(hashes)) == (1, "ok")
    with continue_trace({"traceparent": "malformed"}):
        assert summary(engine.load(hashes)) == (1, "ok")
    # Each process exports in order.
    traced_load(collector, engine, hashes).one(*LOAD)
    assert not unsampled.spans
