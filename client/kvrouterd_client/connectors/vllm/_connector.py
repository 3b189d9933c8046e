"""vLLM's KV connector interface, in terms of the scheduler's and the workers' halves."""

import logging
from dataclasses import dataclass
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.distributed.parallel_state import get_pp_group, get_tensor_model_parallel_rank
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.request import RequestStatus

from kvrouterd_client.connectors._core import Statistics
from kvrouterd_client.connectors.vllm import _hisparse
from kvrouterd_client.connectors.vllm._hosting import (
    leaves_handoffs_to_another,
    outer_transfer_config,
    register_by_name,
)
from kvrouterd_client.connectors.vllm._layout import (
    describe_groups,
    drops_last_page,
    layer_specs,
    lookahead_tokens,
    namespace_of,
)
from kvrouterd_client.connectors.vllm._messages import GroupShape, Report, Step
from kvrouterd_client.connectors.vllm._metrics import Counts, PrometheusCounters, log_through_vllm
from kvrouterd_client.connectors.vllm._options import Options
from kvrouterd_client.connectors.vllm._paging import Paging
from kvrouterd_client.connectors.vllm._reporter import Reporter
from kvrouterd_client.connectors.vllm._scheduler import Scheduler
from kvrouterd_client.connectors.vllm._worker import Worker

log = logging.getLogger("kvrouterd_client")

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _Shapes(KVConnectorHandshakeMetadata):
    shapes: list[GroupShape]


@dataclass
class _StepMetadata(KVConnectorMetadata):
    step: Step


@dataclass
class _ReportMetadata(KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "_ReportMetadata") -> "_ReportMetadata":
        return _ReportMetadata(self.report + other.report)


class KvrouterdConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        self._options = Options.parse(self._kv_transfer_config.kv_connector_extra_config)
        self._by_role = self._options.hisparse or _hisparse.is_decoder(kv_cache_config)
        if self._by_role:
            _hisparse.check(vllm_config, kv_cache_config, vllm.__version__)
        _check_config(vllm_config, kv_cache_config, self._options)
        self._statistics = Statistics()
        self._started_scheduler: Scheduler | None = None
        self._reporter: Reporter | None = None
        self._worker: Worker | None = None
        self._shapes: list[GroupShape] = []
        self._invalid_blocks: set[int] = set()
        outer = outer_transfer_config(self._kv_transfer_config)
        self._hands_off = not leaves_handoffs_to_another(outer)
        if role == KVConnectorRole.SCHEDULER and outer.kv_load_failure_policy != "recompute":
            log.warning(
                'set "kv_load_failure_policy": "recompute" in --kv-transfer-config: without it, a page that '
                "is evicted or a node that stops during a load fails the request with HTTP 500"
            )

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return not self._options.settings.layerwise

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return bool(extra_config.get("layerwise"))

    def shutdown(self) -> None:
        for half in (self._started_scheduler, self._worker):
            if half:
                half.close()

    def get_kv_connector_stats(self) -> Counts | None:
        return Counts(counts) if (counts := self._statistics.take()) else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Counts:
        return Counts(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> PrometheusCounters:
        return PrometheusCounters(*arguments, **options)

    # The scheduler's side.

    @property
    def _scheduler(self) -> Scheduler:
        if self._started_scheduler is None:
            raise RuntimeError(
                "kvrouterd got no handshake from vLLM's workers: is another connector using it?"
            )
        return self._started_scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Any]) -> None:
        # vLLM repeats the handshake when it wakes. A new scheduler would go back to the first revision.
        if self._started_scheduler:
            return
        if not all(isinstance(each, _Shapes) for each in metadata.values()):
            raise ValueError(
                "kvrouterd got another connector's handshake: this MultiConnector passes on only one"
            )
        config, manager = self._vllm_config, self._kv_cache_manager
        shapes = [shape for (_, rank), each in sorted(metadata.items()) if not rank for shape in each.shapes]
        if not shapes:
            raise ValueError("kvrouterd cannot serve this model: vLLM caches no prefixes of it")
        namespace = namespace_of(self._options.settings, config)
        _, hash_tokens = resolve_kv_cache_block_sizes(self._kv_cache_config, config)
        paging = Paging(manager, shapes, hash_tokens, drops_last_page(config), lookahead_tokens(config))
        self._started_scheduler = Scheduler(
            self._options,
            namespace,
            shapes,
            paging,
            manager.block_pool,
            self._statistics,
            workers=len(metadata),
            loads=self._kv_transfer_config.is_kv_consumer,
            saves=self._kv_transfer_config.is_kv_producer,
            hands_off=self._hands_off,
        )
        self._reporter = Reporter(config, self._scheduler.registrations, hash_tokens, paging.main_page_tokens)
        log.info("kvrouterd shares the pages of %s (%s)", namespace.model, namespace.kv_format)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request, self._reporter.on_new_request(request) if self._reporter else None)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        return self._scheduler.match(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _StepMetadata:
        return _StepMetadata(self._scheduler.build_step(scheduler_output.num_scheduled_tokens))

    def update_connector_output(self, connector_output: Any) -> None:
        metadata = connector_output.kv_connector_worker_meta
        self._scheduler.update(
            metadata.report if metadata else Report(),
            connector_output.finished_recving or (),
            connector_output.invalid_block_ids,
        )

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request, completed=request.status in _COMPLETED)

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return bool(self._started_scheduler and self._scheduler.pins)

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.pins.will_free_soon()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # The workers' side.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        groups, layer_numbers = describe_groups(
            self._vllm_config, self._kv_cache_config, kv_caches, get_pp_group().rank_in_group, self._by_role
        )
        self.shutdown()
        self._shapes, rank = [shape for shape, _ in groups], get_tensor_model_parallel_rank()
        self._worker = Worker(self._options.settings, groups, layer_numbers, rank, self._statistics)

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.quiesce()

    def get_handshake_metadata(self) -> _Shapes:
        return _Shapes(self._shapes)

    def bind_connector_metadata(self, connector_metadata: _StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin_step(connector_metadata.step)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker:
            self._worker.wait_for_layer(layer_name)

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        if self._worker and self._options.settings.layerwise:
            self._worker.layer_computed(layer_name)

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.end_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        if not self._worker:
            return KVConnectorTransferResults()
        received = self._worker.received(finished_req_ids)
        # With several groups, vLLM can only start a request over. With one, it keeps the valid pages.
        if len(self._kv_cache_config.kv_cache_groups) > 1:
            return KVConnectorTransferResults(
                finished_recving=received.requests, failed_recving=set(received.invalid_blocks)
            )
        self._invalid_blocks.update(*received.invalid_blocks.values())
        return KVConnectorTransferResults(finished_recving=received.requests)

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> _ReportMetadata | None:
        report = self._worker.report() if self._worker else None
        return _ReportMetadata(report) if report else None


register_by_name(KvrouterdConnector)


def _check_config(config: Any, cache_config: Any, options: Options) -> None:
    parallel, groups = config.parallel_config, cache_config.kv_cache_groups
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ValueError("kvrouterd's connector does not support context parallelism")
    if not options.settings.layerwise:
        return
    # vLLM recovers from a load that fails inside a forward only in these cases.
    if config.max_concurrent_batches > 1:
        raise ValueError("kvrouterd's 'layerwise' needs --no-async-scheduling and no pipeline parallelism")
    if len(groups) > 1 or cache_config.has_mamba_layers or len(set(layer_specs(groups[0]).values())) > 1:
        raise ValueError("kvrouterd's 'layerwise' needs a model whose layers all have one kind of attention")
