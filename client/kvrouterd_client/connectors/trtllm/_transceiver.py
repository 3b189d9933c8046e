"""Prefill to decode through kvrouterd.

The engine gives a connector no generation-only request, so this stands in for its cache transceiver. The
target's layer groups and the draft's are one registration, so a request is one offer and one take.
"""

import secrets
from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.disaggregation.base.transfer import get_unique_rid
from tensorrt_llm._torch.disaggregation.kv_cache_transceiver import (
    CtxTransferStatus,
    GenTransferStatus,
    KvCacheTransceiver,
)
from tensorrt_llm._torch.disaggregation.resource.cache_reuse import create_cache_reuse_adapter
from tensorrt_llm._torch.pyexecutor.connectors.kv_cache_layout import build_kv_cache_layout_v2
from tensorrt_llm.bindings import LlmRequestState
from tensorrt_llm.bindings.executor import ContextPhaseParams

from kvrouterd_client import Group, Transfer
from kvrouterd_client.connectors._core import Settings, log
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors.trtllm._agreement import Agreement, Handoff
from kvrouterd_client.connectors.trtllm._layout import layers_of_group
from kvrouterd_client.connectors.trtllm._request_state import VERSION, export_state, restore_state

_SERVER_PREFIX = "kvrouterd-"


class Transceiver(KvCacheTransceiver):
    """One rank's offers on a context server, and its takes on a generation server."""

    def __init__(
        self,
        *,
        manager: Any,
        settings: Settings,
        namespace: Namespace,
        shard: tuple[int, int],
        all_gather: Callable[[Any], list[Any]],
        dp_rank: int,
        timeout_ms: int | None,
    ) -> None:
        self.kv_transfer_timeout_ms = timeout_ms
        self._manager = manager
        self._settings = settings
        self._dp_rank = dp_rank
        self._reuse = create_cache_reuse_adapter(manager)
        layout = build_kv_cache_layout_v2(manager)
        self._groups = layout.groups
        self._page_tokens = layout.tokens_per_block
        self._client = settings.connect()
        self._cache = namespace.with_format(kv_dtype=getattr(layout, "dtype", None)).register(
            self._client,
            shard=shard,
            page_tokens=self._page_tokens,
            groups=[Group(layers_of_group(each), window_tokens=each.window_size) for each in self._groups],
        )
        # Two context servers may give their requests the same id.
        self._server = all_gather(_SERVER_PREFIX + secrets.token_hex(16))[0]
        self._sends = Agreement(all_gather, lambda request, result: None)
        self._receives = Agreement(
            all_gather, lambda request, result: restore_state(manager, request, result.metadata)
        )
        self._has_sent = False

    @property
    def consumes_transfer_buffer(self) -> bool:
        return False

    def respond_and_send_async(self, req: Any) -> None:
        self._has_sent = True
        request_id = get_unique_rid(req)
        req.context_phase_params = ContextPhaseParams(
            first_gen_tokens=[],
            req_id=request_id,
            opaque_state=None,
            draft_tokens=None,
            ctx_dp_rank=self._dp_rank,
            disagg_info_endpoint=self._server,
        )
        req.state = LlmRequestState.DISAGG_CONTEXT_TRANS_IN_PROGRESS
        self._sends.start(request_id, Handoff(req, f"{self._server}/{request_id}"), self._offer)

    def request_and_receive_async(self, req: Any) -> None:
        req.state = LlmRequestState.DISAGG_GENERATION_TRANS_IN_PROGRESS
        self._receives.start(get_unique_rid(req), Handoff(req, _offered_name(req)), self._take)

    def request_and_receive_sync(self, req: Any) -> None:
        self.request_and_receive_async(req)
        self.check_gen_transfer_status(None)

    def check_context_transfer_status(
        self, at_least_request_num: int | None, mark_complete: bool = False
    ) -> Any:
        """A send is complete once the nodes hold the pages. It does not wait for the decoder."""
        status = CtxTransferStatus([], [])
        # All ranks begin to send together, so a generation server can skip this collective.
        if not self._has_sent:
            return status
        for request_id, handoff, error in self._settle(self._sends, at_least_request_num):
            (status.error_request_ids if error else status.completed_request_ids).append(request_id)
            if mark_complete and not error:
                handoff.request.state = LlmRequestState.DISAGG_CONTEXT_COMPLETE
        return status

    def check_gen_transfer_status(self, at_least_request_num: int | None) -> Any:
        """The engine answers a request in the error state with an error, and frees its pages."""
        status = GenTransferStatus([], [], [])
        for request_id, handoff, error in self._settle(self._receives, at_least_request_num):
            (status.error_request_ids if error else status.completed_request_ids).append(request_id)
            handoff.request.state = (
                LlmRequestState.DISAGG_TRANS_ERROR
                if error
                else LlmRequestState.DISAGG_GENERATION_TRANS_COMPLETE
            )
        return status

    def check_gen_transfer_complete(self) -> bool:
        return not self._receives.handoffs

    def has_inflight_transfer(self, req: Any) -> bool:
        return any(get_unique_rid(req) in side.handoffs for side in (self._sends, self._receives))

    def cancel_request(self, req: Any) -> bool:
        """It waits for the transfer to stop, so that every rank gives the engine the same answer."""
        for side in (self._sends, self._receives):
            if handoff := side.cancel(get_unique_rid(req)):
                self._withdraw(handoff)
        return True

    def commit_blocks_for_reuse(self, req: Any) -> None:
        self._reuse.commit_blocks_for_reuse(req)

    def prepare_context_requests(self, requests: list[Any]) -> None:
        """Only generation-first scheduling makes a context request wait, and it is not supported."""

    def get_disaggregated_params(self) -> dict[str, Any]:
        """Empty, which is how the engine says that it has no generation-first scheduling."""
        return {}

    def shutdown(self) -> None:
        for handoff in (*self._sends.handoffs.values(), *self._receives.handoffs.values()):
            handoff.stop()
        self._client.close()

    def _offer(self, request: Any, name: str) -> Transfer[Any]:
        return self._cache.offer(
            name,
            self._slots(request),
            tokens=request.prompt_len,
            metadata=export_state(self._manager, request),
            metadata_version=VERSION,
            ttl=self._settings.handoff_timeout,
            timeout=self._settings.store_timeout,
        )

    def _take(self, request: Any, name: str) -> Transfer[Any]:
        if not name:
            raise ValueError("the request names no context request on a server with a kvrouterd role")
        # Other requests may be reading the reused pages, so they must not be written.
        reused = set(self._reuse.get_cached_token_count_per_layer_group(request, self._groups))
        if len(reused) > 1:
            raise ValueError("the layer groups have reused prefixes of different lengths")
        # The GPU may still be working on these pages for their last owner.
        if fence := getattr(self._manager, "wait_allocation_fences", None):
            fence([request.py_request_id])
        return self._cache.take(
            name,
            self._slots(request),
            tokens=request.prompt_len,
            metadata_version=VERSION,
            timeout=self._settings.handoff_timeout,
            first_page=reused.pop() // self._page_tokens,
        )

    def _slots(self, request: Any) -> list[list[int]]:
        """For each group, the slots of the prompt's last pages, as far back as it has any."""
        cache, pages = (
            self._manager.kv_cache_map[request.py_request_id],
            -(-request.prompt_len // self._page_tokens),
        )
        by_group = []
        for group in self._groups:
            slots = [*cache.get_aggregated_page_indices(group.layer_group_id, valid_only=False)][:pages]
            if len(slots) < pages:
                raise ValueError(f"layer group {group.layer_group_id} has {len(slots)} of {pages} pages")
            last_gap = max((page for page, slot in enumerate(slots) if slot < 0), default=-1)
            by_group.append(slots[last_gap + 1 :])
        return by_group

    def _settle(self, side: Agreement, at_least: int | None) -> list[tuple[int, Handoff, str]]:
        """The engine allows a poll to report fewer than `at_least`, so only None waits."""
        ended = side.settle(wait=at_least is None)
        for request_id, handoff, error in ended:
            if error:
                log.warning("the kvrouterd handoff of request %s failed: %s", request_id, error)
                self._withdraw(handoff)
        return ended

    def _withdraw(self, handoff: Handoff) -> None:
        if handoff.name:
            self._cache.withdraw(handoff.name)


def _offered_name(request: Any) -> str:
    """From the context server's response. It is empty if that was not one of kvrouterd's."""
    server = getattr(request.py_disaggregated_params, "ctx_info_endpoint", None)
    request_id = getattr(request.py_disaggregated_params, "ctx_request_id", None)
    server = server[0] if server and isinstance(server, list) else server
    return (
        f"{server}/{request_id}" if str(server).startswith(_SERVER_PREFIX) and request_id is not None else ""
    )
