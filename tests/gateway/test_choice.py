"""The gateway's policy, with no process and no clock."""

import pytest

from kvrouterd.gateway import affinity as affinity_module
from kvrouterd.gateway.affinity import Affinity, Trail
from kvrouterd.gateway.backlog import Backlog
from kvrouterd.gateway.choice import Option, rank
from kvrouterd.gateway.engine import Engine, Server

WEIGHT = 32


def fleet(count):
    return [Engine(Server(f"http://engine-{number}"), 0) for number in range(count)]


def best(prompt_tokens, *options):
    return rank(list(options), prompt_tokens, WEIGHT, 0.0)[0]


def serve(engine, tokens):
    """The request ends at once."""
    engine.backlog.end(engine.backlog.start(tokens, True, 0.0), 0.0)


def test_a_short_chat_returns_to_its_idle_engine_however_much_that_has_computed():
    home, other = fleet(2)
    for _ in range(100):
        serve(home, 100_000)
    for place in ("engine_tokens", "affinity_tokens"):
        assert best(300, Option(other), Option(home, **{place: 192})).engine is home


@pytest.mark.parametrize(("queued_tokens", "stays"), [(20_000, True), (40_000, False)])
def test_a_prefix_is_worth_a_queue_of_the_weight_times_its_length(queued_tokens, stays):
    home, other = fleet(2)
    home.backlog.start(queued_tokens, True, 0.0)
    assert (best(1200, Option(home, engine_tokens=1000), Option(other)).engine is home) == stays


def test_a_new_prompt_goes_by_queued_tokens_and_not_by_requests():
    one_long, three_short = fleet(2)
    one_long.backlog.start(50_000, True, 0.0)
    for _ in range(3):
        three_short.backlog.start(1000, True, 0.0)
    assert best(2000, Option(one_long), Option(three_short)).engine is three_short


@pytest.mark.parametrize("common_tokens", [0, 4000])
def test_new_prompts_spread_over_idle_engines(common_tokens):
    engines = fleet(4)
    chosen = []
    for _ in range(12):
        option = best(common_tokens + 500, *(Option(each, engine_tokens=common_tokens) for each in engines))
        serve(option.engine, option.prefill_tokens)
        chosen.append(option.engine)
    assert [chosen.count(each) for each in engines] == [3] * 4


@pytest.mark.parametrize(("requests", "stays"), [(0, True), (6, False)])
def test_short_chats_leave_a_busy_engine_when_another_can_load_their_system_prompt(requests, stays):
    home, other = fleet(2)
    home.other_requests = requests
    chosen = best(600, Option(home, engine_tokens=512), Option(other, node_tokens=512))
    assert (chosen.engine is home) == stays


def test_a_popular_prefix_is_copied_once_its_engine_is_crowded():
    home, other = fleet(2)
    options = Option(home, engine_tokens=2000), Option(other)
    home.other_requests = 8
    assert best(2100, *options).engine is home
    home.other_requests = 40
    assert best(2100, *options).engine is other
    other.other_requests = 20
    assert best(2100, *options).engine is home


def test_idle_prefill_engines_do_not_make_decoders_look_crowded():
    home, other, *prefills = fleet(6)
    home.other_requests, other.other_requests = 100, 60
    for engine in prefills:
        engine.role = "prefill"
    ranked = rank(
        [Option(other), Option(home, engine_tokens=2000), *map(Option, prefills)], 2100, WEIGHT, 0.0
    )
    assert ranked[0].engine is home


def test_nearer_places_cost_less():
    places = ["engine", "node", "peer", "disk"]
    cold, *engines = fleet(5)
    options = [Option(each, **{f"{place}_tokens": 4000}) for each, place in zip(engines, places, strict=True)]
    ranked = rank([Option(cold), *reversed(options)], 4100, WEIGHT, 0.0)
    assert [each.reason for each in ranked] == [*places, "load"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_backlog_drains_with_time_but_keeps_streams_that_have_no_token(is_streamed):
    backlog = Backlog()
    jobs = [backlog.start(10_000, is_streamed, 0.0) for _ in range(2)]
    assert backlog.tokens(1.0) == 20_000 - backlog.tokens_per_s
    assert backlog.tokens(100.0) == (11_000 if is_streamed else 0)
    for job in jobs:
        backlog.end(job, 100.0)
    assert (backlog.tokens(100.0), backlog.requests) == (0, 0)


def test_a_backlog_learns_its_engines_speed_without_the_time_spent_queued():
    backlog = Backlog()
    jobs = [backlog.start(20_000, True, 0.0) for _ in range(20)]
    for second, job in enumerate(jobs, 1):
        backlog.first_token(job, second)
    assert backlog.tokens_per_s == pytest.approx(20_000, rel=0.02)
    assert (backlog.tokens(20.0), backlog.requests) == (0, 20)


def test_inflow_halves_each_minute():
    backlog = Backlog()
    backlog.start(1000, True, 0.0)
    assert backlog.inflow_tokens(60.0) == 500


def test_affinity_gives_the_share_of_a_prompt_that_was_sent_lately_in_the_same_scope():
    affinity = Affinity()
    affinity.note(Trail.of("model", ["a" * 600], ""), "engine", 10.0)
    turns = ["a" * 600, "b" * 200]
    assert affinity.shares(Trail.of("model", turns, ""), 9.0) == {"engine": 0.75}
    assert affinity.shares(Trail.of("model", turns, ""), 11.0) == {}
    assert affinity.shares(Trail.of("other", turns, ""), 9.0) == {}
    assert affinity.shares(Trail.of("model", turns[::-1], ""), 9.0) == {}


def test_a_session_follows_its_last_engine():
    affinity = Affinity()
    for text, engine in (("a", "first"), ("b", "second")):
        affinity.note(Trail.of("model", [text], "ours"), engine, 0.0)
    found = [affinity.of_session(Trail.of("model", ["c"], session)) for session in ("ours", "theirs", "")]
    assert found == ["second", None, None]


def test_a_full_table_forgets_the_oldest_prompts_tail_first(monkeypatch):
    monkeypatch.setattr(affinity_module, "_MAX_CHUNKS", 3)
    affinity = Affinity()
    old, new = Trail.of("model", ["a", "b"], ""), Trail.of("model", ["c", "d"], "")
    for trail in (old, new):
        affinity.note(trail, "engine", 1.0)
    assert [affinity.shares(trail, 0.0) for trail in (old, new)] == [{"engine": 0.5}, {"engine": 1.0}]
