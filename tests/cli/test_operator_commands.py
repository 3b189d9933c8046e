import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from kvrouterd.cli import machine
from kvrouterd.cli.cluster import free_address
from kvrouterd.cli.fleet import plain
from kvrouterd.cli.main import cli
from kvrouterd.cli.problems import conclude
from kvrouterd.errors import StartupError
from kvrouterd.transport.interface import TransportError
from kvrouterd_client._protocol.generated.status_pb2 import GetStatusResponse
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from tests.support import (
    MIB,
    Engine,
    RawSession,
    eventually,
    frozen,
    kill,
    new_hashes,
    summary,
    with_transport,
)

COMMAND = [sys.executable, "-m", "kvrouterd"]


def run(*arguments, **variables):
    """In a process of its own, since a command sets the credentials of the whole process."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        env=os.environ | variables,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout) if "--json" in arguments else done.stdout


def kinds(report):
    return {problem["kind"] for problem in report["problems"]}


def test_status_and_doctor_on_a_fleet_with_a_token(cluster, connect, tmp_path):
    (token := tmp_path / "token").write_text("0123456789abcdef")
    router = cluster.router(f"--token-file={token}")
    a, b = (cluster.node(MIB, router, f"--token-file={token}") for _ in "ab")
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 4), Engine(connect(b), 4)
    hashes = writer.publish(4)
    eventually(lambda: router.metric("kvrouterd_router_pages") == 4)
    assert reader.cache.lookup(hashes + new_hashes(1)).pages == 4
    assert summary(reader.load(hashes)) == (4, "ok")
    target = ["--router", router.listen, "--token-file", str(token)]

    with subprocess.Popen(
        [*COMMAND, "status", *target, "--json", "--watch", "--interval=200ms"], stdout=subprocess.PIPE
    ) as watch:
        try:
            report = json.loads(watch.stdout.readline())
            assert report["problems"] == []
            node = {each["address"]: each for each in report["nodes"]}[b.listen]
            assert node["hit_rate"] == 0.8
            assert node["peers"] == [{"address": a.listen, "transport": "tcp/lo"}]
            assert [(pool["tier"], pool["capacity_bytes"]) for pool in node["pools"]] == [("host", MIB)]
            assert [each["identity"]["model"] for each in report["namespaces"]] == ["test"]

            def shows_throughput():
                writer.publish(1)
                return any(
                    each["bytes_per_second"]["store"] for each in json.loads(watch.stdout.readline())["nodes"]
                )

            eventually(shows_throughput)
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0

    for options in ({"page_bytes": 4096}, {"tenant": "[red]\n", "page_bytes": 8192}):
        assert Engine(connect(b), 1, **options).cache.lookup(hashes).pages == 0
    # With no address given, it follows the node's own settings.
    code, text = run(
        "status",
        "--interval=200ms",
        KVROUTERD_LISTEN=a.listen,
        KVROUTERD_ROUTER=router.listen,
        KVROUTERD_TOKEN_FILE=str(token),
    )
    assert code == 0
    assert text.count("cannot share") == 1
    assert all(part in text for part in ("1024", "16384", "tcp/lo", "[red]\\n"))

    code, findings = run("doctor", *target, "--state-dir", a.folder, "--host-pool=1MiB", "--json")
    assert code == 0
    assert {each["check"] for each in findings} >= {
        "ucx",
        "rdma",
        "memlock",
        "devices",
        "numa",
        "state-dir",
        "gpu",
        "socket",
        "router",
    }
    assert sorted(each["what"] for each in findings if each["check"] == "peer") == sorted(
        f"{node.listen} answers over tcp/lo" for node in (a, b)
    )

    code, findings = run(
        "doctor",
        "--router",
        router.listen,
        "--state-dir",
        a.folder,
        "--host-pool=900TiB",
        "--require-rdma",
        "--json",
    )
    failed = {each["check"]: each for each in findings if each["level"] == "fail"}
    assert code == 1
    assert failed.keys() >= {"rdma", "state-dir", "router"}
    assert "token is missing" in failed["router"]["what"]
    assert all(each["fix"] for each in findings if each["level"] != "ok")


def test_status_doctor_and_a_metric_name_each_clients_kernel(cluster, connect, monkeypatch):
    node, best = cluster.node(MIB, None), INSTRUCTION_SETS[0]
    node.wait_ready()
    Engine(connect(node), 1).publish(1)
    monkeypatch.setenv("KVROUTERD_DISABLE_KERNELS", " Native, triton")
    Engine(slow := connect(node), 1).publish(1)
    with RawSession(node) as stranger:
        stranger.tell(1, kernels={"process_id": 9, "names": ['a"b\n']})
        eventually(lambda: run("status", "--node", node.listen, "--interval=200ms")[1].count("unknown") == 1)
        counts = {
            labels["kernel"]: count for labels, count in node.samples("kvrouterd_client_kernels") if count
        }
        assert counts == {best: 1, "numpy": 1, "unknown": 1}
    text = " ".join(run("status", "--node", node.listen, "--interval=200ms")[1].split())
    assert f"{best} 1 {os.getpid()}" in text and f"process {os.getpid()} copies with numpy" in text
    findings = run("doctor", "--listen", node.listen, "--state-dir", node.folder, "--json")[1]
    assert {(each["level"], each["what"]) for each in findings if each["check"] == "kernel"} == {
        ("ok", f"this install has the native kernel, for {best}"),
        ("ok", f"1 client(s) copy with {best}: process {os.getpid()}"),
        ("warn", f"1 client(s) copy with numpy: process {os.getpid()}"),
    }
    slow.close()
    eventually(lambda: node.metric("kvrouterd_client_kernels") == 1)
    monkeypatch.setenv("KVROUTERD_DISABLE_KERNELS", "avx")
    with pytest.raises(ValueError, match="takes native and triton, not 'avx'"):
        connect(node)


def test_an_inventory_that_does_not_arrive_shows_in_status_and_metrics(cluster):
    router = cluster.router()
    node = cluster.node(MIB, router)
    cluster.wait_ready()

    def lag_s():
        return node.metric("kvrouterd_inventory_lag_seconds")

    eventually(lambda: lag_s() == 0)
    with frozen(router.process):
        eventually(lambda: lag_s() > 0.2)
    eventually(lambda: lag_s() == 0)
    kill(router)
    code, report = run(
        "status", "--router", router.listen, "--node", node.listen, "--interval=200ms", "--json"
    )
    assert (code, kinds(report)) == (1, {"unreachable", "inventory_stale", "no_engine"})
    assert lag_s() > 0.2


def namespace(model, clients, kv_format=""):
    identity = {"model": model, "kv_format": kv_format}
    return plain(GetStatusResponse.Namespace(identity=identity, pages=1, clients=clients))


@pytest.mark.parametrize(
    ("state", "kind"),
    [
        ({}, None),
        ({"recent_engine_pages": {"missing": 9, "requests": 1}}, None),
        ({"recent_engine_pages": {"missing": 90, "requests": 20}}, "no_hits"),
        ({"recent_engine_pages": {"missing": 90, "requests": 20, "found": 5}}, None),
        ({"recent_engine_pages": {"missing": 90, "requests": 20}, "pools": []}, "nothing_stored"),
        ({"recent_engine_pages": {"failed": 1, "delivered": 99}}, None),
        ({"clients": 0}, "no_engine"),
        ({"stores": {"full": 2, "ok": 1}}, "pool_full"),
        ({"checksum_failures": 1}, "corruption"),
        ({"client_kernels": [{"process_id": 7, "kernels": ["avx2", "torch"]}]}, "slow_kernel"),
        ({"rdma_ports": 1}, "tcp_fallback"),
        ({"host_pool_numa_nodes": [0, 1]}, "far_pool"),
        ({"host_pool_numa_nodes": [], "devices": []}, None),
        ({"load_pages": {"none": 5}, "link_failures": ["peer b:1: no progress"]}, "link_failed"),
        ({"namespaces": [namespace("m@1", [0]), namespace("m@2", [1])]}, "cannot_share"),
        ({"namespaces": [namespace("m@1", []), namespace("m@2", [1])]}, None),
        ({"namespaces": [namespace("m@1", [0], "a"), namespace("m@1", [1], "b")]}, "cannot_share"),
        ({"namespaces": [namespace("m@1", [0, 1], "stage=0"), namespace("m@1", [0, 2], "stage=1")]}, None),
        ({"namespaces": [namespace("m@1", []), namespace("m@2", [])], "engine_pages": {}}, "cannot_share"),
    ],
)
def test_what_status_concludes(state, kind):
    node = plain(GetStatusResponse(address="a:1", clients=1, engine_pages={"delivered": 0})) | {"error": ""}
    node |= {
        "pools": [{"pages": 1}],
        "rdma_ports": 0,
        "link_failures": [],
        "host_pool_numa_nodes": [0],
        "devices": [{"kind": "nic", "name": "eth0", "numa_node": 0}],
        "client_kernels": [{"process_id": 7, "kernels": ["avx2", "triton"]}],
        "peers": [{"address": "b:1", "transport": "tcp/eth0"}],
    }
    conclude(report := {"routers": [], "nodes": [node | state]}, None)
    assert kinds(report) == {kind} - {None}


def test_doctor_names_each_obstacle_to_rdma_in_turn(tmp_path, monkeypatch):
    """The devices are files in a folder: no RDMA hardware is at hand."""
    settings = SimpleNamespace(require_rdma=False)
    ucx = SimpleNamespace(resources=["tcp/eth0"], has_infiniband_modules=False)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 * MIB, 8 * MIB))

    def finding_with(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
        return machine.check_rdma(settings, ucx, tmp_path)

    assert machine.check_rdma(settings, ucx, tmp_path).level == machine.check_memlock(0).level == "ok"
    port = "sys/class/infiniband/mlx5_0/ports/1/state"
    assert "no port is active: mlx5_0:1 DOWN" in finding_with(port, "1: DOWN\n").what
    assert "cannot be opened" in finding_with(port, "4: ACTIVE\n").what
    assert "PREFER_SYSTEM_LIBRARY" in finding_with("dev/infiniband/uverbs0", "").fix
    ucx.has_infiniband_modules = True
    assert "UCX_NET_DEVICES" in machine.check_rdma(settings, ucx, tmp_path).fix
    ucx.resources.append("rc_verbs/mlx5_0:1")
    assert machine.check_rdma(settings, ucx, tmp_path).level == "ok"
    monkeypatch.setattr("kvrouterd.transport.memlock._is_exempt", lambda: False)
    memlock = machine.check_memlock(64 * MIB)
    assert memlock.level == "fail"
    assert str(64 * MIB) in memlock.what


def test_requiring_rdma_refuses_both_the_start_and_a_link():
    async def scenario(transport):
        with pytest.raises(StartupError, match=r"UCX has only .*tcp/lo"):
            transport.require_rdma()
        with pytest.raises(TransportError, match="UCX chose tcp/lo"):
            transport.sender.connect(transport.receiver.address)

    with_transport(scenario)


def test_health_and_systemd_notifications(cluster, monkeypatch, tmp_path):
    def health(*arguments, **variables):
        result = CliRunner().invoke(
            cli, ["health", "--json", *arguments], env=variables, catch_exceptions=False
        )
        return result.exit_code, json.loads(result.stdout)["error"]

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
        monkeypatch.setenv("WATCHDOG_USEC", "200000")
        node = cluster.node(MIB, None)
        assert manager.recv(64) == b"READY=1"
        assert health("--http", node.http) == (0, "")
        assert [manager.recv(64) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        assert health(KVROUTERD_HTTP=node.http.replace("127.0.0.1", "0.0.0.0")) == (0, "")
        assert "does not speak HTTP" in health("--http", node.listen)[1]
        assert health("router", "--http", free_address(), "--wait=200ms") == (1, "Connection refused")
        while select.select([manager], [], [], 0)[0]:
            manager.recv(64)
        node.process.terminate()
        eventually(lambda: manager.recv(64) == b"STOPPING=1")
        assert node.process.wait(20) == 0
