"""The kernels alone, and beside a busy engine. Run it on a quiet machine."""

import os
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from support import MIB, medians, new_hashes, nodes, numpy_path, run, seconds

from kvrouterd.cli.cluster import wait_until
from kvrouterd_client import Client, Group
from kvrouterd_client._copy.job import Direction, Job, Pages
from kvrouterd_client._copy.native import NativeKernel
from kvrouterd_client._layout.layout import Layout
from kvrouterd_client._protocol import pool_file
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS


def tensor(*shape, past_line_bytes=0):
    """torch aligns a tensor to a cache line, and numpy to 16 bytes past one."""
    memory = np.ones(2 * np.prod(shape) + 128, np.uint8)
    start = -memory.ctypes.data % 64 + past_line_bytes
    return memory[start:][: 2 * np.prod(shape)].view(np.int16).reshape(shape)


def keys_and_values(layers, *shape, **options):
    return [(tensor(*shape, **options), tensor(*shape, **options)) for _ in range(layers)]


def repacked(layers, pages):
    rows = [tensor(pages, 64, 576) for _ in range(layers)]
    return [{"nope": each[..., :512], "rope": each[..., 512:]} for each in rows]


SHAPES = {
    "W1": lambda: Group(keys_and_values(64, 32, 64, 8, 128)),
    "W2": lambda: Group(keys_and_values(28, 256, 16, 8, 128)),
    "W2, aligned as numpy does": lambda: Group(keys_and_values(28, 256, 16, 8, 128, past_line_bytes=16)),
    "W2, heads moved to the front": lambda: Group(keys_and_values(28, 256, 16, 8, 128), head_axis=2),
    "W3": lambda: Group([tensor(4096, 32768)]),
    "MLA": lambda: Group([tensor(100, 64, 576) for _ in range(61)]),
    "MLA, repacked by token": lambda: Group(repacked(61, 100)),
    "MLA in fp8, 656 bytes a token": lambda: Group([tensor(180, 64, 328) for _ in range(61)]),
}


def new_pool(size_bytes):
    """Mapped as a node's is."""
    with open(os.memfd_create("pool"), "r+b") as file:
        file.truncate(pool_file.HEADER_BYTES + size_bytes)
        memory = pool_file.map_file(file.fileno())
    memory.fill(1)
    pool_file.use_huge_pages(memory)
    return pool_file.split(memory)[1]


def one_thread():
    """Each kernel's speed as a share of one memcpy of the same bytes, for a load and for a store."""
    for name, make_group in SHAPES.items():
        with numpy_path():
            layout = Layout([make_group()], {"model": "bench"}, 1)
        ((spec, plan),), count = layout.sources(0, 1), layout.groups[0].slots
        pool = new_pool(count * spec.page_bytes)
        pages = Pages(pool, spec.page_bytes * np.arange(count), np.random.default_rng(0).permutation(count))
        kernels = [NativeKernel(plan._parts, each) for each in INSTRUCTION_SETS] + [plan._reference]
        jobs = [Job(direction, range(len(spec.band_bytes))) for direction in Direction]
        copies = [partial(kernel.run, job, pages) for kernel in kernels for job in jobs]
        plain = partial(np.copyto, tensor(len(pool) // 2).view(np.uint8), pool)
        plain_s, *times = medians(*(partial(seconds, each) for each in (plain, *copies)))
        shares = [
            f"{kernel.name} {plain_s / load_s:.0%}; {plain_s / store_s:.0%}"
            for kernel, load_s, store_s in zip(kernels, times[::2], times[1::2], strict=True)
        ]
        print(f"{name}: memcpy {len(pool) / plain_s / 1e9:.1f} GB/s,", ", ".join(shares), flush=True)


def beside_main_thread(start, is_busy):
    """Seconds until a transfer is done. The main thread has one core, and the client the rest."""
    cores = sorted(os.sched_getaffinity(os.getppid()))
    for thread in threading.enumerate():
        os.sched_setaffinity(thread.native_id, cores[:1] if thread is threading.main_thread() else cores[1:])
    started_s, transfer = time.perf_counter(), start()
    while is_busy and not transfer.done():
        for _ in range(2000):
            pass
    assert transfer.result().status == "ok"
    elapsed_s = time.perf_counter() - started_s
    os.sched_setaffinity(0, cores)
    return elapsed_s


def busy_engine():
    """128 MiB in 32 tensors, while the main thread runs Python."""
    layers, slots = [tensor(256, 8192) for _ in range(32)], np.random.default_rng(0).permutation(256)
    with nodes(1024 * MIB, (), ()) as (a, b), Client(a.address) as near, Client(b.address) as far:
        for name in ("native", "numpy"):
            with numpy_path(name == "numpy"):
                here, there = (
                    each.register(model=name, page_tokens=1, layers=layers) for each in (near, far)
                )
            transfers = {
                "local load": partial(here.load, hashes := new_hashes(256), slots, 60),
                "remote load": partial(there.load, hashes, slots, 60, keep=False),
                "store": lambda here=here: here.store(new_hashes(256), slots, 60),
            }
            here.store(hashes, slots, 60).result()
            while there.lookup(hashes).pages < len(hashes):
                pass
            for what, start in transfers.items():
                idle_s, busy_s = medians(
                    *(partial(beside_main_thread, start, each) for each in (False, True))
                )
                ratio = busy_s / idle_s
                print(
                    f"{name} {what}: {1e3 * idle_s:.0f} ms idle, {1e3 * busy_s:.0f} busy, {ratio:.1f} times"
                )


def gpu_calls():
    """What 512 pages of 28 layers would ask of a GPU. CPU tensors stand in, and no program runs."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import torch

    from tests import standin

    layers = [tuple(torch.zeros(512, 16, 8, 128, dtype=torch.bfloat16) for _ in "kv") for _ in range(28)]
    flags = ("--no-checksums",)
    for kernel in ("triton", "torch"):
        with (
            nodes(1200 * MIB, flags, flags, (*flags, "--gpu-pool", "cpu=1200MiB")) as started,
            standin.standing_in(kernel) as accelerator,
            ExitStack() as stack,
        ):
            clients = [stack.enter_context(Client(node.address)) for node in started]
            near, far, gpu = (each.register(model="m", page_tokens=16, layers=layers) for each in clients)
            wait_until(lambda own=clients: not any(map(is_pinning, own)), "pinning")
            pages, on_gpu = ((new_hashes(512), range(512), 120) for _ in range(2))
            for what, start in {
                "store": partial(near.store, *pages),
                "load": partial(near.load, *pages),
                "layer-wise load": partial(near.load, *pages, layerwise=True),
                "remote load": partial(far.load, *pages, keep=False),
                "remote layer-wise load": partial(far.load, *pages, keep=False, layerwise=True),
                "store to a GPU pool": partial(gpu.store, *on_gpu),
                "load from a GPU pool": partial(gpu.load, *on_gpu),
            }.items():
                with standin.counting(accelerator, runs_programs=False) as counts:
                    assert start().result().pages == 512
                print(f"{kernel} {what}: {counts.total():,} in all, {dict(counts)}", flush=True)


def is_pinning(client):
    return client._connection.latest_session.pools.is_pinning


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    run([one_thread, busy_engine, gpu_calls], sys.argv[1:])
