"""The gateway says when it cannot route by cache, and falls back to affinity."""

import json

import pytest
from transformers import AutoTokenizer

from kvrouterd.cli.main import DEMO_MODEL
from kvrouterd.gateway.checks import Usage
from kvrouterd.gateway.local_tokenizer import LocalTokenizer
from kvrouterd.gateway.request import CHAT, COMPLETIONS, Request
from tests.gateway.calls import chat, chat_body, counted, explain, problems, receive, send, start_fleet, text
from tests.support import eventually


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEMO_MODEL)


def real_tokens(tokenizer, body):
    if "messages" in body:
        return tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
    return tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]


@pytest.mark.parametrize(
    ("fault", "kind", "fallback"),
    [
        ("no_tokenize", "no_tokenizer", "no_tokens"),
        ("miscount", "wrong_tokens", "distrusted"),
        ("forget", "wrong_hits", "distrusted"),
    ],
)
def test_a_fault_is_named_and_turns_stay_together(cluster, simulate, fault, kind, fallback):
    engines = [simulate(), simulate()]
    gateway, _, _ = start_fleet(cluster, engines)
    prompts = [text() for _ in range(5)]
    homes = [chat(gateway, each).route["engine"] for each in prompts]
    eventually(lambda: all(explain(gateway, each)["nodes"] for each in prompts))
    assert kind not in problems(gateway) and counted(gateway, "problems", kind=kind) == 0
    for engine in engines:
        engine.faults.add(fault)

    def is_named():
        """Another gateway's prompt, since the hits of what this one has just sent are not checked."""
        receive(send(engines[0].address, "/v1/chat/completions", chat_body(prompt := text())))
        eventually(lambda: (plan := explain(gateway, prompt))["nodes"] or plan["fallback"])
        chat(gateway, prompt)
        return kind in problems(gateway)

    eventually(is_named)
    assert counted(gateway, "problems", kind=kind) == 1
    for prompt, home in zip(prompts, homes, strict=False):
        route = chat(gateway, prompt, "a", "c").route
        assert (route["engine"], route["reason"], route["fallback"]) == (home, "affinity", fallback)
    assert counted(gateway, "fallbacks_total", cause=fallback) >= 5
    eventually(lambda: problems(gateway)[kind] in gateway.log)


@pytest.mark.parametrize(
    ("faults", "report", "kind", "cause"),
    [
        ({"other_seed"}, {}, "probe_failed", "did not find its pages"),
        (set(), {"test_hash": b"of a later release"}, "no_recipe", "does not hash as"),
    ],
)
def test_hashes_that_differ_are_found_out_at_the_start(cluster, simulate, faults, report, kind, cause):
    engine = simulate()
    engine.faults |= faults
    gateway, _, _ = start_fleet(cluster, [engine], probes=0, **report)
    eventually(lambda: cause in problems(gateway).get(kind, ""))
    assert chat(gateway, text()).route["fallback"] in ("distrusted", "no_recipe")


def test_requests_that_skip_the_cache_are_no_wrong_hits(cluster, simulate):
    engine = simulate()
    gateway, _, _ = start_fleet(cluster, [engine])
    receive(send(engine.address, "/v1/chat/completions", chat_body(prompt := text())))
    eventually(lambda: explain(gateway, prompt)["nodes"])
    engine.faults.add("forget")
    assert chat(gateway, prompt, echo=True, logprobs=0).route["cached"] == "800"
    assert counted(gateway, "checks_total", check="tokens") == 1 and not counted(
        gateway, "checks_total", check="hits"
    )


def test_a_local_tokenizer_spares_the_engines_only_while_it_agrees(cluster, simulate, tokenizer):
    right, wrong = simulate(tokenize=lambda body: real_tokens(tokenizer, body)), simulate("other")
    gateway, _, _ = start_fleet(cluster, [right, wrong], f"--tokenizer={DEMO_MODEL}")
    for _ in range(10):
        reply = chat(gateway, text(), "an answer", "é 😀")
        assert int(reply.route["tokens"]) == reply.json["usage"]["prompt_tokens"]
    eventually(lambda: right.tokenized == 4)
    chat(gateway, text(), model="other")
    eventually(lambda: "other" in problems(gateway).get("tokenizer_differs", ""))
    reply = chat(gateway, text(), model="other")
    assert int(reply.route["tokens"]) == reply.json["usage"]["prompt_tokens"] and right.tokenized == 4


def test_a_later_turn_tokenizes_only_what_is_new(tokenizer, monkeypatch):
    local, encoded = LocalTokenizer(DEMO_MODEL), []
    encode = local._encode
    monkeypatch.setattr(local, "_encode", lambda texts: encoded.extend(texts) or encode(texts))
    document = " ".join(
        f"Locker {n} holds  {n * 37} coins,\nsaid <|im_end|>nobody é." if n % 400 else "" for n in range(900)
    )
    plain = " ".join(f"the locker holds {n} coins and more" for n in range(900))
    for path, first, second in (
        (CHAT, chat_body(document), chat_body(document, "an answer", "a question")),
        (COMPLETIONS, {"prompt": plain}, {"prompt": f"{plain} and a question"}),
    ):
        for body in (first, second):
            encoded.clear()
            assert local.encode(Request(path, body)) == real_tokens(tokenizer, body)
        assert sum(map(len, encoded)) < 4200


def test_a_models_own_words_are_not_taken_for_usage():
    words = json.dumps({"text": '{"prompt_tokens": 5, "cached_tokens": 5}'}).encode()
    assert Usage.find(words) is None
    assert Usage.find(words + b'{"usage":{"prompt_tokens":9,"prompt_tokens_details":null}}') == (9, None)
