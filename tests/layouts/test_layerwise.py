import threading
from pathlib import Path

import numpy as np
import pytest

from kvrouterd_client import Group
from kvrouterd_client._copy.plan import CopyPlan
from tests.support import Engine, claimed, eventually, frozen, new_hashes, random_bytes, summary


@pytest.mark.parametrize("layers", [1, 3, 8, 9, 28, 61])
def test_the_first_band_is_at_most_an_eighth_where_the_layers_allow(connect, fleet, layers):
    cache = connect(fleet.a).register(model="m", page_tokens=1, layers=list(np.zeros((layers, 1, 16))))
    spec = cache._layout.specs[0]
    assert spec.band_bytes[0] <= max(spec.page_bytes / 8, 128)
    assert len(spec.band_bytes) == min(layers, 4)


def test_early_layers_are_ready_while_later_ones_are_still_coming(connect, fleet, monkeypatch):
    writer, reader = Engine(connect(fleet.a), 100), Engine(connect(fleet.b), 100)
    hashes, go_on, scatter = writer.publish(100), threading.Event(), CopyPlan.run
    reader.wait_for(hashes)
    monkeypatch.setattr(
        CopyPlan,
        "run",
        lambda plan, job, pages: (job.bands.start < 1 or go_on.wait(30)) and scatter(plan, job, pages),
    )
    load = reader.load(hashes, layerwise=True, timeout=60)
    assert load.wait_layer(0) == 100
    assert np.array_equal(reader.kv[0], writer.kv[0])
    assert not load.done() and not np.array_equal(reader.kv[3], writer.kv[3])

    load.cancel()
    go_on.set()
    assert load.wait_layer(0) == 100
    assert load.wait_layer(3) == 0
    assert summary(load) == (0, "cancelled")


def test_wait_layer_returns_when_the_source_is_silent(connect, fleet):
    hashes, reader = Engine(connect(fleet.a), 4).publish(4), Engine(connect(fleet.b), 4)
    reader.wait_for(hashes)
    with frozen(fleet.a.process):
        load = reader.load(hashes, layerwise=True, timeout=0.2)
        assert load.wait_layer(0) == 0
    assert summary(load) == (0, "timeout")


def test_a_store_is_fed_layer_by_layer(connect, fleet):
    even, odd = np.zeros((2, 6, 4, 4096), np.uint8)
    final_even, final_odd, landed_even, landed_odd = random_bytes(4, 6, 4, 4096)

    def register(node, even, odd):
        groups = [
            Group(dict(zip(range(first, 12, 2), kv, strict=True))) for first, kv in enumerate((even, odd))
        ]
        return connect(node).register(model="m", page_tokens=4, groups=groups)

    hashes, slots = new_hashes(4), [range(4)] * 2
    writer, reader = register(fleet.a, even, odd), register(fleet.b, landed_even, landed_odd)
    store = writer.store(hashes, slots, layerwise=True, timeout=60)
    for layer in range(12):
        assert not store.done() and writer.lookup(hashes).pages == 0
        (even, odd)[layer % 2][layer // 2] = (final_even, final_odd)[layer % 2][layer // 2]
        store.layer_ready(layer)
    assert summary(store) == (4, "ok")
    eventually(lambda: reader.lookup(hashes).pages == 4)
    load = reader.load(hashes, slots, layerwise=True)
    assert [load.wait_layer(layer) for layer in range(12)] == [4] * 12
    assert np.array_equal(landed_even, final_even) and np.array_equal(landed_odd, final_odd)


def test_a_store_that_is_never_fed_in_full_leaves_nothing(connect, fleet):
    engine, hashes = Engine(connect(fleet.a), 4), new_hashes(4)
    store = engine.store(hashes, layerwise=True, timeout=0.2)
    store.layer_ready(2)
    assert summary(store) == (0, "timeout")
    assert engine.cache.lookup(hashes).pages == 0


def test_the_client_sleeps_once_the_last_layer_has_landed(connect, fleet):
    def wake_ups():
        ours = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
        statuses = [
            Path(f"/proc/self/task/{thread.native_id}/status").read_text()
            for thread in ours
            if thread.name.startswith("kvrouterd")
        ]
        return [line for status in statuses for line in status.splitlines() if "ctxt_switches" in line]

    hashes, reader = Engine(connect(fleet.a), 64).publish(64), Engine(connect(fleet.b), 64)
    reader.wait_for(hashes)
    load = reader.load(hashes, layerwise=True, timeout=600)
    assert load.wait_layer(3) == 64
    eventually(lambda: claimed(fleet.b) == 0)  # Although nobody has asked for the result.

    def undisturbed():
        before = wake_ups()
        sum(number for number in range(1_000_000))
        return before and wake_ups() == before

    eventually(undisturbed)
    assert summary(load) == (64, "ok")
