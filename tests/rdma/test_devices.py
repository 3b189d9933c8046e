"""Which devices, CPUs and memory a node uses, and what `status` and `doctor` say of them."""

import json
import os
import re
from pathlib import Path

import pytest

from kvrouterd.pools.numa import all_numa_nodes
from tests.forking import ForkedDaemon
from tests.rdma.verbs import PORTS, TIMEOUT_S, check_load, publish, received_packets, start_load
from tests.support import MIB, Engine, command, restart, summary

pytestmark = pytest.mark.rdma
two_numa_nodes = pytest.mark.skipif(len(all_numa_nodes()) < 2, reason="needs two NUMA nodes")


def status(node, *flags):
    return command("status", "--node", node.listen, "--interval=200ms", *flags).stdout


def doctor(node, *flags):
    """In a process of its own, so that UCX reads this test's variables."""
    log = node.folder / "doctor.log"
    log.write_text("")
    arguments = ["doctor", "--json", "--listen", node.listen, "--state-dir", str(node.folder), *flags]
    ForkedDaemon([*arguments, "--host-pool=32MiB"], log, os.environ).wait(TIMEOUT_S)
    (line,) = (line for line in log.read_text().splitlines() if line.startswith("[{"))
    return {each["check"]: each for each in json.loads(line)}


def pool_numa_nodes(node):
    maps = Path(f"/proc/{node.process.pid}/numa_maps").read_text().splitlines()
    return {int(each) for line in maps if "host.pool" in line for each in re.findall(r" N(\d+)=", line)}


def test_one_message_crosses_two_nics(cluster, connect, monkeypatch):
    if len(PORTS) < 2:
        pytest.skip("needs two RDMA ports")
    ports = PORTS[:2]
    monkeypatch.setenv("UCX_NET_DEVICES", ",".join(ports))
    router = cluster.router()
    source, node = (cluster.node(32 * MIB, router, "--require-rdma") for _ in "ab")
    cluster.wait_ready()
    writer, reader = (Engine(connect(each), 1, 16 * MIB) for each in (source, node))
    hashes = publish(writer, reader, 1)
    before = list(map(received_packets, ports))
    check_load(writer, reader, hashes)
    packets = [received_packets(port) - count for port, count in zip(ports, before, strict=True)]
    assert source.metric("kvrouterd_source_messages_total") == 1
    assert min(packets) > sum(packets) / 4 and sum(packets) >= 16 * MIB // 4096
    (report,) = json.loads(status(node, "--json"))["nodes"]
    assert [each["name"] for each in report["devices"] if each["kind"] == "nic"] == ports
    findings = doctor(node, "--router", router.listen, "--require-rdma")
    assert findings["peer"]["level"] == findings["rdma"]["level"] == "ok"
    for text in (report["peers"][0]["transport"], findings["devices"]["what"], findings["peer"]["what"]):
        assert all(port in text for port in ports)


def test_requiring_rdma_refuses_a_start_without_it_and_a_peer_that_has_only_tcp(
    cluster, connect, monkeypatch
):
    router = cluster.router()
    monkeypatch.setenv("UCX_NET_DEVICES", f"{PORTS[0]},lo")
    strict, lenient = (cluster.node(8 * MIB, router, *flags) for flags in (["--require-rdma"], []))
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    source = cluster.node(8 * MIB, router)
    cluster.wait_ready()
    refused = cluster.node(8 * MIB, router, "--require-rdma")
    assert refused.process.wait(TIMEOUT_S) == 1
    assert "--require-rdma is set, but UCX has only" in refused.log
    writer, strict_reader, lenient_reader = (Engine(connect(each), 32) for each in (source, strict, lenient))
    hashes = publish(writer, strict_reader, 32)
    result = start_load(strict_reader, hashes).result()
    assert summary(result) == (0, "unavailable") and "UCX chose tcp/lo" in result.detail
    check_load(writer, lenient_reader, hashes)
    assert "tcp_fallback" in {each["kind"] for each in json.loads(status(lenient, "--json"))["problems"]}


@two_numa_nodes
def test_a_node_is_bound_to_its_numa_node_and_a_restart_moves_its_pages(cluster, connect):
    first, second = all_numa_nodes()[:2]
    node = cluster.node(32 * MIB, None, "--numa-node", str(second))
    node.wait_ready()

    def check_bound_to(numa_node):
        cpus = {
            int(each.name[3:]) for each in Path(f"/sys/devices/system/node/node{numa_node}").glob("cpu[0-9]*")
        }
        threads = os.listdir(f"/proc/{node.process.pid}/task")
        assert len(threads) > 1 and all(os.sched_getaffinity(int(each)) <= cpus for each in threads)
        assert pool_numa_nodes(node) == {numa_node}
        assert json.loads(status(node, "--json"))["nodes"][0]["host_pool_numa_nodes"] == [numa_node]

    check_bound_to(second)
    writer = Engine(client := connect(node), 64)
    hashes = publish(writer, writer, 64)
    client.close()
    restart(node, "--numa-node", str(first))
    check_bound_to(first)
    check_load(writer, Engine(connect(node), 64), hashes)


@two_numa_nodes
def test_status_and_doctor_show_a_pool_that_is_far_from_its_nic(cluster):
    nodes = {each: cluster.node(32 * MIB, None, "--numa-node", str(each)) for each in all_numa_nodes()[:2]}
    cluster.wait_ready()
    reports = {each: json.loads(status(node, "--json")) for each, node in nodes.items()}
    (nic,) = (each for each in reports[min(nodes)]["nodes"][0]["devices"] if each["kind"] == "nic")
    assert nic["name"] == PORTS[0] and nic["numa_node"] in all_numa_nodes()
    name = f"{PORTS[0]} (NUMA {nic['numa_node']})"
    for numa_node, node in nodes.items():
        is_far = numa_node != nic["numa_node"]
        assert any(f"far from {name}" in each["what"] for each in reports[numa_node]["problems"]) == is_far
        assert name in status(node)
        assert (f"far from {name}" in json.dumps(doctor(node))) == is_far
