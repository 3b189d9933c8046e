"""A real client and node, with tensors on a device: streams, events, pinning and the count of calls."""

import gc
import json
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrouterd.cli import bench_tensors
from kvrouterd.pools.pools import open_pools
from kvrouterd_client import Client, Group
from kvrouterd_client._copy import devices, pinning, reference, torch_copies
from kvrouterd_client._protocol import cuda
from tests.standin import REAL_GPU, counting, standing_in
from tests.support import MIB, command, eventually, flip_bit, new_hashes, restart, summary


@pytest.fixture(params=["triton", "torch"])
def accelerator(request):
    with standing_in(request.param) as accelerator:
        accelerator.kernel = request.param
        yield accelerator


class Engine:
    """Pages go from the first half of the slots to the second."""

    def __init__(self, client, layers=2, pages=2, device="cpu"):
        self.kv, self.pages = (
            torch.randint(1, 999, (layers, 2 * pages, 256), dtype=torch.int16, device=device),
            pages,
        )
        self.client, self.cache = client, client.register(model="m", page_tokens=1, layers=list(self.kv))
        self.hashes = new_hashes(pages)

    def wait_pinned(self):
        eventually(lambda: not self.client._connection.latest_session.pools.is_pinning)

    def store(self):
        assert summary(self.cache.store(self.hashes, range(self.pages), 60)) == (self.pages, "ok")

    def load(self, **options):
        slots = range(self.pages, 2 * self.pages)
        assert summary(self.cache.load(self.hashes, slots, 60, **options)) == (self.pages, "ok")

    def round_trip(self):
        self.store()
        self.load()
        assert torch.equal(*self.kv.chunk(2, dim=1))


def test_a_cache_made_in_inference_mode_loads_and_stores(accelerator, connect, cluster):
    node = cluster.node(MIB, None, "--gpu-pool", "cpu=1MiB")
    node.wait_ready()
    with torch.inference_mode():
        engine = Engine(connect(node))
    engine.round_trip()
    assert node.metric("kvrouterd_pool_pages", tier="gpu") == 2
    assert node.metric("kvrouterd_client_kernels", kernel=accelerator.kernel) == 1


def test_each_direction_has_a_stream_and_each_transfer_an_event(accelerator, connect, fleet):
    engines = [Engine(connect(fleet.a)) for _ in range(2)]
    accelerator.calls.clear()
    for engine in engines:
        engine.round_trip()
        assert engine.cache.lookup(engine.hashes).pages == 2
    recorded, waits = accelerator.named("record"), accelerator.named("query")
    assert [call.event for call in recorded] == [call.event for call in waits] and len(waits) == 4
    store_stream, load_stream, *again = (call.stream for call in accelerator.named("set stream"))
    assert again == [store_stream, load_stream]
    assert len(accelerator.streams) == 2 and store_stream is not load_stream
    # All that the engine's thread and stream ever see is the recording of an event.
    engines_own = [
        call
        for call in accelerator.calls
        if call.thread is threading.current_thread() or call.stream is accelerator.engines_stream
    ]
    assert engines_own == recorded


def test_a_layerwise_store_waits_for_the_event_of_each_band(accelerator, connect, fleet):
    engine = Engine(connect(fleet.a))
    store = engine.cache.store(engine.hashes, range(2), 60, layerwise=True)
    for layer in range(2):
        store.layer_ready(layer)
        event = accelerator.named("record")[-1].event
        eventually(lambda event=event: any(call.event is event for call in accelerator.named("query")))
    assert summary(store) == (2, "ok") and len(accelerator.named("record")) == 3


def test_events_are_used_again_and_never_destroyed(connect, fleet):
    with standing_in("torch") as accelerator:
        engine = Engine(client := connect(fleet.a))
        engine.round_trip()
        for _ in range(10):
            engine.load()
            gc.collect()
        assert (
            not accelerator.named("destroy event") and 1 <= len(devices._spare_events[engine.kv.device]) <= 4
        )
        client.close()


def test_a_deadline_and_a_cancel_end_the_wait_for_the_engines_work(accelerator, connect, fleet):
    (engine := Engine(connect(fleet.a))).store()
    untouched, accelerator.is_engine_done = engine.kv.clone(), False
    assert summary(engine.cache.load(engine.hashes, [2, 3], timeout=0.2)) == (0, "timeout")
    store = engine.cache.store(new_hashes(2), [0, 1], timeout=600)
    event = accelerator.named("record")[-1].event
    eventually(lambda: accelerator.named("query")[-1].event is event)
    store.cancel()
    assert summary(store) == (0, "cancelled") and torch.equal(engine.kv, untouched)


UNCLOSED = """
import sys, torch
from kvrouterd_client import Client
from kvrouterd_client._protocol import cuda
from tests.kernels.test_devices import Engine, standing_in

(stand_in := standing_in("torch")).__enter__()
cuda.unpin = lambda _: [torch.ones(1000).sum() for _ in range(10_000)]  # It gives up the GIL too.
(engine := Engine(Client(sys.argv[1]))).wait_pinned()
engine.round_trip()
"""


def test_an_engine_that_never_closes_its_client_exits_cleanly(fleet):
    assert subprocess.run([sys.executable, "-c", UNCLOSED, fleet.a.address]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("layerwise", [False, True])
def test_a_load_of_940_mb_costs_under_500_calls(cluster, layerwise):
    """No program runs, so the pages go unchecked."""
    router = cluster.router()
    a, b = (cluster.node(1000 * MIB, router, "--no-checksums") for _ in "ab")
    cluster.wait_ready()
    layers = [tuple(torch.empty(512, 16, 8, 128, dtype=torch.bfloat16) for _ in "kv") for _ in range(28)]
    with standing_in("triton") as accelerator, Client(a.address) as near, Client(b.address) as far:
        here, there = (each.register(model="m", page_tokens=16, layers=layers) for each in (near, far))
        hashes = new_hashes(512)
        with counting(accelerator, runs_programs=False):
            assert summary(here.store(hashes, range(512), 60)) == (512, "ok")
        eventually(lambda: there.lookup(hashes).pages == 512)
        for cache in (here, there):
            with counting(accelerator, runs_programs=False) as counts:
                assert summary(cache.load(hashes, range(512), 60, False, layerwise)) == (512, "ok")
            assert 0 < counts.total() < 500


def test_every_thread_chooses_the_device_before_it_uses_it(accelerator, connect, cluster):
    node = cluster.node(MIB, None)
    node.wait_ready()
    (engine := Engine(connect(node))).round_trip()
    restart(node)
    eventually(lambda: engine.cache.lookup(engine.hashes).pages == 2)
    engine.wait_pinned()
    engine.load()
    first_calls = {call.thread: call.what for call in reversed(accelerator.calls)}
    del first_calls[threading.current_thread()]
    assert set(first_calls.values()) == {"set device"}
    assert {"kvrouterd-pin", "kvrouterd-worker", "kvrouterd-session"} <= {each.name for each in first_calls}


def test_transfers_go_on_while_the_pool_is_pinned_in_slices(accelerator, fleet, monkeypatch):
    may_pin = threading.Event()
    monkeypatch.setattr(cuda, "pin", lambda memory: may_pin.wait(60) and accelerator.pin(memory))
    with Client(fleet.a.address) as client:
        try:
            (engine := Engine(client)).round_trip()
            assert not accelerator.pinned
        finally:
            may_pin.set()
        engine.wait_pinned()
        sizes = [size_bytes for _, size_bytes in accelerator.pinned]
        assert sum(sizes) == 256 * MIB and max(sizes) == pinning.SLICE_BYTES
        Engine(client).round_trip()
        # What the engine can see of the pool is not pinned, so its own copies cannot span two slices.
        visible = client._connection.latest_session.pools.host.ctypes.data
        assert not any(0 <= visible - start < size_bytes for start, size_bytes in accelerator.pinned)
    assert not accelerator.pinned


def test_a_pool_that_cannot_be_pinned_whole_is_unpinned_and_staged(
    accelerator, connect, fleet, monkeypatch, caplog
):
    def pin_one_slice(memory):
        if accelerator.pinned:
            raise RuntimeError("CUDA error 2")
        accelerator.pin(memory)

    monkeypatch.setattr(cuda, "pin", pin_one_slice)
    (engine := Engine(connect(fleet.a))).wait_pinned()
    engine.round_trip()
    assert not accelerator.pinned and "through staging: CUDA error 2" in caplog.text


def test_no_copy_of_torchs_spans_two_slices(monkeypatch):
    monkeypatch.setattr(pinning, "SLICE_BYTES", 4096)
    pool = np.random.default_rng(0).integers(0, 256, (3, 10_000), np.uint8)
    for rows in (pool, pool[:, 100:9000]):
        on_device = torch.zeros(rows.shape, dtype=torch.uint8)
        for target, source in torch_copies._contiguous_pairs(on_device, rows):
            assert source.data_ptr() // 4096 == (source.data_ptr() + len(source) - 1) // 4096
            target.copy_(source)
        assert np.array_equal(on_device, rows)


def test_a_node_with_a_gpu_pool_pins_its_host_pool(tmp_path):
    with standing_in("torch") as accelerator:
        with open_pools(tmp_path, MIB, {"cpu": MIB}, {}, 1, False, True) as pools:
            assert accelerator.pinned == [(pools.host.pages.ctypes.data, MIB)]
        assert not accelerator.pinned


@pytest.mark.parametrize(("layers", "pages"), [(1, 1), (24, 5)])
def test_a_piece_costs_the_same_calls_whatever_its_layers_and_pages(
    connect, fleet, monkeypatch, layers, pages
):
    monkeypatch.setattr(reference, "band_digests", None)  # No band is hashed on the CPU.
    with standing_in("triton") as accelerator:
        (engine := Engine(client := connect(fleet.a), layers, pages)).wait_pinned()
        engine.round_trip()
        engine.hashes = new_hashes(pages)
        for transfer in (engine.store, engine.load):
            with counting(accelerator) as counts:
                transfer()
            assert counts == {"launches": 2, "copies": 2, "synchronisations": 3}
        client.close()


def test_pages_pass_between_devices_and_hosts_and_a_flipped_bit_is_caught(accelerator, connect, fleet):
    """The device's rank has one of two heads. The last layer's band is too short for a kernel."""
    whole = [np.random.default_rng().integers(0, 256, (3, 4, 2, size), np.uint8) for size in (200, 100, 3)]
    half = [torch.zeros(layer[:, :, 1:].shape, dtype=torch.uint8) for layer in whole]
    writer, reader = (
        (client := connect(node)).register(
            model="tp", page_tokens=4, groups=[Group(layers[::-1], head_axis=2, kv_heads=2)], shard=shard
        )
        for node, layers, shard in ((fleet.a, whole, (0, 1)), (fleet.b, half, (1, 2)))
    )
    assert min(writer._layout.specs[0].band_bytes) <= 240
    hashes = new_hashes(3)
    assert summary(writer.store(hashes, [range(3)])) == (3, "ok")
    eventually(lambda: reader.lookup(hashes).pages == 3)
    flip_bit(fleet.a, whole[0][2, 1, 0, :32])
    assert summary(reader.load(hashes, [range(3)], 60, layerwise=True)) == (2, "corrupt")
    assert all(np.array_equal(ours[:2], theirs[:2, :, 1:]) for ours, theirs in zip(half, whole, strict=True))
    client.close()


def test_an_old_torch_is_named(accelerator, connect, fleet, monkeypatch):
    monkeypatch.delattr(torch.accelerator, "set_device_index")
    with pytest.raises(ValueError, match=r"need torch 2\.7 or newer"):
        Engine(connect(fleet.a))


def test_the_drivers_calls(monkeypatch):
    """Only their order and flags can be checked without a GPU."""
    calls = []

    class Driver:
        def __getattr__(self, name):
            def call(*arguments):
                values = [getattr(each, "_obj", each) for each in arguments]
                calls.append((name, *(getattr(each, "value", each) for each in values)))
                if name in ("cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuStreamCreate"):
                    values[0].value = len(name)
                return 0 if name != "cuInit" or len(calls) == 1 else 100

            return call

    device = SimpleNamespace(type="cuda", index=3)
    monkeypatch.setattr(cuda, "_driver", Driver)
    monkeypatch.setattr(cuda, "_context", cuda._context.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *arguments: arguments)
    cuda.bind_thread(device)
    assert cuda.new_stream(device) == (14, device)
    assert calls == [
        ("cuInit", 0),
        ("cuDeviceGet", 0, 3),
        ("cuDevicePrimaryCtxRetain", None, 11),
        ("cuCtxSetCurrent", 24),
        ("cuThreadExchangeStreamCaptureMode", 2),
        ("cuStreamCreate", None, 1),
    ]
    with pytest.raises(RuntimeError, match="another address"):
        cuda.check_address(np.zeros(1, np.uint8), device)
    with pytest.raises(RuntimeError, match="cuInit failed with CUDA error 100"):
        cuda.bind_thread(device)


def test_bench_on_a_device(monkeypatch):
    monkeypatch.setattr(bench_tensors, "_find_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr("kvrouterd.cli.bench._SMALL_CALLS", 2)
    with standing_in("torch"):
        done = command("bench", "--device", "cuda", "--tokens", 64, "--repeats", 1, "--json")
    report = json.loads(done.stdout)
    assert (report["device"], report["kernel"]) == ("cuda", "torch")
    share = report["local_gb_per_s"] / report["plain_copy_gb_per_s"]
    assert report["local_share_of_plain_copy"] == pytest.approx(share)


@pytest.mark.parametrize(("device", "cause"), [("cuda:31", "no such GPU"), ("gpu", "cpu, cuda or cuda:N")])
def test_bench_names_a_bad_device(device, cause):
    done = command("bench", "--device", device)
    assert done.exit_code and cause in done.output


ON_THE_LAST_GPU = """
import ctypes, sys, torch
from kvrouterd_client import Client
from kvrouterd_client._protocol import cuda
from tests.kernels.test_devices import Engine

torch.cuda.set_device(torch.cuda.device_count() - 1)
counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
with Client(sys.argv[1]) as client:
    engine = Engine(client, 28, 512, counter.device)
    with torch.cuda.graph(graph):
        counter += 1
        engine.wait_pinned()
    graph.replay()
    engine.round_trip()
    for _ in range(1000):  # Enough for garbage to be collected on the client's threads.
        engine.load()
flags, is_active = ctypes.c_uint(), ctypes.c_int()
cuda._call("cuDevicePrimaryCtxGetState", 0, ctypes.byref(flags), ctypes.byref(is_active))
print(int(counter), *engine.cache._layout.kernel_names, is_active.value)
"""


@pytest.mark.parametrize("gpus", [pytest.param(count, marks=REAL_GPU) for count in (1, 2)])
def test_triton_runs_beside_a_graph_capture_and_leaves_other_gpus_alone(fleet, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip("there is only one GPU")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:gpus]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(visible)}
    printed = subprocess.check_output(
        [sys.executable, "-c", ON_THE_LAST_GPU, fleet.a.address], env=environment
    )
    assert printed.split() == [b"1", b"triton", b"1" if gpus == 1 else b"0"]
