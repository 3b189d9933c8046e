"""The half of the connector that decides what to load and save."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from tensorrt_llm._torch.pyexecutor.connectors.kv_cache_connector import KvCacheConnectorScheduler

from kvrouterd_client import page_hashes
from kvrouterd_client.connectors._pools import Need, Promise, in_common
from kvrouterd_client.connectors.trtllm._layout import Part, Plan, Run
from kvrouterd_client.connectors.trtllm._worker import KvrouterdWorker, workers_by_arguments

# With any of these, the tokens do not name the KV. An adapter's id means other weights on another server.
_UNNAMED_INPUTS = (
    "lora_task_id",
    "prompt_vocab_size",
    "position_ids",
    "multimodal_hashes",
    "multimodal_positions",
    "multimodal_embedding",
    "py_multimodal_data",
)
# A request with any of these computes its whole prompt.
_MUST_COMPUTE = ("py_connector_load_failed", "return_context_logits", "py_return_context_logits")


@dataclass
class _Request:
    hashes: list[bytes]
    draft_hashes: list[bytes]
    # For each layer group, each page's slot. It is negative where the group has none.
    slots: list[list[int]] = field(default_factory=list)
    loading: range = range(0)
    promise: Promise | None = None
    has_saves: bool = False

    def hashes_of(self, part: Part) -> list[bytes]:
        return self.draft_hashes if part.is_draft else self.hashes

    def run(self, part: Part, pages: range) -> Run:
        slots, hashes = self.slots[part.group], self.hashes_of(part)
        held = [page for page in pages if page < min(len(slots), len(hashes)) and slots[page] >= 0]
        return Run(part.name, [hashes[page] for page in held], [slots[page] for page in held])


class KvrouterdScheduler(KvCacheConnectorScheduler):
    """The engine takes no "ask later", and seldom recomputes, so a hit is claimed before it is offered."""

    supports_attention_dp = True
    supports_speculative_prefill = True

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self._requests: dict[int, _Request] = {}
        self._spent: list[Promise] = []
        self._reported_requests = 0

    @property
    def _worker(self) -> KvrouterdWorker:
        return workers_by_arguments[id(self._llm_args)]

    @property
    def _page_tokens(self) -> int:
        return self._worker.pools.by_name[self._worker.parts[0].name].page_tokens

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        self._forget(request.request_id)
        worker = self._worker
        # The engine sizes its cache with trial requests, before it registers one.
        if not worker.parts or any(_is_set(getattr(request, name, None)) for name in _UNNAMED_INPUTS):
            return 0, False
        tokens, page_tokens = request.get_tokens(0), self._page_tokens
        hashes = page_hashes(tokens, page_tokens, salt=_salt(request))
        draft_hashes = (
            _draft_hashes(hashes, tokens, page_tokens, worker.lookahead_tokens) if worker.draft_layers else []
        )
        state = self._requests[request.request_id] = _Request(hashes, draft_hashes)
        first, partial = divmod(num_computed_tokens, page_tokens)
        # The engine must be left a token to compute.
        end = (len(tokens) - max(1, worker.lookahead_tokens)) // page_tokens
        must_compute = any(getattr(request, name, False) for name in _MUST_COMPUTE)
        if partial or end <= first or must_compute:
            return 0, False
        needs = [
            Need(part.name, state.hashes_of(part)[first:end], part.window_pages(page_tokens))
            for part in worker.parts
        ]
        if pages := max(in_common(worker.pools.usable(needs)), default=0):
            state.promise = Promise(worker.pools, needs, pages, ranks=range(worker.pools.shard[1]))
            state.loading = range(first, first + max(state.promise.prefixes, default=0))
        return len(state.loading) * page_tokens, False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        self.update_state_after_alloc_by_layer_group(request, [block_ids])

    def update_state_after_alloc_by_layer_group(self, request: Any, block_ids_by_layer_group: Any) -> None:
        """The slots come again in the next output. Only the second manager takes part of an offer."""
        if (
            (state := self._requests.get(request.request_id))
            and state.loading
            and self._worker.has_second_manager
        ):
            state.loading = state.loading[: -(-request.py_num_connector_matched_tokens // self._page_tokens)]

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        self._release_spent()
        plan, scheduled = Plan(), [*scheduler_output.new_requests, *scheduler_output.cached_requests]
        for data in scheduled:
            if state := self._requests.get(data.request_id):
                self._add_work(plan, state, data)
        self._report_load(len(scheduled))
        return plan

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        state = self._forget(request.request_id)
        if not self._requests:
            # An idle engine builds no more metadata.
            self._release_spent()
            self._report_load(0)
        return bool(state and state.has_saves)

    def request_finished_by_layer_group(self, request: Any, cache_block_ids_by_layer_group: Any) -> bool:
        return self.request_finished(request, [])

    def request_reset(self, request: Any) -> None:
        """The request's pages are free for others, and it will start again."""
        self._forget(request.request_id)
        self._worker.stop_saving(request.request_id)

    def _add_work(self, plan: Plan, state: _Request, data: Any) -> None:
        parts, page_tokens = self._worker.parts, self._page_tokens
        new_slots = getattr(data, "new_block_ids_by_layer_group", None) or [data.new_block_ids]
        state.slots = state.slots or [[] for _ in new_slots]
        for slots, new in zip(state.slots, new_slots, strict=True):
            slots.extend(new)
        loading, state.loading = state.loading, range(0)
        if loading:
            plan.loads[data.request_id] = [_whole_run(state, part, loading, page_tokens) for part in parts]
        if state.promise:
            self._spent.append(state.promise)
            state.promise = None
        # The engine's position leaves out what is loaded in this pass.
        start = data.computed_position + len(loading) * page_tokens
        end = min((start + data.num_scheduled_tokens) // page_tokens, len(state.hashes))
        if end * page_tokens <= start:
            return
        # From page 0, as the node copies only what it lacks. Slots behind a window have been taken back.
        firsts = [max(0, start + 1 - (part.window_tokens or start + 1)) // page_tokens for part in parts]
        runs = [state.run(part, range(first, end)) for part, first in zip(parts, firsts, strict=True)]
        plan.saves[data.request_id] = [run for run in runs if run.hashes]
        state.has_saves = True

    def _forget(self, request_id: int) -> _Request | None:
        state = self._requests.pop(request_id, None)
        if state and state.promise:
            state.promise.release()
        return state

    def _release_spent(self) -> None:
        while self._spent:
            self._spent.pop().release()

    def _report_load(self, requests: int) -> None:
        if requests != self._reported_requests:
            self._reported_requests = requests
            self._worker.pools.client.report_load(requests)


def _whole_run(state: _Request, part: Part, pages: range, page_tokens: int) -> Run:
    """Every page that the engine gave a slot, since it takes them all for valid."""
    run, needed = state.run(part, pages), pages[-(part.window_pages(page_tokens) or len(pages)) :]
    if len(state.run(part, needed).slots) < len(needed):
        raise RuntimeError(
            f"the engine took pages {pages.start} to {pages[-1]}, but lacks slots in {part.name}"
        )
    return run


def _is_set(value: Any) -> bool:
    """An adapter's id may be 0, and a tensor has no truth value."""
    return bool(value) if isinstance(value, list | dict) else value is not None


def _salt(request: Any) -> bytes:
    salt = request.cache_salt if hasattr(request, "cache_salt") else request.cache_salt_id
    return b"" if salt is None else str(salt).encode()


def _draft_hashes(hashes: list[bytes], tokens: list[int], page_tokens: int, lookahead: int) -> list[bytes]:
    """A draft writes a position's KV from the tokens after it, so those name its page too."""
    ends = range(page_tokens, len(tokens) - lookahead + 1, page_tokens)
    return [
        hashlib.sha256(page_hash + json.dumps(tokens[end : end + lookahead]).encode()).digest()
        for page_hash, end in zip(hashes, ends, strict=False)
    ]
