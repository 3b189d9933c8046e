"""The machine's RDMA ports, whether or not UCX can use them."""

from pathlib import Path


def rdma_ports(root: Path = Path("/")) -> dict[str, str]:
    """Each port's state, such as ACTIVE."""
    return {
        f"{state.parents[2].name}:{state.parent.name}": state.read_text().split()[-1]
        for state in sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
    }
