"""Stand-ins for what the connector imports from TensorRT-LLM, or is handed by it.

They have the engine's names and parameters, and no behaviour. `SOURCES` says where the engine defines each
one, and tests/engines/test_trtllm_source.py compares them with a copy of the engine.
"""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

CONNECTORS = "_torch.pyexecutor.connectors"
CONNECTOR = f"{CONNECTORS}.kv_cache_connector"
LAYOUT = f"{CONNECTORS}.kv_cache_layout"
TRANSCEIVER = "_torch.disaggregation.kv_cache_transceiver"
REUSE = "_torch.disaggregation.resource.cache_reuse"
MANAGER = "_torch.pyexecutor.kv_cache.kv_cache_manager_v2"

# By stand-in, the module under `tensorrt_llm` that defines it.
SOURCES = {}


def defined_in(module):
    def note(stand_in):
        SOURCES[stand_in] = module
        return stand_in

    return note


@defined_in(CONNECTOR)
class KvCacheConnectorWorker(ABC):
    supports_attention_dp = False
    supports_speculative_prefill = False
    requires_block_aligned_reuse = False
    reports_failed_loads = False

    def __init__(self, llm_args):
        self._llm_args, self._metadata = llm_args, None

    @property
    def capacity_only(self):
        return False

    def bind_connector_meta(self, metadata):
        self._metadata = metadata

    def get_connector_meta(self):
        return self._metadata

    @abstractmethod
    def register_kv_caches(self, kv_cache_tensor): ...
    @abstractmethod
    def start_load_kv(self, stream): ...
    @abstractmethod
    def wait_for_layer_load(self, layer_idx, stream): ...
    @abstractmethod
    def save_kv_layer(self, layer_idx, stream): ...
    @abstractmethod
    def wait_for_save(self, stream): ...
    @abstractmethod
    def get_finished(self, finished_gen_req_ids, started_loading_req_ids): ...

    def register_kv_cache_layout(self, layout):
        raise NotImplementedError

    def take_failed_load_requests(self):
        raise NotImplementedError

    def drop_bound_saves(self, request_ids):
        raise NotImplementedError

    def shutdown(self):
        raise NotImplementedError


@defined_in(CONNECTOR)
class KvCacheConnectorScheduler(ABC):
    supports_attention_dp = False
    supports_speculative_prefill = False

    def __init__(self, llm_args):
        self._llm_args = llm_args

    @abstractmethod
    def build_connector_meta(self, scheduler_output): ...
    @abstractmethod
    def get_num_new_matched_tokens(self, request, num_computed_tokens): ...
    @abstractmethod
    def request_finished(self, request, cache_block_ids): ...
    @abstractmethod
    def update_state_after_alloc(self, request, block_ids): ...

    def request_finished_by_layer_group(self, request, cache_block_ids_by_layer_group):
        raise NotImplementedError

    def update_state_after_alloc_by_layer_group(self, request, block_ids_by_layer_group):
        raise NotImplementedError

    def request_reset(self, request):
        raise NotImplementedError


@defined_in(CONNECTOR)
@dataclass
class RequestData:
    request_id: int
    new_block_ids: list
    computed_position: int
    num_scheduled_tokens: int
    new_block_ids_by_layer_group: list


@defined_in(CONNECTOR)
@dataclass
class SchedulerOutput:
    new_requests: list
    cached_requests: list


@defined_in(LAYOUT)
@dataclass
class KvCacheBufferRef:
    layer_id: int
    role: str


@defined_in(LAYOUT)
@dataclass
class KvCacheRegion:
    buffers: list
    _memory: Any

    def as_tensor(self):
        return self._memory


@defined_in(LAYOUT)
@dataclass
class KvCacheLayerGroupLayout:
    layer_group_id: int
    layer_ids: tuple
    window_size: int | None
    regions: list


@defined_in(LAYOUT)
@dataclass
class KvCacheLayout:
    tokens_per_block: int
    groups: list


@defined_in(LAYOUT)
def build_kv_cache_layout_v2(manager):
    return manager._layout


@defined_in(TRANSCEIVER)
class CtxTransferStatus(NamedTuple):
    completed_request_ids: list
    error_request_ids: list


@defined_in(TRANSCEIVER)
class GenTransferStatus(NamedTuple):
    completed_request_ids: list
    error_request_ids: list
    cancelled_requests: list


@defined_in(TRANSCEIVER)
class KvCacheTransceiver(ABC):
    kv_transfer_timeout_ms: int | None

    @abstractmethod
    def respond_and_send_async(self, req): ...
    @abstractmethod
    def request_and_receive_sync(self, req): ...
    @abstractmethod
    def request_and_receive_async(self, req): ...
    @abstractmethod
    def check_context_transfer_status(self, at_least_request_num, mark_complete=False): ...
    @abstractmethod
    def check_gen_transfer_status(self, at_least_request_num): ...
    @abstractmethod
    def check_gen_transfer_complete(self): ...
    @abstractmethod
    def cancel_request(self, req): ...
    @abstractmethod
    def prepare_context_requests(self, requests): ...
    @abstractmethod
    def get_disaggregated_params(self): ...

    @property
    def consumes_transfer_buffer(self):
        return True

    def has_inflight_transfer(self, req):
        raise NotImplementedError

    def commit_blocks_for_reuse(self, req):
        raise NotImplementedError

    def shutdown(self):
        raise NotImplementedError


@defined_in(TRANSCEIVER)
def create_kv_cache_transceiver(
    mapping, dist, kv_cache_manager, attention_type, cache_transceiver_config, mamba_cache_manager=None
):
    return "the engine's own transceiver"


@defined_in(REUSE)
class CacheReuseAdapter:
    def __init__(self, manager):
        self._manager = manager

    def get_cached_token_count_per_layer_group(self, req, layer_groups):
        return self._manager.kv_cache_map[req.py_request_id].reused_tokens

    def commit_blocks_for_reuse(self, req):
        self._manager.kv_cache_map[req.py_request_id].is_committed = True


@defined_in(REUSE)
def create_cache_reuse_adapter(mgr):
    return CacheReuseAdapter(mgr)


@defined_in(MANAGER)
class KVCacheManagerV2:
    """The part that a handoff uses. trtllm_server.py gives it behaviour."""

    kv_cache_map: dict
    draft_window_size: int | None
    draft_max_position_embeddings: int | None

    @property
    def has_standalone_draft_cache(self): ...
    def export_draft_history(self, request_id): ...
    def restore_draft_history(self, request_id, metadata): ...
    def wait_allocation_fences(self, request_ids): ...


@defined_in("_torch.disaggregation.base.transfer")
def get_unique_rid(request):
    return request.py_request_id


# The engine compiles these two, so there is no Python to compare them with.
LlmRequestState = Enum(
    "LlmRequestState",
    "DISAGG_CONTEXT_TRANS_IN_PROGRESS DISAGG_CONTEXT_COMPLETE DISAGG_GENERATION_TRANS_IN_PROGRESS "
    "DISAGG_GENERATION_TRANS_COMPLETE DISAGG_TRANS_ERROR",
)


@dataclass
class ContextPhaseParams:
    first_gen_tokens: list
    req_id: int
    opaque_state: bytes | None
    draft_tokens: list | None
    ctx_dp_rank: int
    disagg_info_endpoint: str


UTILS = SimpleNamespace(rank=0, mpi_rank=lambda: UTILS.rank)
EXECUTOR_UTILS = SimpleNamespace(create_kv_cache_transceiver=create_kv_cache_transceiver)
SPECULATIVE = SimpleNamespace(
    draft_prompt_lookahead=lambda config: config.lookahead,
    get_num_spec_layers=lambda config: 1,
    should_use_separate_draft_kv_cache=lambda config: False,
)
# Modules that must offer these names, though they may take them from another.
EXPORTS = {
    "_utils": ["mpi_rank"],
    "_torch.speculative": list(vars(SPECULATIVE)),
    "_torch.pyexecutor._util": list(vars(EXECUTOR_UTILS)),
}


def install_stand_ins(set_item=dict.__setitem__):
    modules = {
        "": SimpleNamespace(__version__="stand-in"),
        "._utils": UTILS,
        "._torch": SimpleNamespace(speculative=SPECULATIVE),
        "._torch.pyexecutor": SimpleNamespace(_util=EXECUTOR_UTILS),
        ".bindings": SimpleNamespace(LlmRequestState=LlmRequestState),
        ".bindings.executor": SimpleNamespace(ContextPhaseParams=ContextPhaseParams),
    }
    for stand_in, module in SOURCES.items():
        setattr(modules.setdefault(f".{module}", SimpleNamespace()), stand_in.__name__, stand_in)
    for name, module in modules.items():
        set_item(sys.modules, f"tensorrt_llm{name}", module)
