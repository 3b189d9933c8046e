import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouterd.cli.cluster import free_address
from kvrouterd.serving.hints import parse_hint
from kvrouterd_client import RouterClient
from tests.support import MIB, Engine, eventually, new_hashes, summary


def payload(address, hashes, part=slice(-8, None), signed=False):
    blocks = [int.from_bytes(each[part], "big", signed=signed) for each in hashes]
    return {"source_control_endpoint": f"tcp://{address}", "block_hashes": blocks}


def hints(node, outcome):
    return node.metric("kvrouterd_hints_total", outcome=outcome)


def test_a_hint_needs_no_router(cluster, connect):
    a, b = cluster.node(16 * MIB, None), cluster.node(16 * MIB, None)
    cluster.wait_ready()
    writer, reader = Engine(connect(a), 8), Engine(connect(b), 8)
    hashes = writer.publish(8)
    assert reader.cache.lookup(hashes).pages == 0
    assert reader.cache.lookup(hashes, hint=payload(a.listen, hashes, slice(8), signed=True)).pages == 8
    assert summary(reader.load(hashes, hint=json.dumps(payload(a.listen, hashes)))) == (8, "ok")
    assert reader.has_pages_of(writer, 8)
    assert hints(b, "followed") == 2


def test_the_routers_own_hint_skips_the_router(fleet, connect):
    writer, reader = Engine(connect(fleet.a), 8), Engine(connect(fleet.b), 8)
    hashes = writer.publish(8)
    with RouterClient(fleet.router.listen) as router:
        eventually(lambda: router.match("test", hashes).fleet_pages == 8)
        hint = router.route("test", hashes, candidates=[fleet.b.listen]).hint
    asked = fleet.router.metric("kvrouterd_router_query_seconds_count", call="locate")
    assert summary(reader.load(hashes, hint=hint)) == (8, "ok")
    assert fleet.router.metric("kvrouterd_router_query_seconds_count", call="locate") == asked


def test_pages_beyond_the_hinted_source_come_through_the_router(fleet, connect):
    head, tail, reader = (Engine(connect(node), 8) for node in (fleet.a, fleet.c, fleet.b))
    hashes = new_hashes(8)
    head.store(hashes[:5]).result(), tail.store(hashes, first=5).result()
    reader.wait_for(hashes)
    assert summary(reader.load(hashes, hint=payload(fleet.a.listen, hashes[:5]))) == (8, "ok")


@pytest.mark.parametrize(
    ("make", "outcome"),
    [
        (lambda fleet, hashes: payload(fleet.c.listen, hashes), "stale"),
        (lambda fleet, hashes: payload(free_address(), hashes), "stale"),
        (lambda fleet, hashes: payload(fleet.a.listen, new_hashes(4)), "stale"),
        (lambda fleet, hashes: {"actions": []}, "malformed"),
        (
            lambda fleet, hashes: {"source_control_endpoint": fleet.a.listen, "block_hashes": ["x"]},
            "malformed",
        ),
        (lambda fleet, hashes: object(), "malformed"),
        (lambda fleet, hashes: b"\xff", "malformed"),
    ],
)
def test_a_bad_hint_falls_back_to_the_router_and_is_counted(fleet, connect, make, outcome):
    writer, reader = Engine(connect(fleet.a), 4), Engine(connect(fleet.b), 4)
    hashes, before = writer.publish(4), hints(fleet.b, outcome)
    reader.wait_for(hashes)
    assert summary(reader.load(hashes, hint=make(fleet, hashes))) == (4, "ok")
    assert reader.has_pages_of(writer, 4)
    assert hints(fleet.b, outcome) == before + 1


WORDS = st.sampled_from(
    [
        "actions",
        "action_type",
        "kv.fetch",
        "payload",
        "source_control_endpoint",
        "block_hashes",
        "127.0.0.1:1",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)


@given(JSON | st.fixed_dictionaries({"source_control_endpoint": JSON, "block_hashes": JSON}))
def test_any_json_is_a_hint_or_a_value_error(value):
    try:
        hint = parse_hint(json.dumps(value), [bytes(8)])
    except ValueError:
        return
    assert str(hint.source) == "127.0.0.1:1" and len(hint.pages) == 1
