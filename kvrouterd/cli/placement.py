"""What `status` and `doctor` say of a host pool's place among its NICs and GPUs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# As `status --json` prints it: kind, name and numa_node, which is -1 if it is not known.
Device = Mapping[str, Any]


def name_devices(devices: Sequence[Device], kind: str) -> str:
    return ", ".join(
        each["name"] + (f" (NUMA {each['numa_node']})" if each["numa_node"] >= 0 else "")
        for each in devices
        if each["kind"] == kind
    )


def far_pool_problems(
    pool_numa_nodes: Sequence[int], devices: Sequence[Device], verb: str = "has"
) -> Iterator[tuple[str, str]]:
    """Each problem with its fix. A pool is far if part of it has no NIC, or no GPU, on its own NUMA node."""
    nic_nodes = _numa_nodes(devices, "nic")
    gpu_nodes = _numa_nodes(devices, "gpu")
    best_nodes = nic_nodes & gpu_nodes if nic_nodes and gpu_nodes else nic_nodes | gpu_nodes
    fix = (
        f"Give it --numa-node {min(best_nodes)}."
        if best_nodes
        else "No NUMA node has both a NIC and a GPU: choose another NIC with UCX_NET_DEVICES, or another GPU."
    )
    for kind, near_nodes in (("nic", nic_nodes), ("gpu", gpu_nodes)):
        if near_nodes and (far_nodes := sorted(set(pool_numa_nodes) - near_nodes)):
            where = ", ".join(map(str, far_nodes))
            yield (
                f"the host pool {verb} memory on NUMA node {where}, far from {name_devices(devices, kind)}",
                fix,
            )


def _numa_nodes(devices: Sequence[Device], kind: str) -> set[int]:
    return {each["numa_node"] for each in devices if each["kind"] == kind and each["numa_node"] >= 0}
