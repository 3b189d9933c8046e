"""NUMA binding as far as any machine can show it. tests/rdma has two NUMA nodes, and NICs on each."""

import os
from types import SimpleNamespace

import pytest

from kvrouterd.cli import machine
from kvrouterd.cli.fleet import plain
from kvrouterd.errors import StartupError
from kvrouterd.pools import numa, topology
from tests.support import MIB


@pytest.fixture
def devices_of(tmp_path):
    """The devices are files in a folder: no GPU or RDMA hardware is at hand."""
    for link, bus_id, below, numa_node in (
        ("class/infiniband/mlx5_0", "0000:17:00.0", "infiniband/mlx5_0", 0),
        ("class/infiniband/mlx5_1", "0000:b1:00.0", "infiniband/mlx5_1", 1),
        ("class/net/eth0", "0000:00:03.0", "virtio0/net/eth0", -1),
        ("bus/pci/devices/0000:ca:00.0", "0000:ca:00.0", "", 1),
    ):
        device = tmp_path / "sys/devices" / bus_id
        (device / below).mkdir(parents=True)
        (device / "numa_node").write_text(f"{numa_node}\n")
        (tmp_path / "sys" / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys" / link).symlink_to(device / below)
    (tmp_path / "proc/driver/nvidia/gpus/0000:ca:00.0").mkdir(parents=True)
    return lambda nics, gpu_pools=(): plain(topology.describe_devices(nics, gpu_pools, tmp_path))


def warnings(devices, running_numa_nodes):
    findings = machine.check_placement(SimpleNamespace(numa_node=None), devices, running_numa_nodes)
    return [(each.what.partition("far from ")[2], each.fix) for each in findings if each.level != "ok"]


def test_a_pool_is_far_from_a_kind_of_device_if_none_is_on_its_numa_node(devices_of):
    fix = "Give it --numa-node 1."
    both = devices_of(["mlx5_0:1", "mlx5_1:1"])
    assert warnings(both, [1]) == []
    assert warnings(both, [0]) == warnings(both, [0, 1]) == [("0000:ca:00.0 (NUMA 1)", fix)]
    assert warnings(devices_of(["mlx5_1:1"]), [0])[0] == ("mlx5_1:1 (NUMA 1)", fix)
    assert warnings(devices_of(["eth0", "lo"]), [1]) == []
    ((what, fix),) = warnings(devices_of(["mlx5_0:1"]), [1])
    assert what == "mlx5_0:1 (NUMA 0)" and "No NUMA node has both" in fix


def test_with_a_gpu_pool_only_its_gpus_count(devices_of, monkeypatch):
    monkeypatch.setattr(topology, "_bus_id", {"cuda:0": "0000:ca:00.0", "cuda:1": ""}.get)
    assert devices_of([], ["cuda:0", "cuda:1", "cpu"]) == [
        {"kind": "gpu", "name": "cuda:0", "numa_node": 1},
        {"kind": "gpu", "name": "cuda:1", "numa_node": -1},
    ]


def test_a_numa_node_without_room_or_cpus_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "_NODES", tmp_path)
    cpu = min(os.sched_getaffinity(0))
    for name in (f"node0/cpu{cpu}", "node0/cpu99999", "node1"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "node0/meminfo").write_text("Node 0 MemTotal:    2048 kB\n")
    assert numa.usable_cpus(0, MIB) == {cpu}
    for numa_node, cause in enumerate(("has 2097152 bytes", "none of its CPUs", "this machine has 0, 1")):
        with pytest.raises(StartupError, match=cause):
            numa.usable_cpus(numa_node, 2 * MIB)
        settings = SimpleNamespace(numa_node=numa_node, host_pool_bytes=2 * MIB)
        assert [each.level for each in machine.check_placement(settings, [], [])] == ["ok", "fail"]
