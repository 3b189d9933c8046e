"""Simulated vLLM servers, all in one process. Each has a prefix cache, and prefills one request at a time."""

import asyncio
import hashlib
import json
import pickle
import sys
import time
from collections import OrderedDict
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import msgpack
import numpy as np
import uvloop
import zmq
from aiohttp import web
from chats import MODEL, Vocabulary

from kvrouterd_client import Client, HashRecipe

PAGE_BYTES = 4096
_SLOTS = 2048
_FIRST_PARENT = b"seed"
# What loading a token takes of an engine's time, as a share of computing it.
_LOAD_SHARE = 0.1
# Each request that is decoding makes a prefill this much longer.
_DECODE_SHARE = 0.02


class Specification(NamedTuple):
    """What every engine of a run is like. Times are on the wall's clock, and 0 for an instant engine."""

    page_tokens: int
    cache_pages: int
    prefill_token_s: float = 0.0
    output_token_s: float = 0.0
    # Whether it stores prompts on its node, and loads them from the fleet.
    shares: bool = False


class Engine:
    """`node` and `events` are empty if it has no node."""

    def __init__(self, specification, vocabulary, address, node, events):
        self._specification = specification
        self._vocabulary = vocabulary
        self._address = address
        self._pages = OrderedDict()
        self._queue = asyncio.Lock()
        self._free_at_s = 0.0
        self._requests = 0
        self._decoding = 0
        self._decoding_tokens = 0
        self._sequence = count()
        self._client = None
        if node:
            self._connect(node, events)

    async def serve(self):
        app = web.Application(client_max_size=64 << 20)
        card = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL, "max_model_len": 1 << 18}
        app.router.add_get("/health", _constant({}))
        app.router.add_get("/version", _constant({"version": "0.35.0"}))
        app.router.add_get("/v1/models", _constant({"object": "list", "data": [card]}))
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/chat/completions/render", self._render)
        app.router.add_post("/v1/completions", self._probe)
        app.router.add_post("/v1/chat/completions", self._chat)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        host, port = self._address.split(":")
        await web.TCPSite(runner, host, int(port)).start()

    def _connect(self, node, events):
        page_tokens = self._specification.page_tokens
        self._client = Client(node)
        self._cache = self._client.register(
            model=MODEL, page_tokens=page_tokens, layers=[np.zeros((_SLOTS, PAGE_BYTES), np.uint8)]
        )
        test_hash = self._hashes(range(2 * page_tokens))[1]
        recipe = HashRecipe(
            engine="vllm", first_parent=_FIRST_PARENT, page_tokens=page_tokens, test_hash=test_hash
        )
        self._client.report_engine(model=MODEL, recipe=recipe, served_names=[MODEL])
        self._publisher = zmq.Context.instance().socket(zmq.XPUB)
        self._publisher.bind(events)

    def wait_for_subscriber(self):
        if self._client and not self._publisher.poll(30_000):
            raise SystemExit("a node did not subscribe to its engine's events")

    async def _metrics(self, _):
        running = self._decoding + self._queue.locked()
        cache_tokens = self._specification.cache_pages * self._specification.page_tokens
        gauges = {
            "num_requests_running": running,
            "num_requests_waiting": max(0, self._requests - running),
            "kv_cache_usage_perc": min(1.0, self._decoding_tokens / cache_tokens),
        }
        lines = (
            f'# TYPE vllm:{name} gauge\nvllm:{name}{{engine="0",model_name="{MODEL}"}} {float(value)}\n'
            for name, value in gauges.items()
        )
        return web.Response(text="".join(lines))

    async def _tokenize(self, request):
        return web.json_response({"tokens": self._vocabulary.tokens((await request.json())["messages"])})

    async def _render(self, request):
        """Without this, vllm-router only balances a chat's load."""
        body = _rendered(self._vocabulary, await request.read())
        return web.Response(body=body, content_type="application/json")

    async def _probe(self, request):
        """The gateway's probe is stored even if nothing else is, so that the gateway trusts its index."""
        hashes = self._hashes((await request.json())["prompt"])
        self._keep(hashes)
        await self._cache.store(hashes, range(len(hashes)))
        return web.json_response({"choices": [{"text": " a"}]})

    async def _chat(self, request):
        body = await request.json()
        tokens = self._vocabulary.tokens(body["messages"])
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        self._count_requests(1)
        # The last token is always computed.
        hashes = self._hashes(tokens[:-1])
        cached_tokens = await self._prefill(len(tokens), hashes, await self._load(hashes, body))
        await response.write(_chunk(choices=[{"index": 0, "delta": {"role": "assistant", "content": " a"}}]))
        if self._specification.shares and hashes:
            self._cache.store(hashes, range(len(hashes)))
        await self._decode(len(tokens), body["max_tokens"])
        self._count_requests(-1)
        usage = {
            "prompt_tokens": len(tokens),
            "completion_tokens": body["max_tokens"],
            "total_tokens": len(tokens) + body["max_tokens"],
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        await response.write_eof(_chunk(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return response

    async def _load(self, hashes, body):
        """Returns the hashes of the pages that it got from the shared cache."""
        if not self._specification.shares or not (missing := hashes[_leading(hashes, self._pages) :]):
            return set()
        hint = body.get("kv_transfer_params", {}).get("kv_hints")
        loaded = await self._cache.load(missing, range(len(missing)), hint=hint)
        return set(missing[: loaded.pages])

    async def _prefill(self, tokens, hashes, loaded):
        """Returns the tokens that it did not compute."""
        page_tokens = self._specification.page_tokens
        queued_at_s = time.monotonic()
        async with self._queue:
            own_pages = _leading(hashes, self._pages)
            loaded_pages = _leading(hashes[own_pages:], loaded)
            work_tokens = tokens - (own_pages + (1 - _LOAD_SHARE) * loaded_pages) * page_tokens
            work_s = work_tokens * self._specification.prefill_token_s * (1 + _DECODE_SHARE * self._decoding)
            # From when it was due to be free, so that late timers do not slow the engine.
            self._free_at_s = max(self._free_at_s, queued_at_s) + work_s
            await asyncio.sleep(self._free_at_s - time.monotonic())
            self._keep(hashes)
        return (own_pages + loaded_pages) * page_tokens

    async def _decode(self, tokens, output_tokens):
        self._decoding += 1
        self._decoding_tokens += tokens
        await asyncio.sleep(output_tokens * self._specification.output_token_s)
        self._decoding -= 1
        self._decoding_tokens -= tokens

    def _count_requests(self, change):
        self._requests += change
        if self._client:
            self._client.report_load(self._requests)

    def _keep(self, hashes):
        """LRU that evicts a prefix's tail first, as vLLM's does."""
        new = [each for each in hashes if each not in self._pages]
        for each in reversed(hashes):
            self._pages[each] = self._pages.pop(each, None)
        surplus = len(self._pages) - self._specification.cache_pages
        evicted = [self._pages.popitem(last=False)[0] for _ in range(surplus)]
        if self._client:
            events = [self._event("BlockStored", new), self._event("BlockRemoved", evicted)]
            number = next(self._sequence).to_bytes(8, "big")
            self._publisher.send_multipart([b"", number, msgpack.packb([time.time(), events, 0])])

    def _event(self, kind, hashes):
        numbers = [int.from_bytes(each[-8:], "big") for each in hashes]
        block_size = self._specification.page_tokens
        return {"type": kind, "block_hashes": numbers, "block_size": block_size, "medium": "GPU"}

    def _hashes(self, tokens):
        size = self._specification.page_tokens
        parent = _FIRST_PARENT
        hashes = []
        for end in range(size, len(tokens) + 1, size):
            parent = hashlib.sha256(pickle.dumps((parent, tuple(tokens[end - size : end]), None), 5)).digest()
            hashes.append(parent)
        return hashes


# vllm-router asks every engine, and real ones would answer in parallel.
@lru_cache(maxsize=16)
def _rendered(vocabulary, body):
    fields = {"request_id": "chatcmpl-0", "model": MODEL, "features": None, "sampling_params": {}}
    tokens = vocabulary.tokens(json.loads(body)["messages"])
    return json.dumps(fields | {"token_ids": tokens, "cache_salt": None}).encode()


def _leading(hashes, held):
    return next((page for page, each in enumerate(hashes) if each not in held), len(hashes))


def _chunk(**fields):
    head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": MODEL}
    return f"data: {json.dumps(head | fields)}\n\n".encode()


def _constant(answer):
    async def handle(_):
        return web.json_response(answer)

    return handle


async def main(specification, places):
    vocabulary = Vocabulary()
    engines = [Engine(Specification(*specification), vocabulary, *place) for place in places]
    for engine in engines:
        engine.wait_for_subscriber()
        await engine.serve()
    print("ready", flush=True)
    # Until compare.py closes the pipe, or dies.
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(main(*json.loads(sys.argv[1])))
