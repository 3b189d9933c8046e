"""Each test runs on `cuda:0` if there is one, and always with CPU tensors standing in for device memory."""

import contextlib
import gc
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

from kvrouterd.cli.cluster import Cluster
from kvrouterd.errors import StartupError
from kvrouterd.pools.pools import open_pools
from kvrouterd_client import Group, RouterClient, _cuda, _tensors
from kvrouterd_client._layout import Layout
from kvrouterd_client._mapping import MappedPools
from kvrouterd_client._proto import engine_pb2
from kvrouterd_client._wire import POOL_SHIFT
from tests.conftest import check_clean
from tests.support import MIB, claimed, eventually, new_hashes, pool_pages, summary

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
SHAPE = (3, 2, 40, 16, 8, 32)  # Layers, K and V, slots, tokens, heads, head size: pages of 48 KiB.


class CpuStream(contextlib.nullcontext):
    def wait_stream(self, _): ...
    def synchronize(self): ...


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, NO_GPU])])
def device(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu":
            patch.setattr(_tensors, "is_host_memory", lambda _: False)
            patch.setattr(torch, "Stream", CpuStream)
            patch.setattr(torch.accelerator, "current_stream", lambda _: None)
            patch.setattr(MappedPools, "is_pinned", True)
            patch.setattr(_cuda, "unpin", lambda _: None)
        yield request.param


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
from kvrouterd_client._mapping import MappedPools
from kvrouterd_client._proto.engine_pb2 import Welcome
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
        is_pinned = memory == "pinned" and (device == "cpu" or _cuda.pin(pools.host.pages))
        pages = pools.rows((memory == "device") << POOL_SHIFT, 3, spec.page_bytes, spec.page_bytes)
        bands = [pages[:, start:end] for start, end in itertools.pairwise(spec.band_starts)]
        if device != "cpu":
            torch.cuda._sleep(100_000_000)
        kv[:, :3].normal_()
        layout.streams.follow_engine()
        for band, rows in enumerate(bands):
            plan.gather(band, rows, np.array([2, 0, 1]), is_pinned)
            plan.scatterer(band, rows, np.array([7, 5, 6]), is_pinned)(0, 3)
        layout.streams.finish()
        assert kv[:, 5:].any() and torch.equal(kv[:, 5:], kv[:, :3])
        assert is_pinned == (memory == "pinned")
        if is_pinned:
            _cuda.unpin(pools.host.pages)


def test_a_gpu_that_is_not_there_is_named(tmp_path):
    with (
        pytest.raises(StartupError, match="--gpu-pool cuda:31: there is no such GPU"),
        open_pools(tmp_path, MIB, {"cuda:31": MIB}, {}, 1, False, True),
    ):
        pass
