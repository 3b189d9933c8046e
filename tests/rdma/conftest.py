from types import SimpleNamespace

import pytest

from kvrouterd.cli.cluster import Cluster
from tests.conftest import check_clean
from tests.rdma.verbs import POOL_BYTES, PORTS


@pytest.fixture(scope="module", autouse=True)
def one_rdma_port():
    assert PORTS, "no RDMA port is active: run these tests with `make test-rdma`"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", PORTS[0])
        # No shared memory, as between two machines.
        patch.setenv("UCX_TLS", "^sm")
        yield


@pytest.fixture(scope="module")
def pair_cluster():
    with Cluster(2 * POOL_BYTES) as cluster:
        router = cluster.router()
        for _ in "ab":
            cluster.node(POOL_BYTES, router, "--require-rdma")
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def pair(pair_cluster):
    """A router and two nodes for a module. Each test must leave them running, with nothing claimed."""
    router, source, node = pair_cluster.daemons
    yield SimpleNamespace(router=router, source=source, node=node)
    for daemon in pair_cluster.daemons:
        print(*(line for line in daemon.log.splitlines() if " INFO " not in line), sep="\n")
    assert all(daemon.process.poll() is None for daemon in pair_cluster.daemons)
    check_clean(pair_cluster.daemons)
