import numpy as np
import pytest

from kvrouterd_client import Footprint, Group
from tests.support import MIB, eventually, flip_bit, moved, new_hashes, random_bytes, summary

FULL, WINDOW, STATE = 64, 256, 1024


class Hybrid:
    """Pages of 8 tokens: full attention, a window of 24, and optionally a state, each of its own size."""

    def __init__(self, client, state=False, **options):
        self.kv = [random_bytes(8, size) for size in (FULL, WINDOW, STATE)[: 2 + state]]
        kinds = [{}, {"window_tokens": 24}, {"snapshot": True}]
        groups = [Group([kv], **kind) for kv, kind in zip(self.kv, kinds, strict=False)]
        self.cache = client.register(model="hybrid", page_tokens=8, groups=groups, **options)

    def slots(self, pages):
        return [range(pages)] * len(self.kv)

    def store(self, hashes):
        assert summary(self.cache.store(hashes, self.slots(len(hashes)))) == (len(hashes), "ok")

    def pages_equal_to(self, other):
        return [
            np.flatnonzero((ours == theirs).all(axis=1)).tolist()
            for ours, theirs in zip(self.kv, other.kv, strict=True)
        ]


# The next token sees the 23 before it: after 30 tokens that is from token 7, and after 31 from token 8.
BOUNDARIES = {7: [0], 8: [0], 9: [0, 1], 30: [0, 1, 2, 3], 31: [1, 2, 3], 32: [1, 2, 3]}


@pytest.mark.parametrize(("tokens", "window_pages"), BOUNDARIES.items())
def test_a_handoff_moves_exactly_the_window(connect, fleet, tokens, window_pages):
    prefill, decode, pages = Hybrid(connect(fleet.a)), Hybrid(connect(fleet.b)), -(-tokens // 8)
    assert summary(prefill.cache.offer(f"w{tokens}", prefill.slots(pages), tokens=tokens)) == (pages, "ok")
    assert summary(decode.cache.take(f"w{tokens}", [range(pages), window_pages], tokens=tokens)) == (
        pages,
        "ok",
    )
    assert decode.pages_equal_to(prefill) == [list(range(pages)), window_pages]


@pytest.mark.parametrize(
    ("tokens", "window_pages"), {7: [], 8: [0], 9: [0], 30: [0, 1, 2], 31: [0, 1, 2], 32: [1, 2, 3]}.items()
)
def test_a_prefix_stores_and_moves_exactly_the_window(connect, fleet, tokens, window_pages):
    writer, reader, pages = Hybrid(connect(fleet.a)), Hybrid(connect(fleet.b)), tokens // 8
    hashes, before = new_hashes(pages), (moved(fleet.a, "store"), moved(fleet.b, "remote_deliver"))
    writer.store(hashes)
    eventually(lambda: reader.cache.lookup(hashes).pages == pages)
    assert summary(reader.cache.load(hashes, reader.slots(pages))) == (pages, "ok")
    assert reader.pages_equal_to(writer) == [list(range(pages)), window_pages]
    size_bytes = pages * FULL + len(window_pages) * WINDOW
    assert (moved(fleet.a, "store") - size_bytes, moved(fleet.b, "remote_deliver") - size_bytes) == before


def test_a_page_may_be_missing_before_the_window_but_not_inside_it(connect, fleet):
    writer, reader, hashes = Hybrid(connect(fleet.a)), Hybrid(connect(fleet.b)), new_hashes(8)
    writer.store(hashes[:7])
    writer.store(hashes[:2])  # The window now has pages 0, 1, 4, 5 and 6.
    eventually(lambda: list(reader.cache.lookup(hashes).prefixes) == [1, 2, 7])
    assert summary(reader.cache.lookup(hashes[:6])) == (2, "miss")
    assert summary(reader.cache.load(hashes[:6], reader.slots(6))) == (2, "miss")
    assert reader.pages_equal_to(writer) == [[0, 1], [0, 1]]
    # With slots for the last window alone, no shorter prefix can be delivered.
    assert summary(reader.cache.load(hashes[:6], [range(6), [3, 4, 5]])) == (0, "miss")
    assert summary(reader.cache.load(hashes, reader.slots(8))) == (7, "miss")
    assert reader.pages_equal_to(writer) == [list(range(7)), [0, 1, 4, 5, 6]]


def test_a_state_makes_only_its_own_lengths_usable(connect, fleet):
    writer, reader = (Hybrid(connect(node), state=True) for node in (fleet.a, fleet.b))
    hashes = new_hashes(6)
    writer.store(hashes[:3])
    writer.store(hashes[:5])
    eventually(lambda: list(reader.cache.lookup(hashes).prefixes) == [3, 5])
    assert summary(reader.cache.load(hashes[:5], [range(5), [2, 3, 4], [4]])) == (5, "ok")
    assert reader.pages_equal_to(writer) == [[0, 1, 2, 3, 4], [2, 3, 4], [4]]
    with pytest.raises(ValueError, match="2 slots of group 1, which needs the last 3"):
        reader.cache.load(hashes[:5], [range(5), [3, 4], [4]])
    with pytest.raises(ValueError, match="one list for each of the 3 groups"):
        reader.cache.load(hashes[:5], range(5))


def test_a_load_that_falls_short_of_its_window_counts_nothing(connect, fleet):
    writer, reader, hashes = Hybrid(connect(fleet.a)), Hybrid(connect(fleet.a)), new_hashes(7)
    writer.store(hashes)
    flip_bit(fleet.a, writer.kv[0][5])
    assert summary(reader.cache.load(hashes, reader.slots(7))) == (0, "corrupt")


def test_a_draft_shares_the_budget_but_never_the_pages(connect, cluster):
    node = cluster.node(16 * 1024, None)
    node.wait_ready()
    client, hashes = connect(node), new_hashes(12)
    kv = {"target": random_bytes(12, 1024), "draft": random_bytes(12, 1024)}
    target, draft = (client.register(model="m", page_tokens=8, layers=[kv[name]], domain=name) for name in kv)
    assert summary(target.store(hashes, range(12))) == (12, "ok")
    assert summary(draft.lookup(hashes)) == summary(draft.load(hashes, range(12))) == (0, "miss")
    assert summary(draft.store(hashes[:6], range(6))) == (6, "ok")
    assert [node.metric("kvrouterd_domain_bytes", domain=name) for name in kv] == [10 * 1024, 6 * 1024]
    for cache, own in ((target, kv["target"]), (draft, kv["draft"])):
        assert summary(cache.load(hashes[:2], [10, 11])) == (2, "ok")
        assert np.array_equal(own[10:], own[:2])


def test_a_windowed_draft_is_counted_per_request(connect, fleet):
    client = connect(fleet.a)
    draft = client.register(
        model="m",
        page_tokens=4,
        groups=[Group([np.zeros((20, 100), "u1")], window_tokens=16)],
        domain="draft",
    )
    assert draft.footprint == Footprint(domain="draft", bytes_per_token=0, bytes_per_request=400)
    assert Hybrid(client, state=True).cache.footprint == Footprint(
        domain="target", bytes_per_token=FULL / 8, bytes_per_request=3 * WINDOW + STATE
    )
    for pages in (5, 20):
        before = fleet.a.metric("kvrouterd_domain_bytes", domain="draft")
        assert summary(draft.store(new_hashes(pages), [range(pages)])) == (pages, "ok")
        assert fleet.a.metric("kvrouterd_domain_bytes", domain="draft") - before == 400


@pytest.mark.parametrize(
    ("options", "shard", "cause"),
    [
        ({"window_tokens": 1}, (0, 1), "window_tokens must be"),
        ({"window_tokens": 8, "snapshot": True}, (0, 1), "not both"),
        ({"head_axis": 1, "replicated": True}, (0, 1), "not both"),
        ({"head_axis": 3}, (0, 1), "no axis 3"),
        ({"kv_heads": 2}, (0, 1), "needs head_axis"),
        ({"head_axis": 1}, (0, 2), "needs kv_heads"),
        ({"head_axis": 1, "kv_heads": 8}, (0, 2), "8 KV heads among 2 ranks"),
    ],
)
def test_bad_declarations(connect, fleet, options, shard, cause):
    with pytest.raises(ValueError, match=cause):
        connect(fleet.a).register(
            model="m", page_tokens=4, groups=[Group([np.zeros((1, 2, 4))], **options)], shard=shard
        )


def test_the_legs_of_a_load_together_keep_only_what_evicts_nothing(connect, cluster):
    router = cluster.router()
    a, b = (cluster.node(size * MIB, router) for size in (32, 16))
    cluster.wait_ready()
    writer, reader = (
        connect(node).register(
            model="m", page_tokens=1, groups=[Group([random_bytes(96, 64 << 10)]) for _ in "ab"]
        )
        for node in (a, b)
    )
    hashes, own = new_hashes(96), new_hashes(40)
    writer.store(hashes, [range(96)] * 2).result()
    reader.store(own, [range(40)] * 2).result()
    eventually(lambda: reader.lookup(hashes).pages == 96)
    assert summary(reader.load(hashes, [range(96)] * 2)) == (96, "ok")
    assert b.metric("kvrouterd_evicted_pages_total") == 0
