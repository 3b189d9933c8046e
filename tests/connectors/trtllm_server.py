"""One rank of a disaggregated server. It makes the engine's calls to the transceiver, over a stand-in cache.

A page's KV is a digest of its rank, layer and tokens. Every rank of a server must make the same calls.
"""

import hashlib
import logging
import multiprocessing
import random
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.connectors.trtllm_engine import (
    BUFFER_BYTES,
    PAGE_TOKENS,
    SLOTS,
    engine_arguments,
    layout_of,
    new_worker,
    speculation,
)
from tests.connectors.trtllm_interface import (
    EXECUTOR_UTILS,
    KVCacheManagerV2,
    LlmRequestState,
    install_stand_ins,
)
from tests.support import eventually

TARGET = [(None, (0, 1, 2))]
DRAFT_LAYERS = (3, 4)
REUSED = 0xEE


class Manager(KVCacheManagerV2):
    """With `draft`, a standalone draft has the last layer group, whose window has room for one more token."""

    def __init__(self, groups, draft):
        self._draft = draft
        self.draft_window_size = (draft or {}).get("window")
        self.draft_max_position_embeddings = (draft or {}).get("positions")
        self.groups = groups
        if draft is not None:
            self.groups = [*groups, (self.draft_window_size and self.draft_window_size + 1, DRAFT_LAYERS)]
        self.memory = [
            torch.zeros(SLOTS, len(layers), 2, BUFFER_BYTES, dtype=torch.uint8) for _, layers in self.groups
        ]
        self._layout = layout_of(self.groups, self.memory)
        self.free_slots = [random.sample(range(SLOTS), SLOTS) for _ in self.groups]
        self.kv_cache_map, self.histories, self.fenced = {}, {}, []

    @property
    def has_standalone_draft_cache(self):
        return self._draft is not None

    def export_draft_history(self, request_id):
        if request_id not in self.histories:
            raise ValueError("no history")
        return {**self.histories[request_id], "layout": self._draft}

    def restore_draft_history(self, request_id, metadata):
        if metadata["layout"] != self._draft:
            raise ValueError("another draft storage")
        self.histories[request_id] = {name: metadata[name] for name in ("valid_length", "position")}

    def wait_allocation_fences(self, request_ids):
        self.fenced += request_ids

    def allocate(self, request_id, tokens, reused_tokens=0):
        """Pages behind a window get no slot. One page more is scratch for the draft."""
        slots = [
            [
                free.pop() if page >= max(0, tokens + 1 - (window or tokens + 1)) // PAGE_TOKENS else -1
                for page in range(-(-tokens // PAGE_TOKENS) + 1)
            ]
            for free, (window, _) in zip(self.free_slots, self.groups, strict=True)
        ]
        self.kv_cache_map[request_id] = SimpleNamespace(
            slots=slots,
            reused_tokens=[reused_tokens] * len(slots),
            get_aggregated_page_indices=lambda group, valid_only: iter(slots[group]),
        )

    def free(self, request_id):
        self.histories.pop(request_id, None)
        cache = self.kv_cache_map.pop(request_id)
        for free, slots, memory in zip(self.free_slots, cache.slots, self.memory, strict=True):
            free += (held := [slot for slot in slots if slot >= 0])
            memory[held] = 0


class Server:
    def __init__(
        self, address, role, rank=0, ranks=1, *, groups=TARGET, draft=None, options=None, **arguments
    ):
        cache = {"host_cache_size": 0, **arguments.pop("cache", {})}
        config = SimpleNamespace(backend="DEFAULT", kv_transfer_timeout_ms=60_000)
        if "mode" in arguments or draft is not None:
            arguments["speculative_config"] = speculation(
                arguments.pop("mode", "DSPARK"), speculative_model=arguments.pop("draft_model", None)
            )
        arguments = {"tensor_parallel_size": ranks, "cache_transceiver_config": config} | arguments
        self.rank, self.manager, self.requests, self.errors = rank, Manager(groups, draft), {}, []
        self.worker = new_worker(
            address, rank, engine_arguments(cache, **arguments), {"role": role, **(options or {})}
        )
        try:
            self.transceiver = EXECUTOR_UTILS.create_kv_cache_transceiver(
                SimpleNamespace(tp_rank=rank),
                SimpleNamespace(tp_allgather=all_gather),
                self.manager,
                None,
                config,
            )
        except ValueError:
            self.worker.shutdown()
            raise

    def close(self):
        self.transceiver.shutdown()
        self.worker.shutdown()

    def prefill(self, request_id, tokens, history=None):
        """Returns the context response, or the error. `history` replaces fields of the draft's true one."""
        request = self._admit(request_id, tokens)
        for held, expected in self._pages(request):
            held.copy_(expected)
        length = min(len(tokens), self.manager.draft_window_size or len(tokens))
        self.manager.histories[request_id] = {"valid_length": length, "position": len(tokens)} | (
            history or {}
        )
        self.transceiver.respond_and_send_async(request)
        assert request.state == LlmRequestState.DISAGG_CONTEXT_TRANS_IN_PROGRESS
        assert self.transceiver.has_inflight_transfer(request)
        with self._warnings():
            eventually(lambda: any(self.transceiver.check_context_transfer_status(0, mark_complete=True)))
        self.manager.free(request_id)
        del self.requests[request_id]
        if request.state != LlmRequestState.DISAGG_CONTEXT_COMPLETE:
            return self.errors.pop()
        params = request.context_phase_params
        return {"ctx_request_id": params.req_id, "ctx_info_endpoint": params.disagg_info_endpoint}

    def receive(self, request_id, tokens, response, reused_pages=0, lose_draft_page=False, sync=False):
        request = self._admit(request_id, tokens, reused_pages * PAGE_TOKENS)
        request.py_disaggregated_params = SimpleNamespace(**response)
        for held, _ in self._pages(request, range(reused_pages)):
            held.fill_(REUSED)
        if lose_draft_page:
            slots = self.manager.kv_cache_map[request_id].slots[-1]
            self.manager.free_slots[-1].append(slots[1])
            slots[1] = -1
        if sync:
            self.transceiver.request_and_receive_sync(request)
        else:
            self.transceiver.request_and_receive_async(request)

    def cancel(self, request_id):
        assert self.transceiver.cancel_request(self.requests.pop(request_id))
        self.manager.free(request_id)

    def poll(self):
        with self._warnings():
            return self.transceiver.check_gen_transfer_status(0)

    def decode(self, request_id):
        def has_ended():
            self.poll()
            return self.requests[request_id].state != LlmRequestState.DISAGG_GENERATION_TRANS_IN_PROGRESS

        eventually(has_ended)
        return self.finish(request_id)

    def finish(self, request_id):
        """Frees a request. Returns its error, or whether its KV is right and the draft's history."""
        request = self.requests.pop(request_id)
        assert not self.transceiver.has_inflight_transfer(request)
        if request.state == LlmRequestState.DISAGG_TRANS_ERROR:
            outcome = self.errors.pop(0)
        else:
            cache = self.manager.kv_cache_map[request_id]
            self.transceiver.commit_blocks_for_reuse(request)
            assert cache.is_committed and request_id in self.manager.fenced
            reused = cache.reused_tokens[0] // PAGE_TOKENS
            is_right = all((held == REUSED).all() for held, _ in self._pages(request, range(reused))) and all(
                torch.equal(*pair) for pair in self._pages(request, range(reused, SLOTS))
            )
            outcome = is_right, self.manager.histories.get(request_id)
        self.manager.free(request_id)
        return outcome

    def is_idle(self):
        """Whether every page is free, and none has been written since."""
        is_free = all(len(free) == SLOTS for free in self.manager.free_slots)
        is_blank = not any(memory.any() for memory in self.manager.memory)
        return is_free and is_blank and self.transceiver.check_gen_transfer_complete()

    def _admit(self, request_id, tokens, reused_tokens=0):
        self.manager.allocate(request_id, len(tokens), reused_tokens)
        self.requests[request_id] = SimpleNamespace(
            py_request_id=request_id,
            prompt_len=len(tokens),
            get_tokens=lambda beam: [*tokens, random.randrange(99)],
        )
        return self.requests[request_id]

    def _pages(self, request, pages=range(SLOTS)):
        tokens, cache = request.get_tokens(0)[:-1], self.manager.kv_cache_map[request.py_request_id]
        for (_, layers), slots, memory in zip(
            self.manager.groups, cache.slots, self.manager.memory, strict=True
        ):
            for page in (page for page in pages if page < len(slots) - 1 and slots[page] >= 0):
                seen = repr((self.rank, layers, page, tokens[: (page + 1) * PAGE_TOKENS])).encode()
                kv = bytearray(hashlib.shake_128(seen).digest(memory[0].numel()))
                yield memory[slots[page]], torch.frombuffer(kv, dtype=torch.uint8).view_as(memory[0])

    @contextmanager
    def _warnings(self):
        """The engine's interface carries no cause, so the tests read it from the log."""
        log, handler = logging.getLogger("kvrouterd_client"), logging.Handler()
        handler.emit = lambda record: (
            "handoff of request" in record.msg and self.errors.append(record.args[1])
        )
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


def all_gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def serve_ranks(connections, rendezvous):
    """Forks a process for each rank, so that torch is imported once. They end when their connections do."""
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_serve_rank, args=(connections, rank, rendezvous))
        for rank in range(len(connections))
    ]
    for process in ranks:
        process.start()
    for connection in connections:
        connection.close()
    for process in ranks:
        process.join()


def _serve_rank(connections, rank, rendezvous):
    """Holds one rank of each server, and makes the calls that it is sent."""
    ranks, connection, servers = len(connections), connections.pop(rank), {}
    for other in connections:
        other.close()
    install_stand_ins()
    dist.init_process_group(
        "gloo",
        init_method=f"file://{rendezvous}",
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=120),
    )
    with suppress(EOFError):
        while True:
            role, method, arguments, options = connection.recv()
            if method == "start":
                servers[role] = Server(role=role, rank=rank, ranks=ranks, **options)
                connection.send(None)
            else:
                connection.send(getattr(servers[role], method)(*arguments, **options))
