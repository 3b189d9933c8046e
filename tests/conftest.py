import os
import random
from contextlib import ExitStack
from itertools import cycle
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from kvrouterd.cli.cluster import Cluster
from kvrouterd.cli.main import DEMO_MODEL
from kvrouterd_client import Client
from tests.forking import fork_daemon
from tests.support import MIB, claimed, eventually

os.environ.update(UCX_NET_DEVICES="lo", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
# For `make test-tcp`. The port after a free one may be taken.
if os.environ.get("KVROUTERD_TRANSPORT") == "tcp":
    os.environ["KVROUTERD_TCP_PORT"] = "0"
# Or each of some hundred daemons would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Triton reads this as it is imported, so one run has the interpreter or a GPU, and not both."""
    os.environ["TRITON_INTERPRET"] = "0" if config.option.markexpr.split()[:1] == ["gpu"] else "1"


@pytest.fixture(scope="session", autouse=True)
def own_ports():
    """Each worker has its own ports. A free one is unguarded until its daemon starts, and in a restart."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = 22_000 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    ports = range(10_000 + worker * share, 10_000 + (worker + 1) * share - 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvrouterd.cli.cluster._ports", cycle(random.sample(ports, len(ports))))
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_starts(request):
    """Suites about starting and stopping, or with network namespaces, run the real command."""
    real = {"cli", "chaos", "deploy", "engines", "packaging", "test_long.py"}
    with pytest.MonkeyPatch.context() as patch:
        if not real & {request.path.parent.name, request.path.name}:
            patch.setattr("kvrouterd.cli.cluster.start_child", fork_daemon)
        yield


def check_clean(daemons):
    for daemon in daemons:
        if daemon.process.poll() is None and (daemon.folder / "host.pool").exists():
            eventually(lambda node=daemon: claimed(node) == 0)
        assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture
def cluster():
    """For a test that starts, or harms, daemons of its own."""
    with Cluster() as cluster:
        yield cluster
        check_clean(cluster.daemons)


@pytest.fixture(scope="module")
def shared_cluster():
    with Cluster(3 * 256 * MIB) as cluster:
        router = cluster.router()
        for _ in "abc":
            cluster.node(256 * MIB, router)
        cluster.wait_ready()
        yield cluster


@pytest.fixture
def fleet(shared_cluster):
    """A router and three nodes for a module. Each test must leave them alive, with nothing claimed."""
    router, a, b, c = shared_cluster.daemons
    yield SimpleNamespace(router=router, a=a, b=b, c=c)
    assert all(daemon.process.poll() is None for daemon in shared_cluster.daemons)
    check_clean(shared_cluster.daemons)


@pytest.fixture
def connect():
    with ExitStack() as clients:
        yield lambda node: clients.enter_context(Client(node.address))


@pytest.fixture(scope="session")
def real_model():
    """The demo's model, and a prompt of about 300 tokens whose answer lies in its early pages."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    facts = "".join(f"Locker {number} holds {number * 37 % 90} coins. " for number in range(1, 26))
    prompt = AutoTokenizer.from_pretrained(DEMO_MODEL).encode(f"{facts}To repeat: Locker 3 holds")
    return AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32), torch.tensor([prompt])
