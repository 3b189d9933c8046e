"""One round of each measure, on one system. Each checks where its KV came from."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.connectors.systems import System
from tests.engines import vllm_support as vllm

COLD, OWN_CACHE, LOCAL_HIT, PEER_HIT = "cold", "vLLM's own cache", "hit on this machine", "hit on a peer"
BATCH = "batch without hits"
# Saves end after their answer. They must not slow the next request, which may be another system's.
_SETTLE_S = 0.3

Samples = dict[str, tuple[float, vllm.Answer | None]]
"""By case, its seconds and its answer."""


def first_tokens(system: System, prompt: list[int], kv_bytes: int) -> Samples:
    """The prompt is new, and has one token more than a cache can hold of it."""
    engine, reused_tokens = system.engine, len(prompt) - 1
    samples: Samples = {COLD: _first_token(engine, prompt, 0)}
    if not system.peer:
        samples[OWN_CACHE] = _first_token(engine, prompt, reused_tokens, "local_cache_hit")
        engine.forget()
        return samples
    engine.forget()
    samples[LOCAL_HIT] = _first_token(engine, prompt, reused_tokens)
    sent_bytes = vllm.rise_of(_loopback_bytes)
    samples[PEER_HIT] = _first_token(system.peer, prompt, reused_tokens)
    assert sent_bytes() >= kv_bytes, "the peer's KV did not travel over TCP"
    engine.forget()
    system.peer.forget()
    return samples


def batch(system: System, prompts: list[list[int]], output_tokens: int) -> Samples:
    """The time to answer new prompts that arrive at once."""
    engine = system.engine
    with ThreadPoolExecutor(len(prompts)) as callers:
        started_s = time.perf_counter()
        answers = list(callers.map(lambda prompt: engine.complete(prompt, output_tokens), prompts))
        elapsed_s = time.perf_counter() - started_s
        assert not any(answer.cached_tokens for answer in answers), "a new prompt had a hit"
        time.sleep(_SETTLE_S)
        engine.forget()
        if system.peer:
            # Skipping saves would make a connector look cheap.
            again = callers.map(lambda prompt: engine.complete(prompt, 1).cached_tokens, prompts)
            assert list(again) == [len(prompt) - 1 for prompt in prompts], "a prompt was not saved"
            engine.forget()
    return {BATCH: (elapsed_s, None)}


def _first_token(
    engine: vllm.Server, prompt: list[int], reused_tokens: int, source: str = "external_kv_transfer"
) -> tuple[float, vllm.Answer]:
    """Seconds from sending a streaming request to its first token."""
    counted = vllm.rise_of(engine.metric, "vllm:prompt_tokens_by_source_total", source=source)
    body = engine.body(
        prompt,
        1,
        stream=True,
        stream_options={"include_usage": True},
        logprobs=0,
        return_tokens_as_token_ids=True,
    )
    started_s = time.perf_counter()
    with engine.open("/v1/completions", body) as response:
        first_line = response.readline()
        elapsed_s = time.perf_counter() - started_s
        lines = [first_line, *response]
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
    choice, details = events[0]["choices"][0], events[-1]["usage"].get("prompt_tokens_details") or {}
    cached_tokens = details.get("cached_tokens", 0)
    time.sleep(_SETTLE_S)
    assert cached_tokens == counted() == reused_tokens, f"{cached_tokens} tokens hit, not {reused_tokens}"
    return elapsed_s, vllm.Answer(
        choice["token_ids"], choice["logprobs"]["token_logprobs"], cached_tokens, None
    )


def _loopback_bytes() -> int:
    rows = (line.split() for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo:")
