"""An engine without a model: it has vLLM's routes, hashes and events, a cache, and a real client."""

import asyncio
import hashlib
import json
import pickle
import threading
from collections import OrderedDict
from itertools import count

import msgpack
import numpy as np
import zmq
from aiohttp import web

from kvrouterd.cli.cluster import free_address
from kvrouterd_client import Client, HashRecipe

MODEL = "org/model"
_SLOTS = 4096


def vllm_hashes(tokens, block_tokens, salt="", seed=b"seed"):
    parent, hashes = seed, []
    for start in range(0, len(tokens) - block_tokens + 1, block_tokens):
        extra = (("cache_salt", salt),) if salt and not start else None
        parent = hashlib.sha256(
            pickle.dumps((parent, tuple(tokens[start : start + block_tokens]), extra), 5)
        ).digest()
        hashes.append(parent)
    return hashes


def byte_tokens(body):
    if "messages" in body:
        return list("".join(f"<{each['role']}>{each['content']}" for each in body["messages"]).encode())
    return list(body["prompt"].encode()) if isinstance(body["prompt"], str) else body["prompt"]


class SimulatedEngine:
    """Serves on a thread of its own. A test may change its public attributes to inject faults."""

    def __init__(
        self,
        model=MODEL,
        *,
        tokenize=byte_tokens,
        block_tokens=16,
        key="",
        ranks=1,
        cache_pages=10_000,
        address=None,
    ):
        self.address, self.events = address or free_address(), f"tcp://{free_address()}"
        self.url, self.model, self.key = f"http://{self.address}", model, key
        self.tokenize, self.block_tokens, self.cache_pages = tokenize, block_tokens, cache_pages
        # Each chat or completion but the probes: its body and headers.
        self.received, self.aborted, self.tokenized = [], 0, 0
        # The names of faults, such as "busy", which the handlers below look for.
        self.faults = set()
        # While it is clear, replies stop before their first token, or after it.
        self.may_start, self.may_finish = threading.Event(), threading.Event()
        self.may_start.set(), self.may_finish.set()
        self.clients, self._caches = [], []
        self._blocks = [OrderedDict() for _ in range(ranks)]
        self._publisher, self._sequence = None, count()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()

    def connect(self, node, revision="1", *, publishes=False, test_hash=None, first_rank=0, **report):
        """As a connector would. A second call is a weights update."""
        self.clients = self.clients or [Client(node.address) for _ in self._blocks]
        names = {"model": f"{self.model}@{revision}", "tenant": report.pop("tenant", "")}
        layers = [np.zeros((_SLOTS, 256), np.uint8)]
        self._caches = [
            each.register(page_tokens=self.block_tokens, layers=layers, **names) for each in self.clients
        ]
        recipe = HashRecipe(
            engine="vllm",
            first_parent=b"seed",
            page_tokens=self.block_tokens,
            test_hash=test_hash or vllm_hashes(range(2 * self.block_tokens), self.block_tokens)[1],
        )
        for rank, client in enumerate(self.clients):
            client.report_engine(
                recipe=recipe, rank=rank + first_rank, **names, **{"served_names": [self.model]} | report
            )
        if publishes and not self._publisher:
            self._publisher = zmq.Context.instance().socket(zmq.XPUB)
            self._publisher.bind(self.events)
            assert self._publisher.poll(20_000), "the node did not subscribe"
        self._call(self.forget())
        return self

    async def forget(self):
        for blocks in self._blocks:
            blocks.clear()
        self._publish({"type": "AllBlocksCleared"})

    def start(self):
        self._call(self._start())

    def stop(self):
        self._call(self._runner.cleanup())

    def close(self):
        self.may_start.set(), self.may_finish.set()
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        for client in self.clients:
            client.close()
        if self._publisher:
            self._publisher.close(linger=0)

    def _call(self, job):
        return asyncio.run_coroutine_threadsafe(job, self._loop).result(30)

    async def _start(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        host, port = self.address.split(":")
        await web.TCPSite(self._runner, host, int(port)).start()

    async def _handle(self, request):
        path = request.path
        if (
            path.startswith("/v1")
            and self.key
            and request.headers.get("authorization") != f"Bearer {self.key}"
        ):
            return web.json_response({"error": "Unauthorized"}, status=401)
        if path == "/v1/models":
            return web.json_response({"data": [{"id": self.model, "owned_by": "vllm", "parent": None}]})
        if path == "/tokenize" and "no_tokenize" not in self.faults:
            self.tokenized += 1
            return web.json_response({"tokens": self.tokenize(await request.json())})
        if path in ("/v1/completions", "/v1/chat/completions"):
            try:
                return await self._generate(request, await request.json())
            except asyncio.CancelledError:
                self.aborted += 1
                raise
        if path == "/v1/audio/transcriptions":
            form = await request.post()
            return web.json_response({"fields": sorted(form), "text": form["file"].file.read().decode()})
        return web.json_response({"path": path}, status=404 if path == "/tokenize" else 200)

    async def _generate(self, request, body):
        is_probe = isinstance(body.get("prompt"), list) and body.get("max_tokens") == 1
        faults = self.faults - {"error", "busy", "hang_up", "hang_up_late"} if is_probe else self.faults
        if not is_probe:
            self.received.append((body, request.headers))
        if "error" in faults:
            return web.json_response({"error": "broken"}, status=500)
        if "busy" in faults:
            return web.json_response({"error": "busy"}, status=503)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        if body.get("stream"):
            await response.prepare(request)
        if "hang_up" in faults:
            request.transport.close()
            return response
        await _until(self.may_start)
        tokens = self.tokenize(body)
        cached_tokens = await self._prefill(tokens, body, int(request.headers.get("x-data-parallel-rank", 0)))
        if "ticket" in body.get("kv_transfer_params", {}):
            cached_tokens = 0  # vLLM reports the prefill engine's count.
        usage = {
            "prompt_tokens": len(tokens) + ("miscount" in faults),
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        reply = {"choices": [{"text": hashlib.md5(str(tokens).encode()).hexdigest()}], "usage": usage}
        if not body.get("stream"):
            wants_handoff = body.get("kv_transfer_params", {}).get("do_remote_decode") and "handoff" in faults
            return web.json_response(reply | {"kv_transfer_params": {"ticket": 7} if wants_handoff else None})
        await response.write(b'data: {"choices": [{"text": "first"}]}\n\n')
        while "endless" in faults:
            await response.write(bytes(1 << 16))
        await _until(self.may_finish)
        if "hang_up_late" in faults:
            request.transport.close()
        else:
            await response.write(f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n".encode())
        return response

    async def _prefill(self, tokens, body, rank):
        seed = b"other" if "other_seed" in self.faults else b"seed"
        hashes = vllm_hashes(tokens, self.block_tokens, body.get("cache_salt", ""), seed)
        blocks = self._blocks[rank]
        pages = next((page for page, each in enumerate(hashes) if each not in blocks), len(hashes))
        if self._caches and hashes and "no_store" not in self.faults:
            loaded = await self._caches[rank].load(hashes[pages:], range(len(hashes) - pages))
            pages += loaded.pages
            await self._caches[rank].store(hashes, range(len(hashes)))
        new = [each for each in hashes if each not in blocks]
        for each in reversed(hashes):
            blocks[each] = blocks.pop(each, None)
        evicted = [blocks.popitem(last=False)[0] for _ in range(len(blocks) - self.cache_pages)]
        for kind, changed in (("BlockStored", new), ("BlockRemoved", evicted)):
            numbers = [int.from_bytes(each[-8:], "big") for each in changed]
            self._publish(
                {"type": kind, "block_hashes": numbers, "block_size": self.block_tokens, "medium": "GPU"}
            )
        return 0 if "forget" in self.faults else pages * self.block_tokens

    def _publish(self, event):
        if self._publisher:
            self._publisher.send_multipart(
                [b"", next(self._sequence).to_bytes(8, "big"), msgpack.packb([0.0, [event], 0])]
            )


async def _until(event):
    while not event.is_set():
        await asyncio.sleep(0.005)
