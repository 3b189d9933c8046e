"""One engine of the demo, in a process of its own.

It prints a JSON line when it is ready, reads its node's address, does its work, and prints another. It
then stays connected until its input ends.
"""

import importlib.util
import json
import os
import sys
import time
from typing import Any

import numpy as np
import xxhash

from kvrouterd_client import Client, page_hashes

_PROMPT_TOKENS = 2000
_ANSWER_TOKENS = 24
_PAGE_TOKENS = 16
_GOODS = ("timber", "wool", "copper", "barley", "salt", "glass", "tea")
_QUESTION = "\nIn one sentence, what is this log about?"


class ModelEngine:
    def __init__(self, name: str) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise ImportError("torch and transformers are not installed (the `demo` extra has them)")
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        context_tokens = getattr(self._model.config, "max_position_embeddings", 2 * _PROMPT_TOKENS)
        self._prompt = torch.tensor(
            [self._write_prompt(min(_PROMPT_TOKENS, context_tokens - 4 * _ANSWER_TOKENS))]
        )
        # Also warms the model up, so that neither engine's time includes that.
        past = transformers.DynamicCache(config=self._model.config)
        self._generate(self._prompt[:, :_PAGE_TOKENS], past, 1)
        page_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in past.layers)
        self.kv_bytes = page_bytes * (self._prompt.shape[1] // _PAGE_TOKENS + 1)

    def run(self, client: Client, first: bool) -> dict[str, Any]:
        from kvrouterd_client.connectors.transformers import FleetCache

        fleet = FleetCache(client, self._model, page_tokens=_PAGE_TOKENS, timeout=60)
        started_s = time.perf_counter()
        past = fleet.restore(self._prompt)
        reused_tokens = past.get_seq_length()
        answer, first_token_at_s = self._generate(self._prompt, past, _ANSWER_TOKENS)
        return {
            "seconds": first_token_at_s - started_s,
            "prompt_tokens": self._prompt.shape[1],
            "reused_tokens": reused_tokens,
            "stored_pages": fleet.store(self._prompt, past).pages if first else 0,
            "output": answer,
            "text": self._tokenizer.decode(answer, skip_special_tokens=True),
        }

    def _write_prompt(self, tokens: int) -> list[int]:
        log = "Harbour log.\n"
        for day in range(1, tokens):
            log += f"Day {day}: a ship brought {10 + day * 37 % 90} crates of {_GOODS[day % len(_GOODS)]}.\n"
            text = log + _QUESTION
            if self._tokenizer.chat_template:
                turn = [{"role": "user", "content": text}]
                text = self._tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
            if len(ids := self._tokenizer.encode(text, add_special_tokens=False)) >= tokens:
                break
        return list(ids)

    def _generate(self, prompt: Any, past: Any, tokens: int) -> tuple[list[int], float]:
        clock = _TokenClock()
        output = self._model.generate(
            prompt,
            attention_mask=prompt.new_ones(prompt.shape),
            past_key_values=past,
            max_new_tokens=tokens,
            do_sample=False,
            streamer=clock,
        )
        return output[0, prompt.shape[1] :].tolist(), clock.times_s[1]


class _TokenClock:
    """A streamer for `generate`, which passes it the prompt and then each token."""

    def __init__(self) -> None:
        self.times_s: list[float] = []

    def put(self, _: object) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        pass


class GeneratedEngine:
    """Random pages, of the default model's shape."""

    def __init__(self) -> None:
        self._hashes = page_hashes(range(_PROMPT_TOKENS), _PAGE_TOKENS)
        self._kv = np.ones((30, len(self._hashes), 2, 3, _PAGE_TOKENS, 64), np.float32)
        self.kv_bytes = self._kv.nbytes

    def run(self, client: Client, first: bool) -> dict[str, Any]:
        cache = client.register(model="generated", page_tokens=_PAGE_TOKENS, layers=list(self._kv))
        if first:
            np.random.default_rng().random(dtype=np.float32, out=self._kv)
        started_s = time.perf_counter()
        pages = (
            (cache.store if first else cache.load)(self._hashes, range(len(self._hashes)), 60).result().pages
        )
        return {
            "seconds": time.perf_counter() - started_s,
            "prompt_tokens": _PROMPT_TOKENS,
            "reused_tokens": 0 if first else pages * _PAGE_TOKENS,
            "stored_pages": pages if first else 0,
            "output": xxhash.xxh3_128_hexdigest(self._kv.data),
        }


def main(order: str, model: str | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        engine = GeneratedEngine() if model is None else ModelEngine(model)
    except Exception as error:  # Whatever keeps a model from loading, the demo says so and goes on.
        print(json.dumps({"unavailable": str(error).strip().partition("\n")[0]}), file=replies, flush=True)
        return
    print(json.dumps({"kv_bytes": engine.kv_bytes}), file=replies, flush=True)
    with Client(input()) as client:
        print(json.dumps(engine.run(client, first=order == "first")), file=replies, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
