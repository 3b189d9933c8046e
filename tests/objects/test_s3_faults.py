"""A real S3 server that is frozen, killed, throttling or refusing, and a writer that is killed."""

import http.client
import socket
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.objects.test_tier import pin, problems, start, stored
from tests.support import MIB, Engine, claimed, command, eventually, frozen, kill, summary

pytestmark = pytest.mark.s3


class HalfwayProxy:
    """Passes connections on to the server, and holds each upload once a megabyte of it has passed."""

    def __init__(self, endpoint):
        self._target = "127.0.0.1", int(endpoint.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_halfway, self.may_go_on = threading.Event(), threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.may_go_on.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while caller := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=(caller,), daemon=True).start()

    def _serve(self, caller):
        with caller, suppress(OSError), socket.create_connection(self._target) as server:
            threading.Thread(target=self._pass, args=(server, caller, False), daemon=True).start()
            self._pass(caller, server, True)

    def _pass(self, source, sink, holds):
        passed_bytes = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
                if holds and (passed_bytes := passed_bytes + len(data)) > MIB:
                    self.is_halfway.set()
                    self.may_go_on.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def proxy(s3, monkeypatch):
    proxy = HalfwayProxy(s3.server.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    yield proxy
    proxy.close()


class RefusingHandler(BaseHTTPRequestHandler):
    """Passes a request on to the server, unless `refusal` gives a status and an S3 error code for it."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := self.server.refusal(self.command, self.path):
            status, headers, data = refusal[0], [], f"<Error><Code>{refusal[1]}</Code></Error>".encode()
        else:
            with closing(http.client.HTTPConnection(self.server.target, timeout=60)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                response = server.getresponse()
                status, headers, data = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_DELETE = answer


@pytest.fixture
def gate(s3, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHandler) as gate:
        gate.target, gate.refusal = s3.server.endpoint.removeprefix("http://"), lambda *_: None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{gate.server_port}")
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        yield gate
        gate.shutdown()


def degraded(node):
    return node.metric("kvrouterd_object_store_degraded")


def test_a_throttling_server_is_a_miss_and_a_problem_until_it_relents(cluster, connect, s3, gate):
    first = start(cluster, s3)
    writer = Engine(connect(first), 4)
    hashes = pin(writer, 4)
    first.stop()
    node = start(cluster, s3)
    reader, local = Engine(connect(node), 4), Engine(connect(node), 4)
    reader.wait_for(hashes)
    gate.refusal = lambda *_: (503, "SlowDown")
    result = reader.load(hashes, timeout=60).result()
    assert summary(result) == (0, "unavailable") and "SlowDown" in result.detail
    assert summary(local.load(pin(local, 4))) == (4, "ok") and reader.cache.lookup(hashes).pages == 0
    eventually(lambda: node.metric("kvrouterd_object_store_calls_total", op="write", outcome="error"))
    assert degraded(node) and "503 Service Unavailable (SlowDown)" in problems(node)["object_store"]
    gate.refusal = lambda *_: None
    eventually(lambda: stored(node) == 8 and not degraded(node), 60)
    assert summary(reader.load(hashes)) == (4, "ok") and reader.has_pages_of(writer, 4)


def test_a_clear_that_is_throttled_fails(cluster, connect, s3, gate):
    node = start(cluster, s3)
    pin(Engine(connect(node), 4), 4)
    eventually(lambda: stored(node) == 4)
    gate.refusal = lambda method, _: method != "GET" and (503, "SlowDown")
    result = command("clear", "--model=test", "--node", node.address)
    assert result.exit_code and "SlowDown" in result.output and len(s3.sizes()) == 1
    gate.refusal = lambda *_: None
    assert command("clear", "--model=test", "--node", node.address).exit_code == 0 and not s3.sizes()


def test_a_full_store_is_still_read(cluster, connect, s3, gate):
    first = start(cluster, s3)
    hashes = pin(writer := Engine(connect(first), 4), 4)
    first.stop()
    gate.refusal = lambda method, _: method == "PUT" and (507, "XMinioStorageFull")
    node = start(cluster, s3)
    pin(reader := Engine(connect(node), 4), 4)
    eventually(lambda: degraded(node))
    assert "StorageFull" in problems(node)["object_store"]
    assert summary(reader.load(hashes)) == (4, "ok") and reader.has_pages_of(writer, 4)


def test_one_object_that_cannot_be_read_costs_only_its_own_pages(cluster, connect, s3, gate):
    first = start(cluster, s3)
    writer = Engine(connect(first), 4)
    archived = pin(writer, 4)
    eventually(lambda: stored(first) == 4)
    (name,) = s3.sizes()
    hashes = pin(writer, 4)
    first.stop()
    earlier = start(cluster, s3)
    eventually(lambda: stored(earlier) == 8)
    gate.refusal = lambda _, path: path.endswith(name) and (403, "InvalidObjectState")
    assert summary(Engine(connect(earlier), 4).load(archived)) == (0, "unavailable")
    for node in (earlier, start(cluster, s3)):
        reader = Engine(connect(node), 4)
        reader.wait_for(hashes)
        assert summary(reader.load(archived)) == (0, "miss")
        assert summary(reader.load(hashes)) == (4, "ok") and reader.has_pages_of(writer, 4)
        assert "InvalidObjectState" in problems(node)["object_store"]


def test_a_writer_killed_in_mid_upload_leaves_no_object(cluster, connect, s3, proxy):
    node = start(cluster, s3, pool_bytes=128 * MIB)
    hashes = pin(Engine(connect(node), 1, 32 * MIB), 1)
    assert proxy.is_halfway.wait(60) and claimed(node) == 0
    kill(node)
    proxy.may_go_on.set()
    other = start(cluster, s3, pool_bytes=128 * MIB)
    reader = Engine(connect(other), 1, 32 * MIB)
    later = pin(reader, 1)
    eventually(lambda: stored(other) == 1, 60)
    assert len(s3.sizes()) == 1 and summary(reader.load(hashes)) == (0, "miss") and later


@pytest.mark.parametrize("is_cleared", [False, True], ids=["evicted", "cleared"])
def test_only_a_clear_takes_back_an_upload(cluster, connect, s3, proxy, is_cleared):
    node = start(cluster, s3, pool_bytes=32 * MIB)
    writer, other = Engine(connect(node), 1, 4 * MIB), Engine(connect(node), 8, 4 * MIB, model="other")
    assert summary(writer.load(writer.publish(1))) == (1, "ok") and proxy.is_halfway.wait(60)
    if is_cleared:
        assert command("clear", "--model=test", "--node", node.address).exit_code == 0 and writer.publish(1)
    else:
        eventually(lambda: claimed(node) == 0)
        other.publish(8)
    proxy.may_go_on.set()
    # Objects are written one at a time, so this one marks the end of the first.
    pin(Engine(connect(node), 4, model="marker"), 4)
    eventually(lambda: stored(node) >= 4)
    assert len(s3.sizes()) == (1 if is_cleared else 2)


def test_a_server_killed_in_mid_upload_gets_the_object_once_it_is_back(cluster, connect, s3, proxy):
    node = start(cluster, s3, pool_bytes=128 * MIB)
    writer = Engine(connect(node), 1, 32 * MIB)
    hashes = pin(writer, 1)
    assert proxy.is_halfway.wait(60)
    s3.server.kill()
    proxy.may_go_on.set()
    eventually(lambda: node.metric("kvrouterd_object_store_degraded") == 1, 60)
    assert summary(writer.load(hashes)) == (1, "ok") and "object_store" in problems(node)
    s3.server.start()
    eventually(lambda: stored(node) == 1 and not node.metric("kvrouterd_object_store_degraded"), 90)
    reader = Engine(connect(start(cluster, s3, pool_bytes=128 * MIB)), 1, 32 * MIB)
    reader.wait_for(hashes)
    assert summary(reader.load(hashes, timeout=60)) == (1, "ok") and reader.has_pages_of(writer, 1)


def test_a_frozen_server_holds_up_no_lookup_and_no_other_tier(cluster, connect, s3):
    first = start(cluster, s3)
    writer = Engine(connect(first), 64)
    hashes = pin(writer, 64)
    first.stop()
    router = cluster.router()
    node, peer = start(cluster, s3, router=router), cluster.node(16 * MIB, router)
    cluster.daemons[-1].wait_ready()
    reader, neighbour = Engine(connect(node), 64), Engine(connect(peer), 64)
    reader.wait_for(hashes), reader.wait_for(theirs := neighbour.publish(64))
    with frozen(s3.server.process):
        assert reader.cache.lookup(hashes).pages == 64
        stuck = Engine(connect(node), 64).load(hashes, timeout=60)
        assert summary(reader.load(theirs)) == (64, "ok") and reader.has_pages_of(neighbour, 64)
        assert summary(stuck) == (0, "unavailable") and "no answer in 3 s" in stuck.result().detail
        assert reader.cache.lookup(hashes).pages == 0 and "no answer" in problems(node)["object_store"]
        eventually(lambda: claimed(node) == 0)
    eventually(lambda: summary(reader.load(hashes)) == (64, "ok"), 60)
    assert reader.has_pages_of(writer, 64)


def test_wrong_credentials_are_named_and_not_shown(cluster, connect, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    node = start(cluster, s3)
    eventually(lambda: node.metric("kvrouterd_object_store_degraded") == 1)
    assert "403" in problems(node)["object_store"] and "not-the-secret" not in node.log
