import signal
import stat
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvrouterd.cli.cluster import free_address
from kvrouterd.serving.settings.values import size_bytes
from tests.support import MIB, Engine, summary


def error_of(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "kvrouterd", *arguments], capture_output=True, text=True, timeout=60
    )
    assert done.returncode in (1, 2)
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 << 30), ("8Gi", 8 << 30), ("1.5 MB", 1_500_000), ("4096", 4096)]
)
def test_sizes(text, size):
    assert size_bytes(text) == size


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host-pool", "lots"], "'lots' is not a size"),
        (["--host-pool", "0"], "at least 4KiB"),
        (["--host-pool", "900TiB"], "free: lower --host-pool"),
        (["--router", "7400"], "not HOST:PORT"),
        (["--require-rdma"], "--require-rdma is set, but UCX has only"),
        (["--numa-node", "-1"], "not the number of a NUMA node"),
        (["--numa-node", "9999"], "there is no such NUMA node"),
        (["--http", "127.0.0.1:99999"], "between 1 and 65535"),
        (["--advertise", "0.0.0.0:7410"], "cannot advertise the wildcard"),
        (["--listen", "0.0.0.0:7410", "--advertise", "127.0.0.1:7410"], "--insecure"),
        (["--state-dir", "/dev/null/pool"], "cannot create the host pool"),
        (["--socket", "/dev/shm/" + "s" * 120], "too long"),
    ],
)
def test_bad_flags_get_one_line(cluster, flags, cause):
    defaults = ["--state-dir", str(cluster.folder), "--host-pool", "1MiB"]
    assert cause in error_of("node", *defaults, "--listen", free_address(), "--http", free_address(), *flags)
    assert not list(cluster.folder.iterdir())


def test_a_second_daemon_cannot_take_what_the_first_has(connect, fleet, cluster):
    own = {
        "--state-dir": cluster.folder,
        "--listen": free_address(),
        "--http": free_address(),
        "--host-pool": MIB,
    }
    for taken, cause in (
        ({"--state-dir": fleet.a.folder}, "another node is using"),
        ({"--socket": fleet.a.folder / "node.sock"}, "another daemon is listening"),
        ({"--listen": fleet.a.listen}, "already in use"),
        ({"--http": fleet.a.http}, "already in use"),
    ):
        assert cause in error_of("node", *(f"{flag}={value}" for flag, value in (own | taken).items()))
    assert Engine(connect(fleet.a), 1).publish(1)


def test_health_and_reflection(fleet):
    for target, service in (
        (fleet.router.listen, "RouterService"),
        (fleet.a.listen, "PeerService"),
        (fleet.a.address, "EngineService"),
    ):
        with grpc.insecure_channel(target) as channel:
            for name in ("", f"kvrouterd.v1.{service}"):
                answer = health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest(service=name)
                )
                assert answer.status == health_pb2.HealthCheckResponse.SERVING
            database = ProtoReflectionDescriptorDatabase(channel)
            assert name in database.get_services()
            assert database.FindFileContainingSymbol(name).service[0].name == service
    assert fleet.a.get("/healthz") == fleet.router.get("/readyz") == "ok\n"


def test_a_fresh_node_has_its_metrics_and_stops_cleanly(connect, cluster):
    router = cluster.router()
    node, peer = cluster.node(MIB, router), cluster.node(MIB, router)
    cluster.wait_ready()
    for op in ("store", "local_deliver", "remote_deliver", "source_write"):
        assert node.metric("kvrouterd_transfer_bytes_total", op=op) == 0
    for name in (
        "claimed_pages",
        "operations_total",
        "operation_seconds_count",
        "evicted_pages_total",
        "peers",
    ):
        assert node.metric(f"kvrouterd_{name}") == 0
    assert node.metric("kvrouterd_pool_capacity_bytes") == MIB
    assert node.metric("kvrouterd_build_info", role="node") == 1
    for name in ("host.pool", "node.sock", "signal.sock"):
        assert stat.S_IMODE((node.folder / name).stat().st_mode) & 0o077 == 0

    hashes, reader = Engine(connect(node), 2).publish(2), Engine(connect(peer), 2)
    reader.wait_for(hashes)
    assert summary(reader.load(hashes)) == (2, "ok")
    for daemon, number in ((peer, signal.SIGTERM), (router, signal.SIGTERM), (node, signal.SIGINT)):
        daemon.process.send_signal(number)
        assert daemon.process.wait(20) == 0
        assert [path.name for path in daemon.folder.iterdir() if path.stem != "host"] == ["log"]
        assert "ERROR" not in daemon.log
