"""The real Triton programs against xxhash and numpy: in the interpreter, and on a GPU if there is one."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouterd_client._copy import gpu, gpu_programs
from kvrouterd_client._copy.job import Direction, Job, Pages
from tests.kernels.layouts import SLOTS, Scene, View, contiguous, layouts
from tests.standin import REAL_GPU, on_device, standing_in

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=REAL_GPU)])
def device(request):
    with on_device(request.param, "triton"):
        yield torch.device(request.param)


def as_tensor(view, flat):
    words = flat.view(WORDS[view.item_bytes])
    return words.as_strided(view.shape, view.strides, words.storage_offset() + view.start)


def check(scene, job, device, pool_is):
    """`pool_is` "pageable", "pinned" or "on the device"."""

    def run():
        flats = [torch.tensor(flat, device=device) for flat in scene.flats]
        pool = torch.tensor(scene.pool, device=device if pool_is == "on the device" else "cpu")
        pool = pool.pin_memory() if pool_is == "pinned" and device.type == "cuda" else pool
        kernel = gpu.TritonKernel(scene.parts(flats, as_tensor), scene.band_starts, device)
        memory = pool if pool_is == "on the device" else pool.numpy()
        # On a thread of its own, as in the client, since a copy changes its thread's stream.
        digests = on_thread(lambda: kernel.run(job, scene.pages(job, memory, pool_is == "pinned")))
        for array, tensor in zip([scene.pool, *scene.flats], [pool, *flats], strict=True):
            array[:] = tensor.cpu().numpy()
        return digests

    scene.check(job, run)


def on_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@settings(max_examples=int(os.environ.get("KERNEL_EXAMPLES", "20")))
@given(layouts(reversible=False), st.integers(0, 17), st.data())
def test_any_layout(device, bands, pool_padding, data):
    scene = Scene(bands[:2], pool_padding, pages=2)
    chosen = range(data.draw(st.integers(0, len(scene.bands) - 1)), len(scene.bands))
    job = data.draw(st.sampled_from([job for job in scene.jobs(chosen) if not job.in_place]))
    check(scene, job, device, data.draw(st.sampled_from(["pageable", "pinned", "on the device"])))


def test_lengths_around_the_stripes_blocks_and_tiles(device):
    sizes = [241, 256, 257, 319, 1023, 1024, 1025, 1087, 1088, 1089, 2048, 2049, 2055, 4112, 16384, 16400]
    for first in range(0, len(sizes), 4):
        scene = Scene([[contiguous(size)] for size in sizes[first : first + 4]], pages=1)
        check(scene, Job(Direction.LOAD, range(4)), device, "pinned")


@pytest.mark.parametrize("pool_is", ["pageable", "pinned", "on the device"])
def test_aligned_layouts_of_real_models(device, pool_is):
    heads = View(2, (SLOTS, 4, 16, 64), (4096, 64, 256, 1), 0, SLOTS * 4096)
    nope, rope = (View(2, (SLOTS, 16, size), (9216, 576, 1), 0, SLOTS * 9216) for size in (512, 64))
    scene = Scene([[heads, contiguous(1024)], [nope, rope, contiguous(16)]], pool_padding=16, pages=5)
    for job in scene.jobs(range(2)):
        if pool_is == "pinned" or not job.in_place:
            check(scene, job, device, pool_is)
    check(Scene([[2048, heads, 4096]]), Job(Direction.LOAD, range(1)), device, pool_is)


def test_a_stop_takes_effect_between_steps(device, monkeypatch):
    monkeypatch.setattr(gpu, "_STAGED_STEP_BYTES", 512)
    tensor, job = torch.zeros((4, 256), dtype=torch.uint8, device=device), Job(Direction.LOAD, range(1))
    kernel = gpu.TritonKernel([(tensor,)], (0, 256), device)
    launch = kernel._launch
    kernel._launch = lambda *arguments: job.stop.fill(1) or launch(*arguments)
    pages = Pages(np.ones(1024, np.uint8), 256 * np.arange(4), np.arange(4))
    assert len(on_thread(lambda: kernel.run(job, pages))) == 2
    assert tensor.sum(dim=1).tolist() == [256, 256, 0, 0]


@pytest.mark.parametrize(
    ("offset", "slot", "cause"), [(257, 0, "pool"), (-1, 0, "pool"), (0, 2, "slot"), (0, -1, "slot")]
)
def test_nothing_out_of_bounds_is_launched(device, offset, slot, cause):
    kernel = gpu.TritonKernel([(torch.zeros((2, 256), dtype=torch.uint8, device=device),)], (0, 256), device)
    with pytest.raises(ValueError, match=cause):
        kernel.run(
            Job(Direction.LOAD, range(1)), Pages(np.ones(512, np.uint8), *np.array([[offset], [slot]]))
        )


def test_programs_that_give_wrong_digests_are_not_used(monkeypatch, caplog):
    monkeypatch.setattr(gpu, "_keys", lambda _: torch.zeros(len(gpu_programs.KEYS) // 8, dtype=torch.uint64))
    with standing_in("triton"):
        assert not gpu.works_on.__wrapped__(torch.device("cpu"))
    assert "will use torch" in caplog.text and "wrong result" in caplog.text


def test_they_compile_for_sm_90_with_wide_accesses_and_no_spills(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_programs"]
    aligned, unaligned, finish = json.loads(subprocess.check_output(command, env=environment))
    assert aligned["wide_loads"] == aligned["wide_stores"] == 4  # 16 KiB among 256 threads.
    assert [each["stack_bytes"] for each in (aligned, unaligned, finish)] == [0, 0, 0]
