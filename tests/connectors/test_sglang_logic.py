"""The parts of the SGLang connectors that need no SGLang, against real nodes."""

import json
import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrouterd_client import Client
from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors._pools import Need, Pool, Pools, Promise, in_common
from kvrouterd_client.connectors.sglang._hints import hint_in, hint_of
from kvrouterd_client.connectors.sglang._host import host_pages
from kvrouterd_client.connectors.sglang._weights import Weights
from tests.support import claimed, eventually, frozen, moved, new_hashes, random_bytes


@pytest.fixture
def open_pools():
    opened = []

    def open_pools(node, shard=(0, 1), **settings):
        settings = Settings(address=node.address, **{"lookup_timeout": 5.0} | settings)
        opened.append(Pools(settings, Namespace(name="test", revision="1"), shard))
        for name in ("kv", "swa"):
            opened[-1].add(name, Pool({0: random_bytes(16, 256)}, 4, replicated=True))
        return opened[-1]

    yield open_pools
    for pools in opened:
        pools.client.close()


def put(pools, name, hashes, pages):
    assert pools.store(name, [hashes[page] for page in pages], list(pages)).result().status == "ok"


def test_a_trailing_pool_allows_only_the_lengths_that_end_a_window(fleet, open_pools):
    writer, reader, hashes = open_pools(fleet.a), open_pools(fleet.b), new_hashes(10)
    put(writer, "kv", hashes, [*range(8), 9])
    put(writer, "swa", hashes, [0, 3, 4, 5, 7, 8, 9])
    needs = [Need("kv", hashes), Need("swa", hashes, trailing_pages=2)]
    expected = [list(range(1, 9)), [1, 5, 6, 9, 10]]
    eventually(lambda: reader.usable(needs) == expected)
    assert in_common(expected) == [1, 5, 6]

    promise = Promise(reader, needs, 6)
    assert (promise.prefixes, claimed(fleet.b)) == ([6], 6 + 2)
    assert promise.answers(reader, needs, 6) and not promise.answers(reader, needs, 5)
    reader.rename(reader.namespace.after_update())
    assert not promise.answers(reader, needs, 6)
    promise.release()


def test_a_promise_covers_only_what_it_could_claim(fleet, open_pools):
    pools, hashes = open_pools(fleet.a), new_hashes(6)
    put(pools, "kv", hashes, range(4))
    put(pools, "swa", hashes, range(6))
    for needs, prefixes in (
        ([Need("kv", hashes), Need("swa", hashes)], [1, 2, 3, 4]),
        ([Need("kv", hashes), Need("swa", hashes, trailing_pages=2)], []),
    ):
        promise = Promise(pools, needs, 6)
        assert promise.prefixes == prefixes
        promise.release()


def test_each_rank_of_a_split_load_claims_its_share(fleet, open_pools):
    hashes = new_hashes(5)
    put(open_pools(fleet.a, (0, 2)), "kv", hashes, range(5))
    for rank, (node, share) in enumerate([(fleet.b, 3), (fleet.c, 2)]):
        pools, before = open_pools(node, (rank, 2)), moved(fleet.a, "source_write")
        eventually(lambda pools=pools: pools.usable([Need("kv", hashes)]) == [[1, 2, 3, 4, 5]])
        promise = Promise(pools, [Need("kv", hashes)], 5, split=["kv"])
        assert (promise.prefixes[-1], moved(fleet.a, "source_write") - before) == (5, share * 256)
        promise.release()


def test_backpressure_skips_stores_and_is_counted(fleet, open_pools, monkeypatch):
    pools, before = open_pools(fleet.a), moved(fleet.a, "store")
    monkeypatch.setattr(Client, "backpressure", True)
    assert pools.store("kv", new_hashes(2), [0, 1]) is None
    assert (pools.statistics.totals(), moved(fleet.a, "store")) == ({"store_skipped": 1}, before)


def test_a_frozen_node_is_waited_for_once(fleet, open_pools, monkeypatch):
    pools, hashes = open_pools(fleet.a, lookup_timeout=0.2, store_timeout=0.2), new_hashes(2)
    assert pools.cache("kv").store(hashes, [[0, 1]]).result().pages == 2
    with frozen(fleet.a.process):
        for _ in range(3):
            assert pools.usable([Need("kv", hashes)]) == [[]]
            if store := pools.store("kv", hashes, [0, 1]):
                pools.record("store", store.result())
    counts = {"lookup_timeout": 1, "lookup_paused": 2, "store_timeout": 1, "store_paused": 2}
    assert counts.items() <= pools.statistics.totals().items()
    later_s = time.monotonic() + 6
    clock = SimpleNamespace(monotonic=lambda: later_s)
    monkeypatch.setattr("kvrouterd_client.connectors._pools.time", clock)
    eventually(lambda: pools.usable([Need("kv", hashes)]) == [[1, 2]])


class HostPool:
    """`[layer, token, byte]`, with a page's place in each layer given as SGLang gives it."""

    page_size, size = 4, 32

    def __init__(self, order=range(8)):
        self.memory, self._order = torch.zeros(3, self.size, 5, dtype=torch.uint8), order

    def get_page_buffer_meta(self, indices):
        return [layer[self._order[int(indices[0]) // 4] * 4].data_ptr() for layer in self.memory], [20] * 3


def test_host_pages_are_the_pools_own_memory():
    pool = HostPool()
    pages = host_pages(pool)
    pages[2][7] = np.arange(1, 21)
    assert [each.shape for each in pages] == [(8, 20)] * 3
    assert pool.memory[2, 28:].flatten().tolist() == list(range(1, 21)) and pool.memory.count_nonzero() == 20


def test_a_pool_with_uneven_pages_is_refused():
    with pytest.raises(ValueError, match="not evenly spaced"):
        host_pages(HostPool(order=[0, 1, 2, 3, 4, 5, 7, 6]))


def test_a_salted_requests_hint_is_put_in_the_stores_terms():
    def envelope(blocks):
        return {"actions": [{"action_type": "kv.fetch", "payload": {"block_hashes": blocks}}]}

    events = {"00" * 7 + "01" + "ff" * 24: 2**64 - 5, "00" * 7 + "02" + "ff" * 24: 6}
    salted = {"storage_key_to_event_hash": events}
    assert json.loads(hint_in({"kv_hints": envelope([-5, 6, 7]), **salted})) == envelope([1, 2, 7])
    assert json.loads(hint_in({"kv_hints": envelope([-5, 6])})) == envelope([-5, 6])
    assert json.loads(hint_in({"kv_hints": envelope(None), **salted})) == envelope(None)
    assert hint_in(None) is hint_in(salted) is None


def test_a_hint_is_taken_from_either_field_of_a_request():
    def request(parameters, **fields):
        return SimpleNamespace(sampling_params=SimpleNamespace(custom_params=parameters), **fields)

    assert hint_of(request({"supernode_peer": "text"})) == "text"
    assert hint_of(request({"supernode_peer": "text"}, kv_hints={"actions": []})) == '{"actions": []}'
    assert hint_of(request(None)) is hint_of(request({"supernode_peer": 7}, kv_hints=None)) is None


@pytest.fixture
def watched():
    """The methods that `Weights` wraps, with nothing behind them. The engine's tests run SGLang's own."""

    class Engine:
        def record_weight_version_change(self, new_version): ...

        def _observe_weight_load(self, source):
            return nullcontext()

        def flush_cache_after_weight_update(self, is_idle):
            self.revision_at_flush = weights.revision
            return is_idle, ""

        def begin_weight_update(self, success):
            return SimpleNamespace(success=success)

        end_weight_update = begin_weight_update

        def update(self, version, fails=False, is_idle=True):
            with self._observe_weight_load("tensor"):
                if not fails:
                    self.record_weight_version_change(new_version=version)
                    self.flush_cache_after_weight_update(is_idle)

    weights = Weights("default")
    weights.watch(Engine, Engine)
    return Engine(), weights


def test_only_an_update_that_succeeds_with_a_new_version_shares_pages(watched):
    engine, weights = watched
    engine.update("run/1")
    revisions = [weights.revision]
    for version, fails in [("run/1", False), (None, False), ("run/2", True)]:
        engine.update(version, fails)
        revisions.append(weights.revision)
    assert [each.partition("-")[0] for each in revisions] == ["run/1", "random", "random", "random"]
    assert len(set(revisions)) == 4


@pytest.mark.parametrize("last_call_fails", [False, True])
def test_an_update_in_several_calls_takes_its_version_at_the_end(watched, last_call_fails):
    engine, weights = watched
    engine.begin_weight_update(True)
    assert weights.revision.startswith("random-")
    engine.update("run/1")
    engine.update("run/1", last_call_fails)
    assert weights.revision.startswith("random-")
    engine.end_weight_update(True)
    assert (weights.revision == "run/1") != last_call_fails


@pytest.mark.parametrize("in_session", [False, True])
def test_a_version_names_nothing_until_the_old_kv_is_flushed(watched, in_session):
    engine, weights = watched
    for is_idle in (False, True):
        engine.begin_weight_update(in_session)
        engine.update("run/1", is_idle=is_idle)
        engine.end_weight_update(in_session)
        assert engine.revision_at_flush.startswith("random-")
        assert (weights.revision == "run/1") == is_idle
