"""Chats in text through a gateway, for two real engines of either kind."""

import os
import random

from transformers import AutoTokenizer

from kvrouterd.cli.main import DEMO_MODEL
from tests.engines.vllm_support import tiny_model
from tests.gateway.calls import chat_body, counted, problems, receive, send
from tests.support import eventually, kill

_WORDS = "the red old small river stone house bird winter market garden letter opens finds keeps near".split()  # noqa: SIM905
_CHAT = "/v1/chat/completions"


def chat_model(folder):
    """Random weights, whose answer depends on every token, with a real tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(DEMO_MODEL)
    path = tiny_model(folder, "llama", vocab_size=len(tokenizer), tie_word_embeddings=False)
    tokenizer.save_pretrained(path)
    return str(path)


def start_gateway(cluster, router, *flags, probes=2):
    gateway = cluster.gateway(router, *flags)
    gateway.wait_ready()
    eventually(lambda: counted(gateway, "checks_total", check="probe", outcome="right") >= probes, 180)
    eventually(lambda: not problems(gateway), 60)
    return gateway


class Chat:
    def __init__(self, model):
        self._model, self._turns = model, []

    def say(self, gateway, words=40):
        """The reply, with the `body` that was sent."""
        self._turns.append(" ".join(random.choices(_WORDS, k=words)))
        body = chat_body(*self._turns, model=self._model, max_tokens=6, temperature=0, ignore_eos=True)
        reply = _post(gateway.listen, body)
        self._turns.append(reply.content)
        reply.body = body
        return reply


def _post(address, body):
    reply = receive(send(address, _CHAT, body, {"Content-Type": "application/json"}))
    assert reply.status == 200, reply.text
    reply.content = reply.json["choices"][0]["message"]["content"]
    reply.cached_tokens = (reply.json["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return reply


def check_answers(node, replies):
    """Each must be what the engine says without a gateway or any cache, which a new salt ensures."""
    for reply in replies:
        cold = _post(node.engine_address, reply.body | {"cache_salt": os.urandom(8).hex()})
        assert (cold.content, cold.cached_tokens) == (reply.content, 0)
    assert len({reply.content for reply in replies}) == len(replies)


def check_later_turns_reach_their_prefix(fleet, page_tokens):
    chats = [Chat(fleet.model) for _ in range(8)]
    latest = {chat: chat.say(fleet.gateway, 120) for chat in chats}
    assert len({reply.route["engine"] for reply in latest.values()}) == 2
    replies, hits = list(latest.values()), []
    for _ in range(3):
        for chat in random.sample(chats, len(chats)):
            before, reply = latest[chat], chat.say(fleet.gateway)
            prefix_tokens = before.json["usage"]["prompt_tokens"] // page_tokens * page_tokens
            hits.append(
                (reply.route["engine"], reply.route["reason"]) == (before.route["engine"], "engine")
                and min(reply.cached_tokens, int(reply.route["cached"])) >= prefix_tokens
            )
            replies.append(reply)
            latest[chat] = reply
    print(f"{sum(hits)} of {len(hits)} later turns reached their prefix")
    assert sum(hits) >= 0.95 * len(hits), [(reply.route, reply.cached_tokens) for reply in replies]
    assert counted(fleet.gateway, "checks_total", outcome="wrong") == 0
    assert not problems(fleet.gateway)
    check_answers(fleet.nodes[0], replies)


def check_prefill_and_decode(fleet):
    prefill, decode = (f"http://{node.engine_address}" for node in fleet.nodes)
    gateway = start_gateway(fleet.cluster, fleet.router, "--prefill-url", prefill)
    replies = [Chat(fleet.model).say(gateway, 400) for _ in "ab"]
    assert counted(gateway, "checks_total", outcome="wrong") == 0
    gateway.stop()
    assert {(reply.route["prefill"], reply.route["engine"]) for reply in replies} == {(prefill, decode)}
    check_answers(fleet.nodes[1], replies)
    return replies


def check_no_request_fails_through_kills(fleet, kill_second_engine):
    # New chats go to one engine until it has had as many tokens as the other.
    by_engine, replies = {}, []
    for _ in range(30):
        if len(by_engine) < 2:
            chat = Chat(fleet.model)
            by_engine[chat.say(fleet.gateway, 120).route["engine"]] = chat
    chats = list(by_engine.values())

    def next_turns():
        replies.extend(turns := [chat.say(fleet.gateway) for chat in chats])
        return {reply.route["engine"] for reply in turns}

    assert len(next_turns()) == 2
    for daemon in (fleet.router, fleet.nodes[1]):
        kill(daemon)
        next_turns()
        eventually(lambda: problems(fleet.gateway))
        next_turns()
        daemon.start()
        daemon.wait_ready()
        eventually(lambda: not problems(fleet.gateway), 90)
    assert len(next_turns()) == 2
    kill_second_engine()
    assert next_turns() == {f"http://{fleet.nodes[0].engine_address}"}
    eventually(lambda: "engine_down" in problems(fleet.gateway))
    check_answers(fleet.nodes[0], replies)
