"""A real gateway, router and nodes, with simulated engines."""

import json

import pytest

from kvrouterd.gateway.engine import Server
from kvrouterd.gateway.joining import join
from kvrouterd.serving.hints import parse_hint
from kvrouterd_client._protocol.generated.status_pb2 import ListEnginesResponse
from tests.gateway.calls import (
    chat,
    chat_body,
    counted,
    explain,
    problems,
    receive,
    send,
    start_fleet,
    text,
    wait_for_probes,
)
from tests.gateway.simulated import MODEL, byte_tokens, vllm_hashes
from tests.support import MIB, command, eventually, frozen, kill


def wait_until_known(gateway, place, *turns, **fields):
    eventually(lambda: explain(gateway, *turns, **fields)["engines"][0][f"{place}_tokens"])


@pytest.mark.parametrize("events", [False, True])
def test_later_turns_follow_their_prefix_and_new_chats_spread(cluster, simulate, events):
    engines = [simulate(), simulate()]
    gateway, _, _ = start_fleet(cluster, engines, events=events)
    chats = [[text()] for _ in range(6)]
    firsts = [chat(gateway, *turns).route for turns in chats]
    assert {route["reason"] for route in firsts} == {"load"}
    assert all(2 <= len(engine.received) <= 4 for engine in engines)
    for turns, first in reversed(list(zip(chats, firsts, strict=True))):
        wait_until_known(gateway, "engine" if events else "node", *turns)
        reply = chat(gateway, *turns, "an answer", "a question", stream=True)
        assert reply.route["engine"] == first["engine"] and "fallback" not in reply.route
        assert reply.route["reason"] == ("engine" if events else "node") and reply.text.endswith("[DONE]\n\n")
    assert counted(gateway, "checks_total", outcome="wrong") == 0
    assert (
        counted(gateway, "checks_total", check="tokens")
        == counted(gateway, "requests_total", outcome="ok")
        == 12
    )
    assert counted(gateway, "reported_tokens_total", kind="cached") == 6 * 800
    assert set(problems(gateway)) == (set() if events else {"no_events"})
    assert not any(turns[0][:32] in daemon.log for turns in chats for daemon in cluster.daemons)


def test_another_gateways_prompt_is_found_but_not_under_another_salt_or_revision(cluster, simulate):
    engines = [simulate(), simulate()]
    gateway, _, nodes = start_fleet(cluster, engines)
    prompt = text()
    receive(send(engines[1].address, "/v1/chat/completions", chat_body(prompt, cache_salt="ours")))
    wait_until_known(gateway, "node", prompt, cache_salt="ours")
    for salt in ({}, {"cache_salt": "theirs"}):
        assert explain(gateway, prompt, **salt)["nodes"] == []
    assert chat(gateway, prompt, cache_salt="ours").route["engine"] == engines[1].url
    for engine, node in zip(engines, nodes, strict=True):
        engine.connect(node, "2")
    wait_for_probes(gateway, 4)
    assert explain(gateway, prompt, cache_salt="ours")["nodes"] == []
    receive(send(engines[0].address, "/v1/chat/completions", chat_body(prompt)))
    wait_until_known(gateway, "node", prompt)
    assert [each["model"] for each in explain(gateway, prompt)["nodes"]] == [f"{MODEL}@2"]


def test_a_queue_sends_a_request_to_an_idle_engine_with_a_hint(cluster, simulate):
    busy, idle = simulate(), simulate()
    gateway, _, nodes = start_fleet(cluster, [busy, idle])
    prompt, other = text(), text(2000)
    for each in (prompt, other):
        receive(send(busy.address, "/v1/chat/completions", chat_body(each)))
        wait_until_known(gateway, "node", each)
    idle.stop()
    eventually(lambda: "engine_down" in problems(gateway))
    busy.may_start.clear()
    queued = [
        send(gateway.listen, "/v1/chat/completions", chat_body(text(4000), stream=True)) for _ in range(3)
    ]
    eventually(lambda: len(busy.received) == 5)
    idle.start()
    eventually(lambda: "engine_down" not in problems(gateway))
    reply = chat(gateway, prompt)
    assert (reply.route["engine"], reply.route["reason"]) == (idle.url, "peer")
    assert reply.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 800
    hashes = vllm_hashes(byte_tokens(chat_body(prompt)), 16)
    hint = parse_hint(json.dumps(idle.received[-1][0]["kv_transfer_params"]["kv_hints"]), hashes)
    assert str(hint.source) == nodes[0].listen and hint.pages.all()
    busy.may_start.set()
    assert [receive(each).status for each in queued] == [200] * 3


def test_ranks_are_engines_of_their_own(cluster, simulate):
    engine = simulate(ranks=2)
    gateway, _, _ = start_fleet(cluster, [engine], probes=2)
    prompts = [text(), text()]
    firsts = [chat(gateway, each).route["engine"] for each in prompts]
    assert sorted(firsts) == [f"{engine.url}#0", f"{engine.url}#1"]
    for prompt, first in zip(prompts[::-1], firsts[::-1], strict=True):
        assert chat(gateway, prompt, "an answer", "more").route["engine"] == first
        assert engine.received[-1][1]["x-data-parallel-rank"] == first[-1]


def test_listed_engines_are_joined_to_their_nodes_and_other_tenants_are_left_out(cluster, simulate):
    listed, theirs = simulate(), simulate()
    router = cluster.router()
    node, their_node = cluster.node(MIB, router), cluster.node(MIB, router, f"--engine-url={theirs.url}")
    cluster.wait_ready()
    listed.connect(node), theirs.connect(their_node, tenant="theirs")
    gateway = cluster.gateway(router, f"--engine-url={listed.url}")
    gateway.wait_ready()
    wait_for_probes(gateway, 1)
    assert [(each["engine"], each["node"]) for each in explain(gateway, "hi")["engines"]] == [
        (listed.url, node.listen)
    ]


def start_one_node(cluster, engines, reports, *flags):
    router = cluster.router()
    node = cluster.node(MIB, router, *(f"--engine-url={each.url}" for each in engines))
    cluster.wait_ready()
    for engine, report in zip(engines, reports, strict=False):
        engine.connect(node, **report)
    gateway = cluster.gateway(router, *flags)
    gateway.wait_ready()
    return gateway


def test_tenants_on_one_node_stay_apart(cluster, simulate):
    ours, theirs, silent = engines = [simulate() for _ in range(3)]
    gateway = start_one_node(cluster, engines, [{"tenant": "a"}, {"tenant": "b"}], "--tenant=a")
    assert {chat(gateway, text()).route.get("engine") for _ in range(4)} <= {ours.url, None}
    wait_for_probes(gateway, 2)
    eventually(lambda: chat(gateway, text()).status == 200)
    assert {chat(gateway, text()).route["engine"] for _ in range(6)} == {ours.url}
    assert not theirs.received and not silent.received
    eventually(lambda: silent.url in problems(gateway)["no_tenant"])


def test_roles_on_one_node_are_told_apart_by_the_probe(cluster, simulate):
    prefill, decode = simulate(), simulate()
    decode.faults.add("no_store")
    gateway = start_one_node(cluster, [prefill, decode], [{"role": "prefill"}, {"role": "decode"}])
    roles = {prefill.url: "prefill", decode.url: "decode"}
    eventually(lambda: {each["engine"]: each["role"] for each in explain(gateway, "hi")["engines"]} == roles)
    assert "probe_failed" not in problems(gateway)


def test_a_report_may_know_the_model_by_a_path(cluster, simulate):
    gateway, _, _ = start_fleet(cluster, [simulate()], served_names=["/models/snapshots/1"])
    assert "fallback" not in chat(gateway, text()).route
    assert chat(gateway, "hi", model=f"{MODEL}:latest").status == 404


@pytest.mark.parametrize(("nodes", "expected"), [("ab", {0: "a", 1: "a", 2: "b", 3: "b"}), ("a", {0: "a"})])
def test_ranks_are_named_only_if_all_are_known(nodes, expected):
    server = Server("http://engine")
    listings = {node: ListEnginesResponse(engine_urls=[server.url]) for node in nodes}
    for rank in range(2 * len(nodes)):
        listings[nodes[rank // 2]].connectors.add(report={"rank": rank, "ranks": 4})
    join(server, listings, True, {})
    assert {rank: engine.node for rank, engine in server.engines.items()} == expected
    assert bool(server.engines[0].headers) == (nodes == "ab")


@pytest.mark.parametrize("has_handoff", [False, True])
def test_a_long_prompt_is_computed_by_a_prefill_engine(cluster, simulate, has_handoff):
    prefill, decode = simulate(), simulate()
    prefill.faults |= {"handoff"} if has_handoff else set()
    gateway, _, _ = start_fleet(cluster, [prefill, decode], f"--prefill-url={prefill.url}")
    reply = chat(gateway, text(), stream=True, max_tokens=50, stream_options={"include_usage": True})
    assert (reply.route["prefill"], reply.route["engine"]) == (prefill.url, decode.url)
    ((first, _),), ((second, _),) = prefill.received, decode.received
    assert (first["max_tokens"], first["stream"], second["max_tokens"]) == (1, False, 50)
    assert first["kv_transfer_params"] == {"do_remote_decode": True} and "stream_options" not in first
    assert second.get("kv_transfer_params") == ({"ticket": 7} if has_handoff else None)
    assert has_handoff or '"cached_tokens": 800' in reply.text
    assert "prefill" not in chat(gateway, "short").route
    assert counted(gateway, "checks_total", outcome="wrong") == 0
    prefill.faults.add("busy")
    assert chat(gateway, text()).route.keys() == {"engine", "reason", "cached", "tokens"}
    assert counted(gateway, "prefills_total", outcome="failed") == 1
    decode.stop()
    prefill.faults.clear()
    assert chat(gateway, "short").route["engine"] == prefill.url


def test_no_request_fails_when_the_router_a_node_or_an_engine_goes(cluster, simulate):
    engines = [simulate(), simulate()]
    gateway, router, nodes = start_fleet(cluster, engines)
    prompt = text()
    home = chat(gateway, prompt).route["engine"]
    with frozen(router.process):
        assert (
            chat(gateway, prompt, "a", "b").route.items() >= {"engine": home, "fallback": "no_router"}.items()
        )
    kill(router)
    eventually(lambda: "no_router" in problems(gateway))
    assert chat(gateway, prompt, "a", "c").route.items() >= {"engine": home, "reason": "affinity"}.items()
    for node in nodes:
        kill(node)
    eventually(lambda: "no_recipe" in problems(gateway))
    assert chat(gateway, prompt, "a", "d").route["engine"] == home
    dying, living = sorted(engines, key=lambda each: each.url != home)
    dying.stop()
    assert chat(gateway, prompt, "a", "e").route["engine"] == living.url
    for daemon in (router, *nodes):
        daemon.start()
    dying.start()
    eventually(
        lambda: set(problems(gateway)) == {"no_events"} and counted(gateway, "engines", state="up") == 2
    )
    eventually(lambda: "fallback" not in chat(gateway, prompt).route)


def test_a_session_stays_with_its_engine_without_a_router(cluster, simulate):
    engines = [simulate(), simulate()]
    gateway = cluster.gateway(None, *(f"--engine-url={each.url}" for each in engines))
    gateway.wait_ready()
    routes = [chat(gateway, text(), headers={"X-Session-Id": "one"}).route for _ in range(4)]
    assert len({each["engine"] for each in routes}) == 1
    assert [each["reason"] for each in routes] == ["load"] + ["session"] * 3
    assert chat(gateway, text()).route["engine"] != routes[0]["engine"]


def test_a_drained_nodes_engine_gets_requests_only_if_no_other_can(cluster, simulate):
    engines = [simulate(), simulate()]
    gateway, _, nodes = start_fleet(cluster, engines)
    prompt = text()
    home = chat(gateway, prompt).route["engine"]
    drained = next(node for node, engine in zip(nodes, engines, strict=True) if engine.address in home)
    command("drain", "--node", drained.address)
    eventually(lambda: chat(gateway, prompt).route["engine"] != home)
    assert all(chat(gateway, text()).route["engine"] != home for _ in range(4))
    assert "engine_down" not in problems(gateway)
    next(engine for engine in engines if engine.address not in home).stop()
    eventually(lambda: chat(gateway, text()).route.get("engine") == home)
