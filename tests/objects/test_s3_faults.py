"""A real S3 server that is frozen, killed or refusing, and a writer that is killed."""

import socket
import threading
from contextlib import suppress

import pytest

from tests.objects.test_tier import pin, problems, start, stored
from tests.support import MIB, Engine, claimed, eventually, frozen, kill, summary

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
