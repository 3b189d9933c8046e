"""The hit rate counts the pages that reach engines, each once."""

from kvrouterd.node.hits import RECENT_S, Hits
from kvrouterd_client._protocol.identity import Shard, ShelfSpec
from tests.support import MIB, Engine, eventually, flip_bit, frozen, new_hashes, summary


def counted(node):
    return {
        labels["outcome"]: pages for labels, pages in node.samples("kvrouterd_engine_pages_total") if pages
    }


def test_lookups_prefetches_pins_and_claims_are_no_hits(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(4 * MIB, router) for _ in "ab")
    cluster.wait_ready()
    reader = Engine(connect(b), 6)
    hashes = Engine(connect(a), 4).publish(4)
    eventually(lambda: router.metric("kvrouterd_router_pages") == 4)
    prompt = hashes + new_hashes(2)
    for _ in range(3):
        assert reader.cache.lookup(prompt).pages == 4
    assert summary(reader.cache.prefetch(hashes)) == summary(reader.cache.pin(hashes, 60)) == (4, "ok")
    with reader.cache.claim(hashes) as claim:
        assert summary(claim) == (4, "ok")
    assert counted(b) == {"missing": 2}
    # The two pages that it lacks again were counted at the lookup.
    assert summary(reader.load(prompt)) == (4, "miss")
    eventually(lambda: counted(b) == {"missing": 2, "delivered": 4})


def test_pages_that_a_lookup_found_and_a_load_lost_are_failures(cluster, connect):
    router = cluster.router()
    a, b = (cluster.node(4 * MIB, router) for _ in "ab")
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 4), Engine(connect(b), 4)
    hashes = writer.publish(4)
    eventually(lambda: router.metric("kvrouterd_router_pages") == 4)
    with frozen(a.process):
        assert reader.cache.lookup(hashes).pages == 4
        assert reader.load(hashes, timeout=0.3).result().pages == 0
    eventually(lambda: counted(b) == {"failed": 4})
    flip_bit(a, writer.kv[0, 3, :64])
    assert summary(writer.load(hashes)) == (3, "corrupt")
    eventually(lambda: counted(a) == {"delivered": 3, "failed": 1})


def test_the_ranks_of_an_engine_count_once_and_old_pages_leave_the_recent_rate():
    now_s = [1000.0]
    hits, hashes = Hits(lambda: now_s[0]), new_hashes(8)
    ranks = [ShelfSpec({"model": "m"}, Shard(0, rank, 2), (8,)) for rank in range(2)]

    def load(*short_pages):
        requests = [hits.start_load(spec, hashes, hits) for spec in ranks]
        for request, short in zip(requests, short_pages, strict=True):
            hits.end_load(request, 8, short, has_failed=bool(short))

    load(0, 0)
    load(0, 3)
    now_s[0] += 1
    assert hits.totals() == {"delivered": 13, "missing": 0, "failed": 3}
    for identity in ({"model": "m", "domain": "draft"}, {"model": "handoff records"}):
        assert hits.start_load(ShelfSpec(identity, Shard(), (8,)), hashes, hits) is None
    assert hits.recent() == {"delivered": 13, "failed": 3, "requests": 2}
    now_s[0] += RECENT_S + 10
    assert not hits.recent() and hits.totals()["delivered"] == 13


def test_an_earlier_miss_does_not_hide_a_prompts_failed_loads():
    now_s = [1000.0]
    hits, hashes, spec = Hits(lambda: now_s[0]), new_hashes(8), ShelfSpec({"model": "m"}, Shard(), (8,))
    hits.looked_up(spec, hashes, 8)
    for _ in range(3):
        hits.looked_up(spec, hashes, 0)
        hits.end_load(hits.start_load(spec, hashes, hits), 8, 8, has_failed=True)
        now_s[0] += 20
    assert hits.totals() == {"delivered": 0, "missing": 8, "failed": 24}
