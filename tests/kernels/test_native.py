"""Each instruction set against xxhash and numpy. `make test-sanitizers` and `test-aarch64` run this too."""

import os
import platform
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvrouterd_client._copy.job import Direction, Job
from kvrouterd_client._copy.native import NativeKernel
from kvrouterd_client._copy.reference import ReferenceKernel
from kvrouterd_client._protocol import _kernel
from kvrouterd_client._protocol.identity import padded, router_keys
from kvrouterd_client._protocol.kernel import INSTRUCTION_SETS
from tests.kernels.layouts import SLOTS, Scene, View, contiguous, layouts

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("KERNEL_EXAMPLES", "150")),
)
each_instruction_set = pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)


def check(scene, kernel, bands=None, threads=1):
    for job in scene.jobs(bands or range(len(scene.bands)), threads):
        scene.check(job, partial(kernel.run, job, scene.pages(job)))


def native(scene, instruction_set):
    return NativeKernel(scene.parts(scene.flats), instruction_set)


def test_the_kernel_was_built_and_offers_what_the_processor_has():
    if platform.machine() == "x86_64":
        flags = Path("/proc/cpuinfo").read_text().split()
        expected = [name for name, flag in (("avx512", "avx512f"), ("avx2", "avx2")) if flag in flags]
    else:
        expected = ["neon"] if platform.machine() == "aarch64" else []
    assert list(INSTRUCTION_SETS) == [*expected, "portable"]


@SEEDED
@given(layouts(), st.integers(0, 70), st.integers(1, 3), st.data())
def test_any_layout(bands, pool_padding, threads, data):
    scene = Scene(bands, pool_padding)
    first_band = data.draw(st.integers(0, len(bands) - 1))
    chosen = range(first_band, data.draw(st.integers(first_band + 1, len(bands))))
    for instruction_set in INSTRUCTION_SETS:
        check(scene, native(scene, instruction_set), chosen, threads)
    check(scene, ReferenceKernel(scene.parts(scene.flats), scene.band_starts, ()), chosen, threads)


@each_instruction_set
def test_every_length_around_the_stripes_and_blocks(instruction_set):
    for size_bytes in (*range(241, 400), *range(950, 1160), *range(2040, 2120), *range(4090, 4240)):
        scene = Scene([[contiguous(size_bytes, size_bytes % 7)]], size_bytes % 5, pages=1)
        check(scene, native(scene, instruction_set))


@each_instruction_set
@pytest.mark.parametrize("start", [0, 1, 16, 32, 48])
def test_jobs_that_are_large_enough_to_bypass_the_cache(instruction_set, start):
    heads = View(1, (SLOTS, 8, 40, 256), (81920, 256, 2048, 1), start, start + SLOTS * 81920)
    nope = View(1, (SLOTS, 64, 1024), (73728, 1152, 1), start, start + SLOTS * 73728)
    bands = [[contiguous(300_032, start), heads, nope], [contiguous(100_001, start), heads]]
    scene = Scene(bands, start)
    check(scene, native(scene, instruction_set), threads=4)


@each_instruction_set
def test_a_digest_is_of_the_bytes_that_were_copied_while_their_source_changes(instruction_set):
    scene, is_done = Scene([[contiguous(200_003), contiguous(33)]]), threading.Event()
    kernel, load = native(scene, instruction_set), Job(Direction.LOAD, range(1))

    def change():
        while not is_done.is_set():
            scene.pool += 1

    changer = threading.Thread(target=change)
    changer.start()
    try:
        for _ in range(20):
            digests = kernel.run(load, scene.pages(load))
            assert digests.tolist() == scene.expect(Job(Direction.STORE, range(1)))[2]
    finally:
        is_done.set()
        changer.join()


def test_a_stop_ends_a_job_with_whole_leading_pages():
    """The first page's tensor is the stop flag, so the job stops itself."""
    pool, tensor = np.ones(4 << 20, np.uint8), np.zeros((4, 1 << 20), np.uint8)
    digests, layout = np.zeros(4, np.uint64), _kernel.layout(((tensor,),))
    places = np.arange(4) << 20, np.arange(4)
    assert _kernel.copy("portable", layout, 1, 0, 1, pool, *places, digests, tensor[1, :1], 1) == 2
    assert tensor.all(axis=1).tolist() == tensor.any(axis=1).tolist() == [True, True, False, False]


def read_only(array):
    array.flags.writeable = False
    return array


def arguments(**changes):
    return {
        "instruction_set": "portable",
        "layout": _kernel.layout(((np.zeros((3, 300), np.uint8),), (np.zeros((2, 100), np.int32),))),
        "action": 1,
        "first_band": 0,
        "bands": 2,
        "pool": np.zeros(1400, np.uint8),
        "offsets": np.array([0, 700]),
        "slots": np.array([1, 0]),
        "digests": np.zeros(4, np.uint64),
        "stop": np.zeros(1, np.uint8),
        "threads": 1,
    } | changes


def layout_of(*parts):
    return _kernel.layout(((np.zeros((2, 300), np.uint8),), parts))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"offsets": np.array([0, 701])}, "outside the pool"),
        ({"offsets": np.array([-1, 0])}, "outside the pool"),
        ({"offsets": np.array([0, sys.maxsize])}, "outside the pool"),
        ({"pool": np.zeros(10, np.uint8)}, "outside the pool"),
        ({"slots": np.array([0, 2])}, "slot is out of range"),
        ({"slots": np.array([-1, 0])}, "slot is out of range"),
        ({"slots": np.array([0])}, "lengths"),
        ({"digests": np.zeros(3, np.uint64)}, "lengths"),
        ({"stop": np.zeros(0, np.uint8)}, "lengths"),
        ({"digests": read_only(np.zeros(4, np.uint64))}, "digests must be"),
        ({"slots": np.array([0, 1], np.int32)}, "slots must be"),
        ({"slots": np.array([0, 1], ">i8")}, "slots must be"),
        ({"pool": np.zeros(2800, np.uint8)[::2]}, "pool must be"),
        ({"pool": read_only(np.zeros(1400, np.uint8)), "action": 2}, "pool must be"),
        ({"first_band": 1}, "bands are out of range"),
        ({"first_band": -1}, "bands are out of range"),
        ({"bands": 0}, "bands are out of range"),
        ({"threads": 0}, "threads"),
        ({"threads": 17}, "threads"),
        ({"action": 3}, "no such"),
        ({"instruction_set": "mmx"}, "lacks that instruction set"),
        ({"layout": None}, "PyCapsule"),
        ({"layout": layout_of(np.zeros((2, 240), np.uint8))}, "more than 240"),
        ({"layout": layout_of(read_only(np.zeros((2, 400), np.uint8)))}, "read-only"),
        ({"layout": layout_of(400), "action": 2}, "gaps"),
    ],
)
def test_it_checks_every_bound_itself(changes, cause):
    assert _kernel.copy(*arguments().values()) == 2
    with pytest.raises(ValueError, match=cause):
        _kernel.copy(*arguments(**changes).values())


@pytest.mark.parametrize(
    "bands",
    [
        (),
        [(1,)],
        ((),),
        ([1],),
        ((0,),),
        ((1 << 70,),),
        ((1 << 47, 1 << 47),),
        ((np.zeros(()),),),
        ((np.zeros((2, 0)),),),
        ((np.zeros((2, 2), object),),),
    ],
)
def test_a_bad_layout_is_refused(bands):
    with pytest.raises(ValueError):
        _kernel.layout(bands)


_some_hashes = st.integers(7, 33).flatmap(lambda size: st.lists(st.binary(min_size=size, max_size=size)))


@SEEDED
@given(
    _some_hashes, st.lists(st.sampled_from([None, b"", b"12345678", bytearray(8), "12345678"]), max_size=1)
)
def test_plain_hashes_are_distinct_bytes_of_one_permitted_length(hashes, odd):
    for given_hashes in (hashes + odd, odd + hashes, hashes + hashes[:1]):
        lengths = {len(each) if type(each) is bytes else 0 for each in given_hashes}
        is_plain = len(lengths) <= 1 and lengths <= set(range(8, 33))
        assert _kernel.are_plain_hashes(given_hashes) == (
            is_plain and len(set(given_hashes)) == len(given_hashes)
        )


@SEEDED
@given(st.lists(st.integers(-1, 60) | st.sampled_from([True, 1.0, None, 1 << 63, 1 << 70]), max_size=8))
def test_plain_slots_are_distinct_integers_in_range(slots):
    is_plain = all(type(slot) is int and 0 <= slot < 50 for slot in slots) and len(set(slots)) == len(slots)
    assert _kernel.pack_plain_slots(slots, 50) == (np.array(slots, np.int64).tobytes() if is_plain else None)


def test_long_and_regular_requests_take_the_quick_way():
    assert _kernel.are_plain_hashes([page.to_bytes(32, "big") for page in range(100_000)])
    assert _kernel.pack_plain_slots(list(range(0, 1 << 26, 1 << 10)), 1 << 26) is not None


@SEEDED
@given(st.lists(st.binary(max_size=40), min_size=1), st.binary(min_size=32, max_size=32))
def test_router_keys_equal_numpys(hashes, namespace):
    assert (
        _kernel.router_keys(hashes, namespace)
        == router_keys(padded([each[:32] for each in hashes]), namespace).tobytes()
    )
    for arguments in (([*hashes, 1], namespace), (hashes, namespace[1:])):
        with pytest.raises(ValueError):
            _kernel.router_keys(*arguments)
