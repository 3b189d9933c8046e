import gc
import subprocess
import sys

import numpy as np
import pytest
import torch

from kvrouterd_client import Client, Group, page_hashes
from kvrouterd_client._copy.plan import CopyPlan
from tests.support import (
    MIB,
    PAGE_BYTES,
    Engine,
    eventually,
    flip_bit,
    frozen,
    kill,
    new_hashes,
    random_bytes,
    restart,
    summary,
)


def allocate(client, slots):
    return client.allocate(
        model="test", page_tokens=16, layers=[np.empty((slots, PAGE_BYTES // 4), np.uint8)] * 4
    )


def allocated(node):
    return node.metric("kvrouterd_allocated_bytes")


def forbid_copies(monkeypatch):
    run = CopyPlan.run

    def only_hash(plan, job, pages):
        assert job.in_place
        return run(plan, job, pages)

    monkeypatch.setattr(CopyPlan, "run", only_hash)


@pytest.mark.parametrize("layerwise", [False, True])
def test_local_and_remote_pages_arrive_with_no_copy_in_the_engine(fleet, connect, monkeypatch, layerwise):
    there, here, cache = (
        Engine(connect(fleet.a), 90),
        Engine(connect(fleet.b), 90),
        allocate(connect(fleet.b), 128),
    )
    here.kv[:], hashes = there.kv, there.publish(90)
    here.cache.store(hashes[20:30], range(20, 30)).result()
    here.wait_for(hashes)
    forbid_copies(monkeypatch)
    slots = np.r_[0:50, np.random.default_rng(0).permutation(np.arange(50, 128))[:40]]
    load = cache.load(hashes, slots, layerwise=layerwise)
    assert cache.direct and load.wait_layer(0) == 90 and summary(load) == (90, "ok") and load.released()
    assert np.array_equal(np.stack(cache.layers)[:, slots], there.kv)
    assert not np.delete(np.stack(cache.layers), slots, axis=1).any()


def test_slots_are_published_in_place_and_retracted(fleet, connect, monkeypatch):
    cache, reader, neighbour = (
        allocate(connect(fleet.a), 8),
        Engine(connect(fleet.b), 8),
        Engine(connect(fleet.a), 8),
    )
    kv, hashes = random_bytes(4, 8, PAGE_BYTES // 4), new_hashes(8)
    for layer, values in zip(cache.layers, kv, strict=True):
        layer[:] = values
    with monkeypatch.context() as patch:
        forbid_copies(patch)
        assert summary(cache.publish(hashes, range(8))) == (8, "ok")
    reader.wait_for(hashes)
    assert summary(reader.load(hashes, keep=False)) == (8, "ok") and np.array_equal(reader.kv, kv)
    with pytest.raises(ValueError, match="slot 0 is published"):
        cache.load(new_hashes(1), [0])
    assert summary(cache.publish(new_hashes(1), [0])) == (0, "invalid")

    with neighbour.cache.claim(hashes) as claim:
        assert summary(claim) == (8, "ok")
        assert summary(cache.retract([6, 7], timeout=0.1)) == (0, "timeout")
        retraction = cache.retract([6, 7])
        assert np.array_equal(claim.view(7, 3), kv[3, 7]) and not retraction.done()
    assert summary(retraction) == (2, "ok")
    assert neighbour.cache.lookup(hashes).pages == 6
    assert summary(cache.load(hashes[:2], [7, 6])) == (2, "ok") and np.array_equal(
        cache.layers[1][7], kv[1, 0]
    )


def test_a_corrupt_page_is_caught_in_its_slot(fleet, connect):
    writer, cache = Engine(connect(fleet.a), 8), allocate(connect(fleet.b), 8)
    hashes = writer.publish(8)
    eventually(lambda: cache.lookup(hashes).pages == 8)
    flip_bit(fleet.a, writer.kv[2, 5, :32])
    load = cache.load(hashes, range(8))
    assert summary(load) == (5, "corrupt") and load.released(timeout=10)


def test_slots_are_released_only_when_nothing_can_write_them(fleet, connect):
    writer, cache = Engine(connect(fleet.a), 400), allocate(connect(fleet.b), 400)
    hashes = writer.publish(400)
    eventually(lambda: cache.lookup(hashes).pages == 400)
    assert summary(cache.load(hashes[:1], [0])) == (1, "ok")
    with frozen(fleet.a.process):
        load = cache.load(hashes, range(400), timeout=0.2)
        assert summary(load) == (0, "timeout")
        assert not load.released(timeout=0.1)
        assert load.released(timeout=20)
        for layer in cache.layers:
            layer[:] = 7
    other = Engine(connect(fleet.b), 400)
    assert summary(other.load(hashes, keep=False)) == (400, "ok")
    assert (np.stack(cache.layers) == 7).all()


def test_a_stalled_owner_gives_way_to_another(fleet, connect):
    first, second, cache = (
        Engine(connect(fleet.a), 100),
        Engine(connect(fleet.c), 100),
        allocate(connect(fleet.b), 100),
    )
    hashes = first.publish(100)
    # With the longer run, the first is asked first.
    second.store(hashes[:99]).result()
    second.wait_for(first.publish(1)), first.wait_for(second.publish(1))
    with frozen(fleet.a.process):
        assert cache.load(hashes, range(100), timeout=1.5).result().pages == 99
    assert np.array_equal(np.stack(cache.layers)[:, :99], second.kv[:, :99])


def test_an_allocation_outlasts_its_node(cluster, connect):
    node = cluster.node(4 * MIB, None)
    node.wait_ready()
    cache, published = allocate(connect(node), 32), new_hashes(2)
    for layer in cache.layers:
        layer[:] = 9
    assert summary(cache.publish(published, [0, 1])) == (2, "ok")
    with frozen(node.process):
        load = cache.load(new_hashes(1), [5], timeout=0.1)
        assert summary(load) == (0, "timeout") and not load.released(timeout=0.1)
        assert cache.retract([0], timeout=0.1).result().status == "timeout"
    kill(node)
    assert load.released(timeout=10) and summary(cache.retract([0])) == (1, "ok")

    restart(node)
    other = Engine(connect(node), 30)
    assert other.cache.lookup(published).pages == 0
    hashes = [other.publish(30) for _ in range(3)][-1]
    assert (np.stack(cache.layers) == 9).all() and allocated(node) == 2 * MIB
    assert summary(cache.load(hashes, range(2, 32))) == (30, "ok")
    assert np.array_equal(np.stack(cache.layers)[:, 2:], other.kv)

    # With its pool gone the memory is the engine's own, and pages are copied.
    restart(node, "--start-empty")
    other = Engine(connect(node), 4)
    hashes = other.publish(4)
    eventually(lambda: cache.lookup(hashes).pages == 4)
    assert summary(cache.load(hashes, range(2, 6))) == (4, "ok") and allocated(node) == 0
    assert np.array_equal(np.stack(cache.layers)[:, 2:6], other.kv)


PUBLISHER = """
import os, sys
import numpy as np
from kvrouterd_client import Client, page_hashes
layers = [np.empty((32, 16384), np.uint8)] * 4
cache = Client(sys.argv[1]).allocate(model="test", page_tokens=16, layers=layers)
cache.layers[3][:] = 5
print(cache.publish(page_hashes(range(4), 1), range(4)).result().pages, flush=True)
os.kill(os.getpid(), 9)
"""


def test_published_pages_outlive_their_engine_until_the_space_is_needed(cluster, connect):
    node = cluster.node(4 * MIB, None)
    node.wait_ready()
    assert (
        subprocess.run([sys.executable, "-c", PUBLISHER, node.address], capture_output=True).stdout == b"4\n"
    )
    eventually(lambda: allocated(node) == 0)
    reader, hashes = Engine(connect(node), 64), page_hashes(range(4), 1)
    assert summary(reader.load(hashes)) == (4, "ok") and (reader.kv[3, :4] == 5).all()
    reader.publish(64)
    assert reader.cache.lookup(hashes).pages == 0

    with Client(node.address) as client:
        view = allocate(client, 8).layers[0][2]
    gc.collect()
    eventually(lambda: node.metric("kvrouterd_clients") == 1)
    assert allocated(node) == 8 * PAGE_BYTES
    del view
    eventually(lambda: allocated(node) == 0)


def test_torch_groups_keep_their_form(fleet, connect):
    def groups(make):
        return [
            Group([{"k": make(6, 4, 2, 8), "v": make(6, 4, 2, 8)}], head_axis=2),
            Group([(make(3, 16),)], snapshot=True),
        ]

    source, hashes = groups(lambda *shape: torch.randn(shape).bfloat16()), new_hashes(3)
    writer = connect(fleet.a).register(model="groups", page_tokens=4, groups=source)
    templates = groups(lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"))
    cache = connect(fleet.b).allocate(model="groups", page_tokens=4, groups=templates)
    writer.store(hashes, [[0, 1, 2], [1]]).result()
    eventually(lambda: cache.lookup(hashes).pages == 3)
    assert cache.direct and summary(cache.load(hashes, [[3, 4, 5], [2]])) == (3, "ok")
    assert torch.equal(cache.layers[0]["v"][3:], source[0].layers[0]["v"][:3])
    assert torch.equal(cache.layers[1][0][2], source[1].layers[0][0][1])


def test_without_room_the_tensors_are_the_engines_own(fleet, connect, caplog):
    cache = allocate(connect(fleet.a), 4000)
    assert not cache.direct and "no room for 4000 slots" in caplog.text
    cache.layers[0][1] = 3
    assert summary(cache.publish(hashes := new_hashes(1), [1])) == (1, "ok")
    assert summary(cache.load(hashes, [2])) == (1, "ok") and (cache.layers[0][2] == 3).all()
    with pytest.raises(ValueError, match="differ in slots"):
        connect(fleet.a).allocate(model="m", page_tokens=1, layers=[np.empty((2, 8)), np.empty((3, 8))])
