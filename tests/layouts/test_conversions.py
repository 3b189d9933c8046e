"""The two sides hold the same KV differently."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouterd_client import Group
from kvrouterd_client._copy import torch_copies
from tests.standin import standing_in
from tests.support import eventually, moved, new_hashes, random_bytes, summary


def deliver(writers, readers, pages, slots=None, **options):
    hashes, slots = new_hashes(pages), slots or [range(pages)]
    for writer in writers:
        assert summary(writer.store(hashes, slots)) == (pages, "ok")
    for reader in readers:
        eventually(lambda reader=reader: reader.lookup(hashes).pages == pages)
        assert summary(reader.load(hashes, slots, **options)) == (pages, "ok")
    return hashes


@pytest.mark.parametrize("pages", [1, 2])
@pytest.mark.parametrize("rows_send", [False, True])
def test_mla_as_two_tensors_and_as_one_row_for_each_token(connect, fleet, pages, rows_send):
    rows, nope, rope = torch.randn(3, 2, 8, 40), torch.randn(3, 2, 8, 32), torch.randn(3, 2, 8, 8)
    joined = [{"nope": layer[..., :32], "rope": layer[..., 32:]} for layer in rows]
    apart = [{"rope": rope[layer], "nope": nope[layer]} for layer in range(3)]
    writer, reader = (
        connect(node).register(model="mla", page_tokens=8, groups=[Group(layers)])
        for node, layers in zip(
            (fleet.a, fleet.b), (joined, apart) if rows_send else (apart, joined), strict=True
        )
    )
    deliver([writer], [reader], pages)
    assert torch.equal(rows[:, :pages], torch.cat([nope, rope], dim=-1)[:, :pages])


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_load_by_heads_looks_pages_up_only_when_its_own_shelf_falls_short(connect, fleet, layerwise):
    whole, hashes, slots = random_bytes(3, 2, 5, 4, 4, 64), new_hashes(5), [range(5)]
    (alike,) = register_ranks(connect, [fleet.a], [whole], 4)
    halves = register_ranks(connect, [fleet.a], [shard_of(whole, rank, 2) for rank in range(2)], 4)
    (reader,) = register_ranks(connect, [fleet.a], [landed := np.zeros_like(whole)], 4)

    def load(pages):
        """The pages valid at layer 0, the result, and the lookups that it took."""
        before = fleet.a.metric("kvrouterd_operations_total", op="lookup")
        transfer = reader.load(hashes[:pages], [range(pages)], layerwise=layerwise)
        result = transfer.wait_layer(0), *summary(transfer)
        return *result, fleet.a.metric("kvrouterd_operations_total", op="lookup") - before

    assert summary(alike.store(hashes[:2], [range(2)])) == (2, "ok")
    assert load(2) == (2, 2, "ok", 0)
    assert load(5) == (2, 2, "miss", 1)
    assert [summary(each.store(hashes, slots)) for each in halves] == [(5, "ok")] * 2
    assert load(5) == (5, 5, "ok", 1)
    assert np.array_equal(landed, whole)


def test_token_major_and_head_major(connect, fleet):
    by_token, by_head = torch.randn(2, 3, 8, 4, 16), torch.zeros(2, 3, 4, 8, 16)
    writer = connect(fleet.a).register(
        model="m", page_tokens=8, groups=[Group([tuple(by_token)], head_axis=2)]
    )
    reader = connect(fleet.b).register(
        model="m", page_tokens=8, groups=[Group([tuple(by_head)], head_axis=1)]
    )
    deliver([writer], [reader], 3)
    assert torch.equal(by_head, by_token.transpose(2, 3))


@pytest.fixture
def accelerator():
    """Without a real one, CPU tensors of fp8 stand in for device memory, and take its path."""
    if torch.accelerator.is_available():
        yield None
    else:
        with standing_in("torch", lambda tensor: tensor.dtype != torch.float8_e4m3fn) as stand_in:
            yield stand_in


@pytest.mark.parametrize("layerwise", [False, True])
def test_main_kv_goes_to_the_host_and_the_indexers_to_the_device(
    accelerator, connect, fleet, monkeypatch, layerwise
):
    device = torch.accelerator.current_accelerator(check_available=True)
    staged, stage = [], torch_copies.pinned_like
    monkeypatch.setattr(
        torch_copies, "pinned_like", lambda *arguments: staged.append(stage(*arguments)) or staged[-1]
    )
    main, indexer = (
        torch.randn(2, 3, 5, 8, 40).bfloat16(),
        torch.randn(2, 3, 5, 8, 16).to(device, torch.float8_e4m3fn),
    )
    writer, reader = (
        connect(node).register(
            model="sparse",
            page_tokens=8,
            groups=[
                Group([{"main": main[side, layer], "indexer": indexer[side, layer]} for layer in range(3)])
            ],
        )
        for side, node in enumerate((fleet.a, fleet.b))
    )
    deliver([writer], [reader], 4, [[4, 0, 3, 1]], layerwise=layerwise)
    for kv in (main.view(torch.uint8), indexer.view(torch.uint8)):
        assert (kv[0] == kv[1]).all(dim=(0, 2, 3)).tolist() == [True, True, False, True, True]
    assert sum(staging.nbytes for staging in staged) == indexer[:, :, :4].nbytes
    if accelerator:
        on_streams = [call.what for call in accelerator.calls if call.stream or call.event]
        assert on_streams[:3] == ["record", "query", "set stream"] and on_streams[-1] == "synchronize"


def shard_of(whole, rank, ranks):
    """`whole` is [layer, k or v, slot, token, head, size]."""
    heads = whole.shape[4]
    return whole[:, :, :, :, rank * heads // ranks :][:, :, :, :, : max(1, heads // ranks)]


def register_ranks(connect, nodes, shards, heads):
    options = {"head_axis": 2, "kv_heads": heads} if heads else {}
    return [
        connect(nodes[rank % len(nodes)]).register(
            model="tp",
            page_tokens=4,
            groups=[Group([tuple(layer) for layer in kv], **options)],
            shard=(rank, len(shards)),
        )
        for rank, kv in enumerate(shards)
    ]


@pytest.mark.parametrize(
    ("heads", "stored_at", "loaded_at"),
    [(8, 4, 2), (8, 2, 4), (8, 1, 2), (2, 4, 1), (2, 1, 4), (2, 4, 8), (6, 2, 3)],
)
def test_kv_stored_at_one_size_loads_at_another(connect, fleet, heads, stored_at, loaded_at):
    whole, before = random_bytes(3, 2, 5, 4, heads, 16), moved(fleet.a, "store")
    expected = [shard_of(whole, rank, loaded_at) for rank in range(loaded_at)]
    landed = [np.zeros(shard.shape, np.uint8) for shard in expected]
    writers = register_ranks(
        connect, [fleet.a], [shard_of(whole, rank, stored_at).copy() for rank in range(stored_at)], heads
    )
    deliver(writers, register_ranks(connect, [fleet.b, fleet.c], landed, heads), 5)
    assert all(map(np.array_equal, landed, expected))
    assert moved(fleet.a, "store") - before == whole.nbytes


def test_one_prefix_may_mix_sizes_and_needs_every_shard(connect, fleet):
    whole, hashes = random_bytes(1, 2, 6, 4, 4, 16), new_hashes(6)
    fours, twos = (
        register_ranks(
            connect, [fleet.a, fleet.c], [shard_of(whole, rank, ranks) for rank in range(ranks)], 4
        )
        for ranks in (4, 2)
    )
    landed = np.zeros_like(whole)
    (reader,) = register_ranks(connect, [fleet.b], [landed], 4)
    for writer, pages in [
        *((writer, range(3)) for writer in fours),
        (twos[0], range(3, 6)),
        (twos[1], range(3, 5)),
    ]:
        assert writer.store(hashes[pages.start : pages.stop], [pages]).result().status == "ok"
    eventually(lambda: reader.lookup(hashes).pages == 5)
    assert summary(reader.load(hashes, [range(6)])) == (5, "miss")
    assert np.array_equal(landed[:, :, :5], whole[:, :, :5])


@pytest.mark.parametrize("reader_node", ["a", "b"])
def test_an_opaque_format_misses_at_another_size_and_says_why(connect, fleet, reader_node):
    whole = random_bytes(1, 2, 3, 4, 4, 16)
    writers = register_ranks(connect, [fleet.a], [shard_of(whole, rank, 4) for rank in range(4)], None)
    hashes = deliver(
        writers,
        register_ranks(connect, [fleet.c], [shard_of(whole, 0, 4).copy()] * 4, None)[:1],
        3,
        keep=False,
    )
    reader = register_ranks(connect, [getattr(fleet, reader_node)], [shard_of(whole, 0, 2)] * 2, None)[0]
    for result in (reader.lookup(hashes), reader.load(hashes, [range(3)]).result()):
        assert summary(result) == (0, "miss")
        assert "shards is 2 here but 4 there" in result.detail
    assert "layout" not in reader.lookup(new_hashes(3)).detail


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"page_tokens": 8}, "page_tokens is 8 here but 4 there"),
        ({"layers": [{"k": np.zeros((2, 8), "f4")}]}, "group 0 dtype is float32 here but float16 there"),
        ({"layers": [{"v": np.zeros((2, 8), "f2")}]}, "group 0 parts is 1 x ('v') here but 1 x ('k') there"),
        ({"layers": [{"k": np.zeros((2, 9), "f2")}]}, "group 0 shapes is 1 x (float16[9]) here"),
    ],
)
def test_an_incompatible_layout_is_a_miss_that_names_the_field(connect, fleet, change, cause):
    same, hashes = (
        {"model": "named", "page_tokens": 4, "layers": [{"k": np.ones((2, 8), "f2")}]},
        new_hashes(2),
    )
    assert summary(connect(fleet.a).register(**same).store(hashes, [0, 1])) == (2, "ok")
    other = connect(fleet.b).register(**same | change)
    eventually(lambda: cause in other.lookup(hashes).detail)
    result = other.load(hashes, [0, 1]).result()
    assert summary(result) == (0, "miss") and cause in result.detail


def test_replicated_kv_is_stored_once_and_crosses_the_network_once(connect, fleet):
    latent, landed = random_bytes(6, 4096), np.zeros((4, 6, 4096), np.uint8)
    writers, readers = (
        [
            connect(node).register(
                model="mla", page_tokens=4, groups=[Group([kv], replicated=True)], shard=(rank, len(kvs))
            )
            for rank, kv in enumerate(kvs)
        ]
        for node, kvs in ((fleet.a, [latent] * 2), (fleet.b, landed))
    )
    before = moved(fleet.a, "store"), moved(fleet.a, "source_write")
    deliver(writers, readers, 6)
    assert (landed == latent).all()
    eventually(
        lambda: (
            (moved(fleet.a, "store") - latent.nbytes, moved(fleet.a, "source_write") - latent.nbytes)
            == before
        )
    )


PARTS = st.dictionaries(
    st.sampled_from(["k", "v", "scale"]),
    st.tuples(st.sampled_from(["u1", "f2", "f4"]), st.lists(st.integers(1, 5), max_size=2)),
    min_size=1,
)
GROUPS = st.fixed_dictionaries(
    {
        "layers": st.lists(PARTS, min_size=1, max_size=10),
        "retention": st.sampled_from(
            [{}, {}, {"window_tokens": 6}, {"window_tokens": 9}, {"snapshot": True}]
        ),
        "heads": st.sampled_from([0, 1, 2, 4]),
    }
)


def test_random_layouts_round_trip(connect, fleet):
    clients = connect(fleet.a), connect(fleet.b)

    def rank_tensors(whole, rank, ranks, head_axis, random):
        """This rank's heads, moved to `head_axis`, in memory of a random axis order."""
        heads = whole.shape[1]
        view = np.moveaxis(whole[:, rank * heads // ranks :][:, : max(1, heads // ranks)], 1, head_axis)
        order = random.sample(range(view.ndim), view.ndim)
        return view.transpose(order).copy().transpose(np.argsort(order))

    @settings(max_examples=30)
    @given(
        st.lists(GROUPS, min_size=1, max_size=3),
        st.tuples(*[st.sampled_from([1, 2, 4])] * 2),
        st.integers(1, 6),
        st.booleans(),
        st.randoms(use_true_random=False),
    )
    def run(groups, sizes, pages, layerwise, random):
        def whole(heads, dtype, shape):
            return np.random.default_rng(0).integers(1, 100, (8, max(heads, 1), *shape)).astype(dtype)

        hashes = new_hashes(pages)
        for reading, (client, ranks) in enumerate(zip(clients, sizes, strict=True)):
            for rank in range(ranks):
                declared, checks, slots = [], [], [random.sample(range(8), pages) for _ in groups]
                for group, group_slots in zip(groups, slots, strict=True):
                    shapes = [shape for layer in group["layers"] for _, shape in layer.values()]
                    axis = random.randint(1, 1 + min(map(len, shapes))) if group["heads"] else 1
                    window = group["retention"].get("window_tokens", 2 if group["retention"] else 1000)
                    needed = slice(max(0, 4 * pages - window + 1) // 4, pages)
                    layers = []
                    for number, layer in enumerate(group["layers"]):
                        layers.append({})
                        for name, part in layer.items():
                            truth = rank_tensors(
                                whole(group["heads"], *part) + number, rank, ranks, axis, random
                            )
                            expected = np.zeros_like(truth)
                            expected[group_slots[needed]] = truth[needed]
                            layers[-1][name] = np.zeros_like(truth) if reading else expected
                            checks.append((layers[-1][name], expected))
                    sharding = (
                        {"head_axis": axis, "kv_heads": group["heads"]}
                        if group["heads"]
                        else {"replicated": True}
                    )
                    declared.append(Group(layers, **group["retention"], **sharding))
                cache = client.register(model="random", page_tokens=4, groups=declared, shard=(rank, ranks))
                if reading:
                    eventually(lambda cache=cache: cache.lookup(hashes).pages == pages)
                transfer = (cache.load if reading else cache.store)(
                    hashes, slots, layerwise=layerwise and reading
                )
                assert summary(transfer) == (pages, "ok")
                assert all(np.array_equal(*check) for check in checks)

    run()
