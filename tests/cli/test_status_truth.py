"""`status` and `doctor` name each fault of real daemons, and raise no false alarm."""

import json
import os
import resource
import shutil

import pytest

from kvrouterd.serving.address import Address
from kvrouterd.serving.routers import Routers
from kvrouterd.serving.security import policy
from kvrouterd_client import HashRecipe
from tests.forking import fork_daemon
from tests.support import MIB, PAGE_BYTES, Engine, command, eventually, new_hashes, restart, summary


@pytest.fixture(autouse=True)
def forked_with_own_policy(monkeypatch):
    """A command sets the credentials of the whole process."""
    monkeypatch.setattr("kvrouterd.cli.cluster.start_child", fork_daemon)
    monkeypatch.setattr(policy, "credentials", policy.credentials)


def status(*flags):
    return json.loads(command("status", "--json", "--interval=200ms", *flags).stdout)


def problems(*flags):
    return {each["kind"]: each["what"] for each in status(*flags)["problems"]}


def doctor(node, *flags):
    own = f"--listen={node.listen}", f"--state-dir={node.folder}", "--host-pool=1MiB"
    findings = json.loads(command("doctor", "--json", "--transport=tcp", "--tcp-port=0", *own, *flags).stdout)
    return [(each["level"], each["what"]) for each in findings if each["level"] != "ok"]


def start_vllm(connect, node, seed=b""):
    """As vLLM's connector does: a scheduler that reports, and a worker that learns its model late."""
    scheduler, worker = connect(node), connect(node)
    recipe = HashRecipe(page_tokens=16, test_hash=b"x", engine="vllm", first_parent=seed)
    scheduler.report_engine(model="org/m@1", recipe=recipe, served_names=["chat"])
    engines = [Engine(worker, 4, model="vllm@starting"), Engine(worker, 4, model="org/m@1")]
    engines.append(Engine(scheduler, 4, model="org/m@1"))
    for engine in engines[1:]:
        assert engine.cache.lookup(new_hashes(4)).pages == 0
    return engines


def test_one_vllm_is_one_engine_and_a_cold_start_is_no_problem(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(4 * MIB, router) for _ in "ab")
    cluster.wait_ready()
    engines = start_vllm(connect, a), start_vllm(connect, b)
    assert summary(engines[0][1].cache.offer("request", [0], tokens=3)) == (1, "ok")
    report = status("--router", router.listen)
    assert report["problems"] == []
    assert [len(node["engines"]) for node in report["nodes"]] == [1, 1]
    assert [each["identity"]["model"] for each in report["namespaces"]] == ["org/m@1"]

    seeded = start_vllm(connect, b, seed=b"42")
    assert seeded and "hash seed is" in problems("--router", router.listen)["recipes_differ"]


def test_status_has_each_tenants_and_models_bytes_pins_quota_and_tokens(cluster, connect):
    node = cluster.node(4 * MIB, None, "--tenant-quota=red=1MiB")
    node.wait_ready()
    red, plain = Engine(connect(node), 4, tenant="red"), Engine(connect(node), 4)
    assert summary(red.cache.pin(red.publish(4)[:3], 60)) == (3, "ok")
    plain.publish(2)
    (report,) = status("--node", node.listen)["nodes"]
    assert report["quotas"] == [{"tenant": "red", "limit_bytes": MIB, "used_bytes": 4 * PAGE_BYTES}]
    fields = "tenant", "size_bytes", "pinned_bytes", "tokens", "pool_tokens"
    assert [tuple(map(each.get, fields)) for each in report["models"]] == [
        ("", 2 * PAGE_BYTES, 0, 32, {"host": 1024}),
        ("red", 4 * PAGE_BYTES, 3 * PAGE_BYTES, 64, {"host": 1024}),
    ]
    text = " ".join(command("status", "--node", node.listen, "--interval=200ms").stdout.split())
    assert "red test 256.0 KiB 192.0 KiB 64 host 1,024" in text
    assert "red 256.0 KiB 192.0 KiB 256.0 KiB 1.0 MiB" in text


def test_an_idle_client_after_a_restart_is_a_note_and_no_problem(cluster, connect):
    node = cluster.node(MIB, None)
    node.wait_ready()
    assert problems("--node", node.listen).keys() == {"no_engine"}
    Engine(connect(node), 1).publish(1)
    restart(node)
    report = status("--node", node.listen)
    assert report["problems"] == [] and "since its restart" in report["notes"][0]


@pytest.mark.parametrize("name", ["node.sock", "host.pool"])
def test_a_deleted_file_fails_the_health_checks_and_is_named(cluster, name):
    node = cluster.node(MIB, None)
    node.wait_ready()
    (node.folder / name).unlink()
    assert name in problems("--node", node.listen)["state_deleted"]
    assert any(level == "fail" and f"{name} was deleted" in what for level, what in doctor(node))
    for flags in ((), ("--live",)):
        result = command("health", "--http", node.http, *flags)
        assert result.exit_code == 1 and f"{name} was deleted" in result.stdout


@pytest.mark.parametrize("name", ["host.pages", "disk.pages", "disk.pool"])
def test_a_deleted_file_that_only_a_restart_needs_is_named(cluster, tmp_path, name):
    node = cluster.node(MIB, None, f"--disk-pool={tmp_path}=8MiB")
    node.wait_ready()
    assert "state_deleted" not in problems("--node", node.listen)
    ((tmp_path if name.startswith("disk") else node.folder) / name).unlink()
    assert f"{name} was deleted" in problems("--node", node.listen)["state_deleted"]
    assert command("health", "--http", node.http).exit_code == 0


def test_ucx_without_a_network_is_named(cluster, monkeypatch):
    monkeypatch.undo()  # UCX reads its variables as it loads.
    monkeypatch.setenv("UCX_NET_DEVICES", "mlx5_99:1")
    node = cluster.node(MIB, None, "--transport=ucx")
    node.wait_ready()
    assert "UCX_NET_DEVICES=mlx5_99:1" in problems("--node", node.listen)["no_network"]
    assert "no network transport" in node.log


def test_a_folder_that_defeats_the_file_mode_is_named(cluster):
    cluster.folder.chmod(0o711)
    node = cluster.node(MIB, None, "--file-mode=660")
    node.wait_ready()
    assert "file_mode" not in problems("--node", node.listen)
    node.folder.chmod(0o700)
    what = f"{node.folder} has mode 700, so its group cannot use --file-mode 660"
    assert what in problems("--node", node.listen)["file_mode"]
    assert doctor(node, "--file-mode=660").count(("warn", what)) == 1
    restart(node)
    assert f"chmod g+x {node.folder}" in node.log


def test_a_disk_that_takes_no_pages_is_named(cluster, connect, tmp_path):
    node = cluster.node(MIB, None, f"--disk-pool={tmp_path}/disk=64MiB")
    node.wait_ready()
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (2 * MIB, 2 * MIB))
    engine = Engine(connect(node), 4)
    eventually(lambda: engine.store(new_hashes(4)).result() and node.metric("kvrouterd_disk_errors_total"))
    assert "File too large" in problems("--node", node.listen)["disk_degraded"]

    (tmp_path / "file").touch()
    findings = doctor(node, f"--disk-pool={tmp_path}/file/disk=64MiB")
    assert any(level == "fail" and "cannot write the disk pool" in what for level, what in findings)
    too_much = 2 * shutil.disk_usage(tmp_path).total
    findings = doctor(node, f"--disk-pool={tmp_path}/other={too_much}")
    assert any(level == "warn" and "the disk pool needs" in what for level, what in findings)


def test_a_node_that_the_router_refuses_is_named(cluster, tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).write_text(os.urandom(16).hex())
    router = cluster.router(ours := f"--token-file={tmp_path}/ours")
    cluster.node(MIB, router, f"--token-file={tmp_path}/theirs")
    cluster.wait_ready()
    wanted = "refuses a node at 127.0.0.1 for its token"
    eventually(lambda: wanted in problems("--router", router.listen, ours).get("node_refused", ""))


def test_a_names_other_address_family_is_not_expected_but_its_other_replicas_are():
    v4, replica, v6 = (Address(host, 7400) for host in ("10.0.0.1", "10.0.0.2", "fd00::1"))
    routers = Routers([name := Address("router", 7400)])
    routers._found[name] = {v4, replica, v6}
    assert routers.expected({v4}.__contains__) == {v4, replica}
    assert routers.expected({v6}.__contains__) == {v6}
    assert routers.expected(lambda _: False) == {v4, replica, v6}


def test_doctor_says_that_the_node_is_drained(cluster):
    node = cluster.node(MIB, None)
    node.wait_ready()
    command("drain", "--node", node.address)
    assert any(level == "warn" and "is drained" in what for level, what in doctor(node))
