import numpy as np
import pytest
import torch

from kvrouterd_client import Group
from tests.support import MIB, Engine, claimed, eventually, flip_bit, kill, moved, new_hashes, summary


def test_claimed_pages_are_read_in_place_and_load_without_their_source(cluster, connect):
    router = cluster.router()
    a, b = cluster.node(32 * MIB, router), cluster.node(32 * MIB, router)
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 200), Engine(connect(b), 600)
    hashes = writer.publish(200)
    reader.wait_for(hashes)
    claim = reader.cache.claim(hashes)
    assert summary(claim) == (200, "ok") and claimed(b) == 200
    kill(a)
    for _ in range(3):
        reader.publish(150)
    assert all(np.array_equal(claim.view(page, 2), writer.kv[2, page]) for page in range(200))
    assert summary(reader.load(hashes)) == (200, "ok") and reader.has_pages_of(writer, 200)
    assert claim.release()
    with pytest.raises(ValueError, match="released"):
        claim.view(0, 0)

    claim = reader.cache.claim(reader.publish(4))
    assert summary(claim) == (4, "ok")
    kill(b)
    eventually(lambda: reader.cache.lookup(hashes).status == "unavailable")
    assert not claim.release()


def test_a_view_has_the_registered_form(fleet, connect):
    layers = [{"k": torch.randn(3, 5, 2, 4).bfloat16(), "v": torch.randn(3, 5, 2, 8)} for _ in range(2)]
    cache = connect(fleet.a).register(model="views", page_tokens=5, groups=[Group(layers, head_axis=2)])
    hashes = new_hashes(3)
    cache.store(hashes, [[2, 0, 1]]).result()
    with cache.claim([*hashes, *new_hashes(1)]) as claim:
        assert summary(claim) == (3, "miss")
        assert all(torch.equal(claim.view(0, 1)[name], layers[1][name][2]) for name in "kv")
        with pytest.raises(IndexError, match="has 3 pages"):
            claim.view(3, 0)


def test_a_claim_ends_with_its_hold(fleet, connect):
    engine = Engine(connect(fleet.a), 4)
    claim = engine.cache.claim(engine.publish(4), hold=0.1)
    assert summary(claim) == (4, "ok")
    eventually(lambda: claimed(fleet.a) == 0)
    assert not claim.release()


def test_a_claim_replaces_a_corrupt_page_from_another_owner(fleet, connect):
    here, there = Engine(connect(fleet.a), 80), Engine(connect(fleet.b), 80)
    there.kv[:] = here.kv
    hashes = there.publish(80)
    here.wait_for(hashes)
    here.store(hashes).result()
    flip_bit(fleet.a, here.kv[1, 70, :32])
    before = moved(fleet.a, "remote_deliver")
    with here.cache.claim(hashes) as claim:
        assert summary(claim) == (80, "ok")
        assert np.array_equal(claim.view(70, 1), there.kv[1, 70])
    assert moved(fleet.a, "remote_deliver") == before + (64 << 10)


def test_claims_leave_room_for_loads_and_stores_are_shed_first(cluster, connect):
    router = cluster.router()
    a, b = cluster.node(16 * MIB, router), cluster.node(4 * MIB, router)
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 100), Engine(client := connect(b), 100)
    hashes, others = writer.publish(100), writer.publish(100)
    reader.wait_for(others)
    with reader.cache.claim(hashes) as claim:
        assert summary(claim) == (48, "full")
        assert not client.backpressure
        assert summary(reader.store(new_hashes(4))) == (0, "full")
        assert client.backpressure
        assert summary(reader.load(others)) == (100, "ok")
    eventually(lambda: not client.backpressure)
    reader.publish(4)
