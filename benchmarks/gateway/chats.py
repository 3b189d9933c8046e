"""Turns a trace of block ids into text chats, which a look-up can tokenize as the real tokenizer does."""

import json
import random
import re
from itertools import islice
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRACE_BLOCK_TOKENS = 512
# The trace's timestamps are rounded to this.
_TICK_S = 3.0
_WORDS = 8000


class Chat(NamedTuple):
    """One request. Its time is on the trace's clock."""

    arrives_at_s: float
    messages: list[dict[str, str]]
    output_tokens: int

    def body(self):
        fields = {"model": MODEL, "messages": self.messages, "max_tokens": self.output_tokens}
        return json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}}).encode()


class Vocabulary:
    """Words that are one token each, and the tokens that the model's chat template puts around them."""

    def __init__(self):
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        by_id = sorted(tokenizer.get_vocab().items(), key=lambda each: each[1])
        words = ((name[1:], number) for name, number in by_id if re.fullmatch("Ġ[a-z]{2,}", name))
        self._ids = {
            word: number
            for word, number in islice(words, _WORDS)
            if tokenizer.encode(f" {word}").ids == [number]
        }
        self._words = list(self._ids)
        self._starts = {
            role: tokenizer.encode(f"<|im_start|>{role}\n").ids for role in ("system", "user", "assistant")
        }
        self._end = tokenizer.encode("<|im_end|>\n").ids

    def message(self, role, tokens, seed):
        """It has that many tokens with the template's, or else one word."""
        count = max(1, tokens - len(self._starts[role]) - len(self._end))
        return {"role": role, "content": " " + " ".join(random.Random(seed).choices(self._words, k=count))}

    def tokens(self, messages):
        tokens = []
        for message in messages:
            tokens += self._starts[message["role"]]
            tokens += map(self._ids.__getitem__, message["content"].split())
            tokens += self._end
        return tokens + self._starts["assistant"]


def read_chats(path, first, count, block_tokens, vocabulary):
    """Each block becomes a message of `block_tokens`, so that chats share what their requests shared."""
    with open(path) as lines:
        requests = [json.loads(line) for line in islice(lines, first, first + count)]
    if len(requests) < count:
        raise SystemExit(f"{path} has fewer than {first + count} requests")
    offsets = random.Random(0)
    chats = []
    for request in requests:
        tokens = request["input_length"] * block_tokens // TRACE_BLOCK_TOKENS
        messages = [
            vocabulary.message(_role(place), min(block_tokens, tokens - place * block_tokens), block)
            for place, block in enumerate(request["hash_ids"])
        ]
        tick_s = (request["timestamp"] - requests[0]["timestamp"]) / 1000
        chats.append(Chat(tick_s + _TICK_S * offsets.random(), messages, request["output_length"]))
    return sorted(chats, key=lambda chat: chat.arrives_at_s)


def next_turn(chat, seed, vocabulary):
    """The chat with an answer and a further question."""
    added = [vocabulary.message("assistant", 256, f"a{seed}"), vocabulary.message("user", 64, f"q{seed}")]
    return chat._replace(messages=chat.messages + added)


def _role(place):
    return ("assistant", "user")[place % 2] if place else "system"
