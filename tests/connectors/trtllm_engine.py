"""TensorRT-LLM needs a GPU even to import, so this makes its documented calls in their documented order.

A page's KV is a digest of all that decides it. The forward checks every page that it would attend to.
"""

import copy
import hashlib
import importlib
import json
import os
import pickle
import random
from types import SimpleNamespace
from unittest import mock

import torch

from tests.connectors.trtllm_interface import (
    UTILS,
    KvCacheBufferRef,
    KvCacheLayerGroupLayout,
    KvCacheLayout,
    KvCacheRegion,
    RequestData,
    SchedulerOutput,
)
from tests.support import eventually

PAGE_TOKENS, SLOTS, BUFFER_BYTES = 8, 40, 64
ROLES = ("key", "value")


def speculation(mode, **fields):
    spec_dec_mode = SimpleNamespace(
        name=mode,
        is_mtp_one_model=lambda: mode == "MTP",
        is_eagle3_one_model=lambda: mode == "EAGLE3_ONE_MODEL",
    )
    return SimpleNamespace(lookahead=1, spec_dec_mode=spec_dec_mode, **fields)


EAGLE = speculation("EAGLE3_ONE_MODEL")


def new_tokens(pages, more=3):
    return random.choices(range(50_000), k=pages * PAGE_TOKENS + more)


def connector():
    return importlib.import_module("kvrouterd_client.connectors.trtllm")


def engine_arguments(cache, **arguments):
    cache_config = {
        "tokens_per_block": PAGE_TOKENS,
        "dtype": "auto",
        "enable_partial_reuse": False,
        "max_attention_window": None,
        "use_kv_cache_manager_v2": True,
    }
    defaults = {
        "model": "org/model",
        "revision": None,
        "dtype": "auto",
        "attn_backend": "TRTLLM",
        "load_format": "auto",
        "max_seq_len": 4096,
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
        "context_parallel_size": 1,
        "enable_attention_dp": False,
        "sparse_attention_config": None,
        "speculative_config": None,
        "cache_transceiver_config": None,
        "kv_cache_config": SimpleNamespace(**cache_config | cache),
    }
    return SimpleNamespace(**defaults | arguments)


def new_worker(address, rank, arguments, options):
    UTILS.rank = rank
    options = {"address": address, "revision": "1", "lookup_timeout": 5, **(options or {})}
    # A copy, because changing the real one can crash a gRPC thread that is reading it.
    with mock.patch.object(os, "environ", os.environ | {"KVROUTERD_CONNECTOR": json.dumps(options)}):
        return connector().KvrouterdWorker(arguments)


def layout_of(groups, memory, replicated=False):
    """With `replicated`, each layer's second buffer is listed apart, as a sparse index would be."""
    described = []
    for index, ((window, layers), tensor) in enumerate(zip(groups, memory, strict=True)):
        buffers = [KvCacheBufferRef(layer, role) for layer in layers for role in ROLES]
        group = KvCacheLayerGroupLayout(index, layers, window, [KvCacheRegion(buffers, tensor.flatten(1))])
        if replicated:
            regions = [
                KvCacheRegion([buffer], tensor.flatten(1, 2)[:, at]) for at, buffer in enumerate(buffers)
            ]
            group.regions, group.replicated_regions = regions[::2], regions[1::2]
        described.append(group)
    return KvCacheLayout(PAGE_TOKENS, described)


class Executor:
    """`groups` has each layer group's window and layers. Without it, this is the first cache manager."""

    def __init__(self, node, ranks=1, groups=None, options=None, cache=None, replicated=False, **arguments):
        self.replicated = replicated
        self.is_v2, self.groups = groups is not None, groups or [(None, (0, 1, 2))]
        cache = {"use_kv_cache_manager_v2": self.is_v2, **(cache or {})}
        self.arguments = engine_arguments(cache, **{"tensor_parallel_size": ranks} | arguments)
        self.draft_layer = self.arguments.speculative_config and max(max(each) for _, each in self.groups)
        self.workers, self.memory, self.requests = [], [], 0
        self.scheduler = connector().KvrouterdScheduler(self.arguments)
        for rank in range(ranks):
            worker = new_worker(
                node.address, rank, copy.copy(self.arguments) if rank else self.arguments, options
            )
            self.workers.append(worker)
            self._register(worker)

    def _register(self, worker):
        memory = [
            torch.zeros(SLOTS, len(each), 2, BUFFER_BYTES, dtype=torch.uint8) for _, each in self.groups
        ]
        self.memory.append(memory)
        if not self.is_v2:
            worker.register_kv_caches(memory[0].view(torch.float16))
            return
        worker.register_kv_cache_layout(layout_of(self.groups, memory, self.replicated))

    def close(self):
        for worker in self.workers:
            worker.shutdown()

    def serve(
        self, tokens, *, local=0, chunk=1000, honour=1000, after_offer=lambda: None, alter=False, **fields
    ):
        """Returns the tokens that the connector supplied, and whether all KV that was read was right."""
        self.requests += 1
        request = SimpleNamespace(
            **{"cache_salt": None, "lora_task_id": None, "py_num_connector_matched_tokens": 0} | fields,
            request_id=self.requests,
            get_tokens=lambda beam: tokens,
        )
        while not (outcome := self._attempt(request, local, chunk, honour, after_offer, alter)):
            request.py_connector_load_failed = True
            for worker in self.workers:
                worker.drop_bound_saves([request.request_id])
            self.scheduler.request_reset(request)
        finish = (
            self.scheduler.request_finished_by_layer_group if self.is_v2 else self.scheduler.request_finished
        )
        if finish(request, []):
            for worker in self.workers:
                if worker.get_finished([request.request_id], []) != ([request.request_id], []):
                    eventually(lambda each=worker: each.get_finished([], []) == ([request.request_id], []))
        for memory in self.memory:
            for tensor in memory:
                tensor.zero_()
        return outcome

    def _attempt(self, request, local, chunk, honour, after_offer, alter):
        tokens = request.get_tokens(0)
        offered, is_async = self.scheduler.get_num_new_matched_tokens(request, local)
        assert not is_async and local + offered < len(tokens)
        after_offer()
        taken = min(offered, honour) if self.is_v2 else offered
        position, right, is_new = local + taken, True, True
        free = [random.sample(range(SLOTS), SLOTS) for _ in self.groups]
        slots = [[] for _ in self.groups]
        while position < len(tokens):
            end = min(position + chunk, len(tokens))
            live = [
                max(0, position + 1 - (window or position + 1)) // PAGE_TOKENS for window, _ in self.groups
            ]
            new = [
                [
                    free[group].pop() if page >= live[group] else -1
                    for page in range(len(known), -(-end // PAGE_TOKENS))
                ]
                for group, known in enumerate(slots)
            ]
            for known, added in zip(slots, new, strict=True):
                known += added
            if is_new:
                self._allocated(request, taken, slots)
                self._write(tokens, slots, [range(first, local // PAGE_TOKENS) for first in live])
            # The delta never restates a page that the window has passed, though others now use its slot.
            self._write(tokens[::-1], slots, [range(first) for first in live])
            data = RequestData(
                request_id=request.request_id,
                new_block_ids=new[0] if len(new) == 1 else [],
                new_block_ids_by_layer_group=new if self.is_v2 else [],
                computed_position=position - taken * is_new,
                num_scheduled_tokens=end - position,
            )
            output = SchedulerOutput(new_requests=[data] * is_new, cached_requests=[data] * (not is_new))
            metadata = pickle.dumps(self.scheduler.build_connector_meta(output))
            for worker in self.workers:
                worker.bind_connector_meta(pickle.loads(metadata))
                worker.start_load_kv(None)
                if worker.reports_failed_loads and worker.take_failed_load_requests() == {request.request_id}:
                    return None
                worker.wait_for_layer_load(0, None)
            past = [range(first, position // PAGE_TOKENS) for first in live]
            right &= all(torch.equal(*pair) for pair in self._pages(tokens, slots, past))
            computed = [range(position // PAGE_TOKENS, end // PAGE_TOKENS)] * len(live)
            self._write(tokens[::-1] if alter else tokens, slots, computed)
            for worker in self.workers:
                worker.save_kv_layer(0, None)
                worker.wait_for_save(None)
                assert worker.get_finished([], []) == ([], [])
            position, is_new = end, False
        return taken, right

    def _allocated(self, request, taken, slots):
        if self.is_v2:
            request.py_num_connector_matched_tokens = taken
            self.scheduler.update_state_after_alloc_by_layer_group(request, slots)
        else:
            self.scheduler.update_state_after_alloc(request, slots[0])

    def _write(self, tokens, slots, pages):
        for held, expected in self._pages(tokens, slots, pages):
            held.copy_(expected)

    def _pages(self, tokens, slots, pages):
        for rank, memory in enumerate(self.memory):
            for group, (_, layers) in enumerate(self.groups):
                for page in (page for page in pages[group] if slots[group][page] >= 0):
                    for index, layer in enumerate(layers):
                        seen = tokens[: (page + 1) * PAGE_TOKENS + (layer == self.draft_layer)]
                        kv = hashlib.shake_128(repr((rank, layer, page, seen)).encode()).digest(
                            2 * BUFFER_BYTES
                        )
                        expected = torch.frombuffer(bytearray(kv), dtype=torch.uint8).view(2, -1)
                        yield memory[group][slots[group][page], index], expected
