"""The NICs and GPUs that a host pool's pages pass through, and the NUMA node of each."""

import contextlib
import ctypes
from collections.abc import Iterable
from pathlib import Path

from kvrouterd_client._protocol.generated.status_pb2 import GetStatusResponse

# As the kernel says it.
UNKNOWN_NUMA_NODE = -1


def describe_devices(
    nics: Iterable[str], gpu_pools: Iterable[str], root: Path = Path("/")
) -> list[GetStatusResponse.Device]:
    """A NIC is an interface or an RDMA port. Without a GPU pool, an engine may be on any of the GPUs."""
    bus_ids = {name: _bus_id(name) for name in gpu_pools if name != "cpu"}
    if not bus_ids:
        bus_ids = {gpu.name: gpu.name for gpu in sorted(root.glob("proc/driver/nvidia/gpus/*"))}
    folders = [("nic", name, _nic_folder(name, root)) for name in nics]
    folders += [("gpu", name, root / "sys/bus/pci/devices" / bus_id) for name, bus_id in bus_ids.items()]
    return [
        GetStatusResponse.Device(kind=kind, name=name, numa_node=_numa_node(folder))
        for kind, name, folder in folders
    ]


def _nic_folder(name: str, root: Path) -> Path:
    device = root / "sys/class/infiniband" / name.partition(":")[0]
    if not device.exists():
        return root / "sys/class/net" / name
    # Soft-RoCE is a layer on an interface.
    with contextlib.suppress(OSError):
        return root / "sys/class/net" / (device / "parent").read_text().strip()
    return device


def _numa_node(folder: Path) -> int:
    """The PCI device that has one is the folder itself, or above it in the tree of devices."""
    folder = folder.resolve()
    for each in (folder, *folder.parents):
        with contextlib.suppress(OSError, ValueError):
            return int((each / "numa_node").read_text())
    return UNKNOWN_NUMA_NODE


def _bus_id(gpu: str) -> str:
    """Only the driver knows how CUDA numbers the GPUs."""
    device = ctypes.c_int()
    bus_id = ctypes.create_string_buffer(32)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), int(gpu.partition(":")[2]))):
            driver.cuDeviceGetPCIBusId(bus_id, len(bus_id), device)
    return bus_id.value.decode().lower()
