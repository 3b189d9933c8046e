import uuid

import numpy as np
import pytest

from kvrouterd_client import Group
from kvrouterd_client._copy.plan import CopyPlan
from kvrouterd_client._operations.handoff_record import Record
from tests.support import (
    MIB,
    PAGE_BYTES,
    Engine,
    claimed,
    eventually,
    flip_bit,
    moved,
    new_hashes,
    random_bytes,
    summary,
)


@pytest.fixture
def request_id():
    return uuid.uuid4().hex


def offered(node):
    return node.metric("kvrouterd_offered_pages")


@pytest.mark.parametrize("decode_asks_first", [False, True])
@pytest.mark.parametrize("decode_node", ["a", "b"])
def test_77_tokens_arrive_and_decode_resumes_at_77(
    connect, fleet, request_id, decode_asks_first, decode_node
):
    prefill, decode = Engine(connect(fleet.a), 8), Engine(connect(getattr(fleet, decode_node)), 8)
    held, used_bytes = offered(fleet.a), fleet.a.metric("kvrouterd_pool_used_bytes")

    def take():
        return decode.cache.take(request_id, [7, 1, 2, 6, 0], tokens=77, metadata_version=3)

    early = take() if decode_asks_first else None
    decode.cache.lookup(new_hashes(1))
    assert not (early and early.done())
    offer = prefill.cache.offer(request_id, range(5), tokens=77, metadata=b"first token", metadata_version=3)
    assert summary(offer) == (5, "ok")
    sent, prefill.kv[:] = prefill.kv.copy(), 0
    result = (early or take()).result()

    assert (result.status, result.pages, result.tokens, result.position) == ("ok", 5, 77, 77)
    assert result.metadata == b"first token"
    assert np.array_equal(decode.kv[:, [7, 1, 2, 6, 0]], sent[:, :5])
    eventually(lambda: offered(fleet.a) == held and fleet.a.metric("kvrouterd_pool_used_bytes") == used_bytes)


def test_a_draft_is_handed_over_beside_its_target(connect, fleet, request_id):
    for domain, tokens in (("target", 77), ("draft", 76)):
        prefill, decode = (Engine(connect(node), 5, domain=domain) for node in (fleet.a, fleet.b))
        assert summary(prefill.cache.offer(request_id, range(5), tokens=tokens, position=77)) == (5, "ok")
        result = decode.cache.take(request_id, range(5), tokens=tokens).result()
        assert (result.tokens, result.position) == (tokens, 77)
        assert decode.has_pages_of(prefill, 5)


def test_an_offer_outlasts_eviction_and_its_engine(connect, cluster, request_id):
    node = cluster.node(MIB, None)
    node.wait_ready()
    client = connect(node)
    prefill, decode = Engine(client, 5), Engine(connect(node), 16)
    assert summary(prefill.cache.offer(request_id, range(5), tokens=77)) == (5, "ok")
    client.close()
    assert summary(decode.store(new_hashes(16))) == (10, "full")
    assert (offered(node), claimed(node)) == (6, 0)
    assert summary(decode.cache.offer("too large", range(16), tokens=256)) == (0, "full")
    assert summary(decode.cache.take(request_id, range(5), tokens=77)) == (5, "ok")
    assert decode.has_pages_of(prefill, 5)
    assert offered(node) == 0
    assert summary(decode.store(new_hashes(16))) == (16, "ok")


@pytest.mark.parametrize("end", ["withdrawn by prefill", "withdrawn by decode", "expired"])
def test_an_offer_that_is_not_taken_is_freed(connect, fleet, request_id, end):
    prefill, decode = Engine(connect(fleet.a), 2), Engine(connect(fleet.b), 2)
    held, ended = offered(fleet.a), fleet.a.metric("kvrouterd_offers_total", outcome=end.split()[0])
    assert summary(
        prefill.cache.offer(request_id, [0, 1], tokens=20, ttl=0.2 if end == "expired" else 60)
    ) == (2, "ok")
    if end != "expired":
        cache = prefill.cache if "prefill" in end else decode.cache
        assert cache.withdraw(request_id).result().status == "ok"
    eventually(lambda: offered(fleet.a) == held)
    assert fleet.a.metric("kvrouterd_offers_total", outcome=end.split()[0]) == ended + 1
    eventually(lambda: decode.cache.withdraw(request_id).result().status == "miss")
    assert summary(decode.cache.take(request_id, [0, 1], tokens=20, timeout=0.1)) == (0, "timeout")


def test_an_id_in_use_is_refused_and_the_first_offer_stands(connect, fleet, request_id):
    first, second, decode = (Engine(connect(fleet.a), 2) for _ in range(3))
    held = offered(fleet.a)
    assert summary(first.cache.offer(request_id, [0, 1], tokens=20)) == (2, "ok")
    refused = second.cache.offer(request_id, [0, 1], tokens=20).result()
    assert summary(refused) == (0, "invalid") and "on offer already" in refused.detail
    eventually(lambda: offered(fleet.a) == held + 3)
    assert summary(decode.cache.take(request_id, [0, 1], tokens=20)) == (2, "ok")
    assert decode.has_pages_of(first, 2)
    assert summary(second.cache.offer(request_id, [0, 1], tokens=20)) == (2, "ok")
    assert summary(decode.cache.take(request_id, [0, 1], tokens=20)) == (2, "ok")
    assert decode.has_pages_of(second, 2)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "cause"),
    [
        ((5, 16, 8), "f2", {"tokens": 78}, "tokens is 78 here but 77 there"),
        ((5, 16, 8), "f2", {"metadata_version": 2}, "metadata_version is 2 here but 0 there"),
        ((5, 16, 8), "f4", {}, "group 0 dtype is float32 here but float16 there"),
        ((5, 8, 16), "f2", {}, "group 0 shapes is 1 x (float16[8,16]) here but 1 x (float16[16,8]) there"),
    ],
)
def test_a_mismatch_fails_the_request_by_name_and_loses_nothing(
    connect, fleet, request_id, shape, dtype, options, cause
):
    sent, wrong, right = np.ones((5, 16, 8), "f2"), np.zeros(shape, dtype), np.zeros((5, 16, 8), "f2")
    prefill, misfit, decode = (
        connect(node).register(model="m", page_tokens=16, layers=[kv])
        for node, kv in ((fleet.a, sent), (fleet.b, wrong), (fleet.b, right))
    )
    assert summary(prefill.offer(request_id, range(5), tokens=77)) == (5, "ok")
    result = misfit.take(request_id, range(5), **{"tokens": 77, **options}).result()
    assert summary(result) == (0, "invalid") and cause in result.detail
    assert not wrong.any()
    with pytest.raises(ValueError, match="5 pages but 4 slots"):
        decode.take(request_id, range(4), tokens=77)
    assert summary(decode.take(request_id, range(5), tokens=77)) == (5, "ok")


def test_a_corrupt_page_fails_the_whole_request(connect, fleet, request_id):
    prefill, decode = Engine(connect(fleet.a), 5), Engine(connect(fleet.b), 5)
    assert summary(prefill.cache.offer(request_id, range(5), tokens=77)) == (5, "ok")
    flip_bit(fleet.a, prefill.kv[0, 4, :32])
    assert summary(decode.cache.take(request_id, range(5), tokens=77)) == (0, "corrupt")
    assert summary(decode.cache.withdraw(request_id)) == (0, "ok")


@pytest.mark.parametrize("end", ["withdrawal", "expiry"])
def test_nothing_is_recycled_while_in_flight(connect, cluster, monkeypatch, request_id, end):
    node = cluster.node(8 * PAGE_BYTES, None, "--no-checksums")  # Which would hide a recycled page.
    node.wait_ready()
    prefill, decode, churner = (Engine(connect(node), 8) for _ in range(3))
    sent, scatter = prefill.kv.copy(), CopyPlan.run

    def interfere(plan, *arguments):
        if plan is decode.cache._layout.sources(0, 1)[0][1]:
            monkeypatch.undo()
            if end == "withdrawal":
                assert prefill.cache.withdraw(request_id).result().status == "ok"
            else:
                assert summary(prefill.cache.offer("later", [0], tokens=1, ttl=0.5)) == (1, "ok")
                eventually(lambda: node.metric("kvrouterd_offers_total", outcome="expired"))
                assert offered(node) == 3
            churner.store(new_hashes(8)).result()
        return scatter(plan, *arguments)

    assert summary(prefill.cache.offer(request_id, [0, 1], tokens=32, ttl=0.5)) == (2, "ok")
    monkeypatch.setattr(CopyPlan, "run", interfere)
    assert summary(decode.cache.take(request_id, [0, 1], tokens=32)) == (2, "ok")
    assert np.array_equal(decode.kv[:, :2], sent[:, :2])


def test_a_waiting_take_can_be_cancelled(connect, fleet, request_id):
    take = Engine(connect(fleet.b), 1).cache.take(request_id, [0], tokens=1)
    take.cancel()
    assert summary(take) == (0, "cancelled")


def test_a_record_of_another_format_is_refused():
    record = Record(1, 77, 77, 0, "", {}, {})
    assert Record.decode(record.encode()) == record
    with pytest.raises(ValueError, match="format is 2"):
        Record.decode(record.encode().replace(b'"format": 1', b'"format": 2'))


@pytest.mark.parametrize(("prefill_ranks", "decode_ranks"), [(4, 2), (1, 2), (2, 8)])
def test_a_handoff_changes_tensor_parallel_size(connect, fleet, request_id, prefill_ranks, decode_ranks):
    whole, latent, held = random_bytes(3, 4, 32), random_bytes(3, 32), offered(fleet.a) + offered(fleet.c)

    def register(node, rank, ranks, blank):
        heads = whole[:, rank * 4 // ranks :][:, : max(1, 4 // ranks)]
        kv = [np.zeros_like(part) if blank else part for part in (heads, latent)]
        groups = [Group(kv[:1], head_axis=1, kv_heads=4), Group(kv[1:], replicated=True)]
        return connect(node).register(model="m", page_tokens=8, groups=groups, shard=(rank, ranks)), kv, heads

    for rank in range(prefill_ranks):
        cache, _, _ = register((fleet.a, fleet.c)[rank % 2], rank, prefill_ranks, blank=False)
        assert summary(cache.offer(request_id, [range(3)] * 2, tokens=20)) == (3, "ok")
    for rank in range(decode_ranks):  # One after another: the offer must last until the last has taken.
        cache, kv, heads = register(fleet.b, rank, decode_ranks, blank=True)
        assert summary(cache.take(request_id, [range(3)] * 2, tokens=20)) == (3, "ok")
        assert np.array_equal(kv[0], heads) and np.array_equal(kv[1], latent)
    eventually(lambda: offered(fleet.a) + offered(fleet.c) <= held)


def replicas(connect, node, ranks):
    arrays = [random_bytes(2, 64) for _ in range(ranks)]
    return arrays, [
        connect(node).register(
            model="m", page_tokens=8, groups=[Group([kv], replicated=True)], shard=(rank, ranks)
        )
        for rank, kv in enumerate(arrays)
    ]


def test_ranks_that_try_again_find_the_offer_and_fetch_replicated_pages_once(connect, fleet, request_id):
    ((sent,), (prefill,)), (landed, decode) = replicas(connect, fleet.a, 1), replicas(connect, fleet.b, 2)
    held, before = offered(fleet.a), moved(fleet.a, "source_write")
    assert summary(prefill.offer(request_id, [[0, 1]], tokens=9)) == (2, "ok")
    assert summary(decode[0].take(request_id, [[0, 1]], tokens=9)) == (2, "ok")
    assert summary(decode[1].take(request_id, [[0, 1]], tokens=10)) == (0, "invalid")
    for rank in (1, 0):
        assert summary(decode[rank].take(request_id, [[0, 1]], tokens=9, attempt=1)) == (2, "ok")
        assert np.array_equal(landed[rank], sent)
    eventually(lambda: offered(fleet.a) == held)
    record_bytes = 32 << 10
    assert moved(fleet.a, "source_write") - before == sent.nbytes + 4 * record_bytes


def test_a_take_waits_out_an_earlier_offer_that_the_router_still_lists(connect, fleet, request_id):
    prefill, decode = Engine(connect(fleet.a), 1), Engine(connect(fleet.b), 1)
    for _ in range(20):
        assert summary(prefill.cache.offer(request_id, [0], tokens=1)) == (1, "ok")
        assert summary(prefill.cache.take(request_id, [0], tokens=1)) == (1, "ok")
        take = decode.cache.take(request_id, [0], tokens=1, timeout=0.06)
        assert summary(take) == (0, "timeout")


def test_withdrawing_ends_the_caches_own_take(connect, fleet, request_id):
    cache = Engine(connect(fleet.b), 1).cache
    take = cache.take(request_id, [0], tokens=1)
    cache.withdraw(request_id).result()
    assert summary(take) == (0, "cancelled")
    with pytest.raises(ValueError, match="ttl must be more than 0"):
        cache.offer(request_id, [0], tokens=1, ttl=0)


def test_a_take_leaves_out_the_pages_that_the_decoder_has(fleet, connect):
    prefill, decode = Engine(connect(fleet.a), 4), Engine(connect(fleet.b), 4)
    before = decode.kv.copy()
    assert prefill.cache.offer("partial", range(4), tokens=60).result().status == "ok"
    assert decode.cache.take("partial", [2, 3], tokens=60, first_page=2).result().status == "ok"
    assert np.array_equal(decode.kv[:, 2:], prefill.kv[:, 2:])
    assert np.array_equal(decode.kv[:, :2], before[:, :2])
    with pytest.raises(ValueError, match="past the pages"):
        decode.cache.take("partial", [], tokens=60, first_page=4)
