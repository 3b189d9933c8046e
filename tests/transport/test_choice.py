"""Which transport a link between real nodes gets."""

import json
import os
import socket
from pathlib import Path

import pytest

from kvrouterd.cli.cluster import free_address, start_child
from kvrouterd.errors import StartupError
from kvrouterd.serving.security import policy
from tests.certificates import issue_certificates
from tests.serving.test_security import NEW, OLD, as_flags, hint, share, token_file
from tests.support import MIB, Engine, claimed, command, eventually, frozen, kill, restart, summary

TCP = "--transport=tcp", "--tcp-port=0"


@pytest.fixture(autouse=True)
def own_policy(monkeypatch):
    """A command sets the credentials of the whole process."""
    monkeypatch.setattr(policy, "credentials", policy.credentials)


def links(node):
    return {
        labels["transport"]: count for labels, count in node.samples("kvrouterd_peer_transports") if count
    }


def has_ucx(node):
    return "libucp" in Path(f"/proc/{node.process.pid}/maps").read_text()


def peer_findings(router, *flags):
    own = f"--state-dir={router.folder}/doctor", f"--listen={free_address()}"
    findings = json.loads(command("doctor", "--json", "--router", router.listen, *own, *flags).stdout)
    return [each for each in findings if each["check"] in ("peer", "ucx", "transport")]


def test_a_fleet_changes_over_one_node_at_a_time(cluster, connect, monkeypatch):
    monkeypatch.setattr("kvrouterd.cli.cluster.start_child", start_child)
    router = cluster.router()
    router.wait_ready()  # A node warns of a router that is not up yet.
    a, b, old = (cluster.node(MIB, router, *flags) for flags in (TCP, TCP, ()))
    cluster.wait_ready()
    share(connect, a, b)
    assert links(b) == {"tcp": 1} and not has_ucx(a) and not has_ucx(b)
    share(connect, a, old)
    share(connect, old, b)
    assert links(old) == {"tcp/lo": 1} and links(b) == {"tcp": 1, "tcp/lo": 1}
    assert not [line for node in (a, b, old) for line in node.log.splitlines() if "WARNING" in line]

    first, *peers = peer_findings(router, *TCP)
    assert first["check"] == "transport"
    assert sorted((each["level"], each["fix"]) for each in peers) == [
        *[("ok", "")] * 2,
        ("warn", "Give it --transport tcp too."),
    ]
    assert "--transport tcp" in peer_findings(router)[0]["fix"]


def test_a_node_with_tcp_needs_no_ucx(cluster, connect, monkeypatch, tmp_path):
    router = cluster.router()
    old = cluster.node(MIB, router)
    (tmp_path / "ucxx.py").write_text("raise ImportError('libucp.so.0: no such file')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setattr("kvrouterd.cli.cluster.start_child", start_child)
    a, b = (cluster.node(MIB, router, *TCP) for _ in "ab")
    cluster.wait_ready()
    share(connect, a, b)
    for owner, node in ((old, a), (a, old)):
        reader = Engine(connect(node), 4)
        reader.wait_for(hashes := Engine(connect(owner), 4).publish(4))
        result = reader.load(hashes).result()
        assert summary(result) == (0, "unavailable") and "UCX cannot be loaded" in result.detail
    with pytest.raises(StartupError, match=r"libucp.*--transport tcp"):
        cluster.node(MIB, router).wait_ready()


def test_with_tls_pages_are_encrypted_and_never_fall_back_unless_allowed(cluster, connect, tmp_path):
    secure = as_flags(issue_certificates(tmp_path) | token_file(tmp_path / "token", OLD))
    router = cluster.router(*secure)
    a, b, old = (cluster.node(16 * MIB, router, *secure, *flags) for flags in (TCP, TCP, ()))
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 128), Engine(connect(b), 128)
    reader.wait_for(hashes := writer.publish(128))
    assert summary(reader.load(hashes)) == (128, "ok") and reader.has_pages_of(writer, 128)
    assert links(b) == {"tcp+tls": 1}
    for owner, node in ((old, a), (a, old)):
        reader = Engine(connect(node), 4)
        reader.wait_for(hashes := Engine(connect(owner), 4).publish(4))
        result = reader.load(hashes).result()
        assert summary(result) == (0, "unavailable") and "--allow-plaintext-pages" in result.detail
        assert not links(node)
        report = json.loads(
            command("status", "--json", "--interval=200ms", f"--node={node.listen}", *secure).stdout
        )
        assert any("--allow-plaintext-pages" in each["what"] for each in report["problems"])
    restart(a, "--allow-plaintext-pages")
    share(connect, old, a)
    assert links(a) == {"tcp/lo": 1}


def test_the_port_is_known_and_serves_only_holders_of_the_token(cluster, connect, tmp_path):
    port = int(free_address().rpartition(":")[2])
    a = cluster.node(MIB, None, *TCP, f"--tcp-port={port}", *as_flags(token_file(tmp_path / "ours", OLD)))
    outsider = cluster.node(MIB, None, *TCP, *as_flags(token_file(tmp_path / "theirs", NEW)))
    cluster.wait_ready()
    hashes = Engine(connect(a), 4).publish(4)
    assert Engine(connect(outsider), 4).load(hashes, hint=hint(a.listen, hashes)).result().pages == 0
    with socket.create_connection(("127.0.0.1", port), timeout=20) as stranger:
        stranger.send(bytes(32))
        with pytest.raises(ConnectionResetError):
            stranger.recv(1)
    with pytest.raises(StartupError, match=f"{port}, the --tcp-port: Address already in use"):
        cluster.node(MIB, None, *TCP, f"--tcp-port={port}").wait_ready()
    assert peer_findings(a, *TCP, f"--tcp-port={port}")[0]["level"] == "fail"
    checked = json.loads(command("config", "check", "node", "--json", "--listen=127.0.0.1:7410").stdout)
    assert checked["tcp-port"]["value"] == "7412"
    assert "drop one" in str(command("config", "check", "node", *TCP, "--require-rdma").exception)


def test_a_frozen_or_killed_owner_is_a_miss_and_the_link_comes_back(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(96 * MIB, router, *TCP) for _ in "ab")
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 64, MIB), Engine(connect(b), 64, MIB)
    reader.wait_for(hashes := writer.publish(64))
    assert summary(reader.load(hashes[:1], keep=False)) == (1, "ok")
    with frozen(a.process):
        assert summary(reader.load(hashes, timeout=0.5)) == (0, "timeout")
        eventually(lambda: claimed(b) == 0)
    eventually(lambda: claimed(a) == 0)
    eventually(lambda: summary(reader.load(hashes, keep=False)) == (64, "ok"))
    assert reader.has_pages_of(writer, 64)
    load = reader.load(hashes, keep=False)
    kill(a)
    assert reader.has_pages_of(writer, load.result().pages)
    a.start()
    a.wait_ready()
    reader.kv[:] = 0
    eventually(lambda: summary(reader.load(hashes, layerwise=True)) == (64, "ok"))
    assert reader.has_pages_of(writer, 64) and links(b) == {"tcp": 1}
