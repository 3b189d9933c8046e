"""The half of the connector that runs on every rank, and moves its pages."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

from tensorrt_llm._torch.pyexecutor.connectors.kv_cache_connector import KvCacheConnectorWorker
from tensorrt_llm._utils import mpi_rank

from kvrouterd_client.connectors._core import Tracker, log
from kvrouterd_client.connectors._pools import Pool, Pools
from kvrouterd_client.connectors.trtllm._arguments import (
    check_arguments,
    check_first_manager,
    draft_format,
    read_options,
    shared_draft,
    target_namespace,
)
from kvrouterd_client.connectors.trtllm._disaggregation import check_role, install_transceiver
from kvrouterd_client.connectors.trtllm._layout import Part, Plan, pools_of_layout, pools_of_tensor

# The engine builds both halves from one `llm_args`, and only the worker sees the tensors.
workers_by_arguments: "WeakValueDictionary[int, KvrouterdWorker]" = WeakValueDictionary()


class KvrouterdWorker(KvCacheConnectorWorker):
    supports_attention_dp = True
    supports_speculative_prefill = True
    requires_block_aligned_reuse = True

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        role, settings = read_options()
        check_arguments(llm_args, settings)
        draft = shared_draft(llm_args.speculative_config)
        if role == "cache" and not draft:
            raise ValueError(
                "in speculative_config, kvrouterd reuses prefixes with only one-model MTP and EAGLE3 drafts "
                "that share the target's cache"
            )
        self._reuses_prefixes = role != "decode" and draft is not None
        if self._reuses_prefixes and llm_args.kv_cache_config.enable_partial_reuse:
            log.warning(
                "set kv_cache_config.enable_partial_reuse to false: a partial match hides kvrouterd's"
            )
        # Under attention data parallelism a rank has whole pages, for requests of its own.
        is_whole = llm_args.enable_attention_dp or llm_args.tensor_parallel_size == 1
        shard = (0, 1) if is_whole else (mpi_rank(), llm_args.tensor_parallel_size)
        self.reports_failed_loads = (
            is_whole
            and getattr(llm_args.kv_cache_config, "use_kv_cache_manager_v2", False) is True
            and hasattr(KvCacheConnectorWorker, "take_failed_load_requests")
        )
        namespace = target_namespace(llm_args, settings)
        self._draft_format = draft_format(llm_args, settings)
        self._restore_transceiver = None
        if role != "cache":
            with_draft = namespace.with_format(**self._draft_format)
            check_role(llm_args, role, with_draft, self._reuses_prefixes)
            self._restore_transceiver = install_transceiver(llm_args, role, settings, with_draft, shard)
        self.pools = Pools(settings, namespace, shard)
        self.parts: list[Part] = []
        self.draft_layers, self.lookahead_tokens = draft or (0, 0)
        self.has_second_manager = False
        self._saves: Tracker[int] = Tracker("store", self.pools.statistics)
        self._finishing: set[int] = set()
        self._failed: set[int] = set()
        workers_by_arguments[id(llm_args)] = self

    @property
    def capacity_only(self) -> bool:
        """The engine then makes no call for prefixes, and allows generation-only requests and any draft."""
        return not self._reuses_prefixes

    def register_kv_caches(self, kv_cache_tensor: Any) -> None:
        config = self._llm_args.kv_cache_config
        check_first_manager(
            self._llm_args, has_scales=config.dtype == "nvfp4" or not kv_cache_tensor.is_floating_point()
        )
        self._register(pools_of_tensor(kv_cache_tensor, config.tokens_per_block))

    def register_kv_cache_layout(self, layout: Any) -> None:
        if self._reuses_prefixes:
            self._register(pools_of_layout(layout, self.draft_layers))
        self.has_second_manager = True

    def start_load_kv(self, stream: Any) -> None:
        """It blocks, for copies from this node, since the engine asks about failures right after it."""
        plan = self._plan()
        wanted, plan.loads = plan.loads, {}
        with stream or nullcontext():
            loads = [
                (request, run, self.pools.load(*run)) for request, runs in wanted.items() for run in runs
            ]
        results = [(request, run, load.result()) for request, run, load in loads]
        short = {
            request: result
            for request, run, result in results
            if self.pools.record("load", result) < len(run.hashes)
        }
        if short and not self.reports_failed_loads:
            causes = "; ".join(
                f"request {request}: {each.status}, {each.detail}" for request, each in short.items()
            )
            raise RuntimeError(
                f"kvrouterd lost pages that it had claimed, and the engine cannot recompute: {causes}"
            )
        self._failed.update(short)

    def take_failed_load_requests(self) -> set[int]:
        failed, self._failed = self._failed, set()
        return failed

    def drop_bound_saves(self, request_ids: Iterable[int]) -> int:
        return sum(self._plan().saves.pop(request, None) is not None for request in request_ids)

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        """Every layer has landed in `start_load_kv`."""

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        """Pages are saved whole, since the engine does not call this for every model's draft layers."""

    def wait_for_save(self, stream: Any) -> None:
        plan = self._plan()
        wanted, plan.saves = plan.saves, {}
        # The client orders its copies after the work on the current stream.
        with stream or nullcontext():
            for request, runs in wanted.items():
                self._saves.add(request, *filter(None, [self.pools.store(*run) for run in runs]))
        # The second manager takes pages back unannounced: behind a window, and from a request that it pauses.
        if self.has_second_manager:
            self._saves.wait()

    def get_finished(
        self, finished_gen_req_ids: list[int], started_loading_req_ids: list[int]
    ) -> tuple[list[int], list[int]]:
        self._finishing.update(finished_gen_req_ids)
        for results in self._saves.pop_ended().values():
            for result in results:
                self.pools.heed("store", result)
        saved = sorted(request for request in self._finishing if request not in self._saves)
        self._finishing.difference_update(saved)
        return saved, []

    def stop_saving(self, request_id: int) -> None:
        """On return nothing reads the request's pages."""
        self._saves.cancel(request_id)
        self._saves.pop(request_id)

    def shutdown(self) -> None:
        if self._restore_transceiver:
            self._restore_transceiver()
        self.pools.client.close()

    def _plan(self) -> Plan:
        return self.get_connector_meta() or Plan()

    def _register(self, pools: dict[Part, Pool]) -> None:
        self.parts = list(pools)
        for part, pool in pools.items():
            added = self._draft_format if part.is_draft else {}
            self.pools.add(part.name, pool._replace(kv_format={**pool.kv_format, **added}))
