"""GPU pools. `make test-gpu` runs these on `cuda:0`, and `make test` with CPU tensors standing in."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvrouterd.cli.cluster import Cluster
from kvrouterd.errors import StartupError
from kvrouterd.pools.pools import open_pools
from kvrouterd_client import Group, RouterClient
from kvrouterd_client._copy import devices
from kvrouterd_client._copy.job import Direction, Job, Pages
from kvrouterd_client._layout.layout import Layout
from kvrouterd_client._protocol.generated import engine_pb2
from kvrouterd_client._protocol.wire import POOL_SHIFT
from tests.conftest import check_clean
from tests.standin import REAL_GPU, on_device
from tests.support import MIB, claimed, eventually, new_hashes, pool_pages, summary

SHAPE = (3, 2, 40, 16, 8, 32)  # Layers, K and V, slots, tokens, heads, head size: pages of 48 KiB.
# The interpreter is too slow for these sizes. tests/kernels runs it on smaller ones.
SETUPS = [
    pytest.param(("cuda:0", "triton"), marks=REAL_GPU),
    pytest.param(("cuda:0", "torch"), marks=REAL_GPU),
    ("cpu", "torch"),
]


@pytest.fixture(scope="module", params=SETUPS, ids=" ".join)
def device(request):
    with on_device(*request.param):
        yield request.param[0]


SURVIVOR = """
import contextlib, os, signal, sys, torch
from kvrouterd_client import Client, page_hashes
from kvrouterd_client._copy.plan import CopyPlan
from tests.standin import standing_in

address, node_id, device = sys.argv[1:]
run = CopyPlan.run

def kill_the_node_first(*arguments):
    CopyPlan.run = run
    os.kill(int(node_id), signal.SIGKILL)
    input()  # Until it is gone.
    return run(*arguments)

with standing_in("torch") if device == "cpu" else contextlib.nullcontext(), Client(address) as client:
    kv = torch.randint(1, 99, (4, 64, 8192), dtype=torch.int16, device=device)
    cache, hashes = client.register(model="m", page_tokens=1, layers=list(kv)), page_hashes(range(32), 1)
    assert cache.store(hashes, range(32)).result().pages == 32
    CopyPlan.run = kill_the_node_first
    pages = cache.load(hashes, range(32, 64), timeout=60).result().pages
    print(torch.equal(kv[:, :pages], kv[:, 32 : 32 + pages]), int(torch.ones(4, device=device).sum()))
"""


def test_an_engine_survives_a_node_that_dies_while_it_copies_from_the_gpu_pool(device, cluster):
    """It is first, since a sticky CUDA error here would be the worst fault that a GPU pool can have."""
    node = cluster.node(MIB, None, "--gpu-pool", f"{device}=8MiB")
    node.wait_ready()
    command = [sys.executable, "-c", SURVIVOR, node.address, str(node.process.pid), device]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:
        eventually(lambda: node.process.poll() is not None or engine.poll() is not None, 120)
        assert engine.communicate("\n")[0].split() == ["True", "4"]
    assert engine.returncode == 0


@pytest.fixture(scope="module")
def daemons(device):
    with Cluster() as cluster:
        router = cluster.router()
        for _ in "ab":
            cluster.node(32 * MIB, router, "--gpu-pool", f"{device}=8MiB")
        cluster.node(32 * MIB, router)
        cluster.wait_ready()
        yield cluster.daemons
        check_clean(cluster.daemons)


class Engine:
    """With no device, its tensors are numpy arrays."""

    def __init__(self, client, device):
        self.kv = torch.randint(-999, 999, SHAPE, dtype=torch.int16, device=device)
        layers = [tuple(layer) for layer in (self.kv if device else self.kv.numpy())]
        self.cache = client.register(model="gpu", page_tokens=16, layers=layers)

    def publish(self):
        hashes = new_hashes(40)
        assert summary(self.cache.store(hashes, range(40))) == (40, "ok")
        return hashes

    def check_load(self, hashes, writer, **options):
        eventually(lambda: self.cache.lookup(hashes).pages == 40)
        self.kv.zero_()
        assert summary(self.cache.load(hashes, range(39, -1, -1), **options)) == (40, "ok")
        assert torch.equal(self.kv.flip(2).cpu(), writer.kv.cpu())


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("source", ["gpu", "host"])
def test_pages_move_between_gpus_and_hosts(daemons, device, connect, source, layerwise):
    router, a, b, host_only = daemons
    writer = Engine(connect(a), device if source == "gpu" else None)
    hashes = writer.publish()
    with RouterClient(router.listen) as routing:
        eventually(lambda: routing.match("gpu", hashes).fleet_pages == 40)
        assert routing.match("gpu", hashes).nodes[a.listen].gpu_pages == 40 * (source == "gpu")
        for node in (a, b, host_only):
            for reader_device in (device, None):
                Engine(connect(node), reader_device).check_load(
                    hashes, writer, layerwise=layerwise, keep=False
                )
        Engine(connect(b), device).check_load(hashes, writer, layerwise=layerwise, keep=True)
        eventually(lambda: b.listen in routing.match("gpu", hashes).nodes)
        eventually(lambda: routing.match("gpu", hashes).nodes[b.listen].gpu_pages == 40)


def test_a_full_gpu_pool_spills_to_the_host(daemons, device, connect):
    _, a, _, host_only = daemons
    writer, on_host = Engine(connect(a), device), pool_pages(a, "host")
    stored = [writer.publish() for _ in range(8)]
    eventually(lambda: claimed(a) == 0)
    assert pool_pages(a, "host") > on_host + 100 and a.metric("kvrouterd_evicted_pages_total") == 0
    reader = Engine(connect(host_only), None)
    for hashes in stored:
        reader.check_load(hashes, writer, keep=False)
    reader.check_load((writer := Engine(connect(host_only), device)).publish(), writer)


def test_slots_on_the_gpu_take_direct_deliveries_and_are_published(daemons, device, connect):
    _, a, b, _ = daemons
    templates = [tuple(layer) for layer in torch.empty(SHAPE, dtype=torch.int16, device="meta")]
    cache = connect(b).allocate(model="gpu", page_tokens=16, layers=templates, device=device)
    for writer in (Engine(connect(a), device), Engine(connect(b), None)):
        hashes = writer.publish()
        eventually(lambda hashes=hashes, cache=cache: cache.lookup(hashes).pages == 40)
        assert cache.direct and summary(cache.load(hashes, range(40))) == (40, "ok")
        assert torch.equal(cache.layers[2][1].cpu(), writer.kv[2, 1].cpu())
    hashes = new_hashes(40)
    assert summary(cache.publish(hashes, range(40))) == (40, "ok")
    Engine(connect(a), device).check_load(hashes, writer)
    with cache.claim(hashes) as claim:
        assert torch.equal(claim.view(3, 1)[0].cpu(), writer.kv[1, 0, 3].cpu())
    assert summary(cache.retract(range(40))) == (40, "ok")
    assert b.metric("kvrouterd_allocated_bytes") > 0
    cache = claim = None
    eventually(lambda: gc.collect() < 0 or b.metric("kvrouterd_allocated_bytes") == 0)


WRITER = """
import os, sys, torch
from pathlib import Path
from kvrouterd_client._session.mapping import MappedPools
from kvrouterd_client._protocol.generated.engine_pb2 import Welcome
pools = MappedPools(Welcome.FromString(sys.stdin.buffer.read()), Path())
pools.open(device := torch.device(sys.argv[1]))
rows = pools.rows(pools.number_for(device) << 52, 4, 1024, 1024)
rows.fill_(7).cpu()
os.kill(os.getpid(), 9)
"""


def test_without_ucx_another_process_maps_the_pool_and_may_die(device, tmp_path):
    with open_pools(tmp_path, MIB, {device: MIB}, {}, 1, False, True) as pools:
        welcome = engine_pb2.Welcome(
            incarnation=1, pool_path=str(pools.host.path), device_pools=[pools.devices[0].export]
        )
        subprocess.run([sys.executable, "-c", WRITER, device], input=welcome.SerializeToString())
        pools.copy(np.array([0]), np.array([1 << POOL_SHIFT]), 4096)
        assert (pools.view(0, 4096) == 7).all()


@pytest.mark.parametrize("memory", ["device", "pinned", "pageable"])
def test_without_ucx_copies_follow_the_engines_stream(device, tmp_path, memory):
    kv = torch.zeros((2, 8, 16, 4, 32), dtype=torch.bfloat16, device=device)
    layout = Layout([Group(list(kv), head_axis=2)], {"model": "m"}, 16)
    spec, plan = layout.sources(0, 1)[0]
    with open_pools(tmp_path, MIB, {device: MIB}, {}, 1, False, True) as pools:
        pool = pools.devices[0].memory if memory == "device" else pools.host.pages
        pool = pool.copy() if memory == "pageable" else pool
        if device != "cpu":
            torch.cuda._sleep(100_000_000)
        kv[:, :3].normal_()
        events = devices.EngineEvents(layout.devices)
        with ThreadPoolExecutor(1) as thread:
            for direction, slots in ((Direction.STORE, [2, 0, 1]), (Direction.LOAD, [7, 5, 6])):
                job = Job(direction, range(len(spec.band_bytes)), engine_events=events)
                pages = Pages(pool, spec.page_bytes * np.arange(3), np.array(slots), memory == "pinned")
                assert len(thread.submit(plan.run, job, [pages]).result()) == 3
        assert kv[:, 5:].any() and torch.equal(kv[:, 5:], kv[:, :3])


def test_a_gpu_that_is_not_there_is_named(tmp_path):
    with (
        pytest.raises(StartupError, match="--gpu-pool cuda:31: there is no such GPU"),
        open_pools(tmp_path, MIB, {"cuda:31": MIB}, {}, 1, False, True),
    ):
        pass
