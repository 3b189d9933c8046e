"""A secondary tier for vLLM's TieringOffloadingSpec: its chunks in host memory are kvrouterd's pages."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import Locality, LookupResult, Medium, OffloadingCounterMetadata
from vllm.v1.kv_offload.tiering import base
from vllm.v1.request import Request

from kvrouterd_client import Cache, Client, Status, continue_trace
from kvrouterd_client.connectors._core import Settings, Statistics, Tracker
from kvrouterd_client.connectors._core_keys import from_offload_key, to_offload_key
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors.vllm._adapters import LoadedAdapter
from kvrouterd_client.connectors.vllm._hosting import callers_variable
from kvrouterd_client.connectors.vllm._layout import engine_format, namespace_of
from kvrouterd_client.connectors.vllm._metrics import OPERATIONS, PAGES, log_through_vllm, metric_of
from kvrouterd_client.connectors.vllm._options import Options, Registrations, hint_of
from kvrouterd_client.connectors.vllm._reporter import Reporter

log = logging.getLogger("kvrouterd_client")

_RequestContext = getattr(base, "SecondaryTierRequestContext", base.RequestOffloadingContext)
# Dynamo reads these from the tier's entry, and sends hints only to an engine that has them.
_DYNAMO_OPTIONS = (
    "router_capabilities",
    "control_advertise_host",
    "control_host",
    "control_port",
    "control_ports",
)


@dataclass
class _Request:
    hint: str | None
    answers: dict[bytes, Any] = field(default_factory=dict)
    to_ask: list[bytes] = field(default_factory=list)


@dataclass
class _Job:
    request_id: str
    hashes: dict[int, list[bytes]]
    started_s: float


class KvrouterdTier(base.SecondaryTierManager):
    medium = Medium.CPU

    def __init__(
        self,
        offloading_spec: Any,
        primary_kv_view: memoryview,
        tier_type: str,
        backpressure_detector: Any = None,
        locality: str | None = None,
        **options: Any,
    ) -> None:
        # Only 0.35 has it.
        mode = {"access_mode": options.pop("access_mode")} if "access_mode" in options else {}
        super().__init__(offloading_spec, primary_kv_view, tier_type, backpressure_detector, **mode)
        log_through_vllm()
        self.locality = Locality(locality.upper()) if locality else None
        self._options = Options.parse(options, ignore=_DYNAMO_OPTIONS)
        if self._options.hisparse:
            raise ValueError("the kvrouterd option 'hisparse' is for the connector, not the tier")
        self._settings, self._config = self._options.settings, offloading_spec.config
        if self._settings.layerwise:
            raise ValueError("kvrouterd's 'layerwise' is an option of the connector, not of the tier")
        self._rows = np.asarray(primary_kv_view).view(np.uint8)
        # A tier is not told the revision, quantization or overrides. The connector that builds it has them.
        engine = callers_variable("vllm_config", VllmConfig)
        namespace = _namespace(self._settings, self._config, engine)
        self._registrations = Registrations(self._settings, namespace, self._register)
        self._reporter: Reporter | None = None
        if engine:
            cache = self._config.cache
            chunk_tokens = self._config.groups[0].tokens_per_block * cache.blocks_per_chunk
            self._reporter = Reporter(engine, self._registrations, cache.tokens_per_hash, chunk_tokens)
        self._statistics = Statistics()
        self._lookups: Tracker[int] = Tracker("lookup", self._statistics)
        self._loads: Tracker[int] = Tracker("load", self._statistics)
        self._stores: Tracker[int] = Tracker("store", self._statistics)
        self._requests: dict[str, _Request] = {}
        self._trace_headers: dict[str, Mapping[str, str]] = {}
        self._asked: dict[int, tuple[_Request, int, list[bytes]]] = {}
        self._lookup_numbers = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._refused: list[Any] = []
        self._awaits_revision = False
        log.info("kvrouterd shares the chunks of %s (%s)", namespace.model, namespace.kv_format)

    def on_new_request(self, req_context: Any) -> Any:
        # The context has no LoRA adapter. The connector that makes it has the request.
        request = callers_variable("request", Request)
        if self._reporter and request and (adapter := self._reporter.on_new_request(request)):
            req_context.set_state(adapter)
        if request and request.trace_headers:
            self._trace_headers[req_context.req_id] = request.trace_headers
        self._request(req_context)
        self._registrations.report_load(len(self._requests))
        return _RequestContext()

    def on_request_finished(self, req_context: Any) -> None:
        self._requests.pop(req_context.req_id, None)
        self._trace_headers.pop(req_context.req_id, None)
        self._registrations.report_load(len(self._requests))

    def lookup(self, key: bytes, req_context: Any) -> Any:
        """The keys that vLLM asks for in one step are looked up together when the step ends."""
        if (adapter := req_context.get_state(LoadedAdapter)) and adapter.is_stale:
            return LookupResult.MISS
        request = self._request(req_context)
        if key not in request.answers:
            request.answers[key] = LookupResult.RETRY
            request.to_ask.append(key)
        return request.answers[key]

    def on_schedule_end(self, context: Any) -> None:
        # What a preempted request has stored since its lookup is worth finding.
        for request_id in self._requests.keys() & context.preempted_req_ids:
            self._requests[request_id] = _Request(self._requests[request_id].hint)
        for request_id, request in self._requests.items():
            if not request.to_ask:
                continue
            for group, (hashes, _) in _by_group(request.to_ask, itertools.count()).items():
                number = next(self._lookup_numbers)
                with continue_trace(self._trace_headers.get(request_id)):
                    lookup = self._cache(group).start_lookup(
                        hashes, self._settings.lookup_timeout, hint=request.hint
                    )
                self._lookups.add(number, lookup)
                self._asked[number] = request, group, hashes
            request.to_ask = []

    def submit_store(self, job_metadata: Any) -> None:
        adapter = job_metadata.req_context.get_state(LoadedAdapter)
        if self._registrations.client.backpressure or (adapter and not adapter.is_current()):
            # The tiering manager tells the backpressure detector of every failed store.
            self._statistics.count("store_skipped")
            self._refused.append(base.JobResult(job_metadata.job_id, success=False))
            return
        for group, (hashes, rows) in self._begin(job_metadata, self._stores).items():
            with continue_trace(self._trace_headers.get(job_metadata.req_context.req_id)):
                store = self._cache(group).store(hashes, rows, self._settings.store_timeout)
            self._stores.add(job_metadata.job_id, store)

    def submit_load(self, job_metadata: Any) -> None:
        settings, hint = self._settings, hint_of(job_metadata.req_context)
        for group, (hashes, rows) in self._begin(job_metadata, self._loads).items():
            with continue_trace(self._trace_headers.get(job_metadata.req_context.req_id)):
                load = self._cache(group).load(hashes, rows, settings.load_timeout, settings.keep, hint=hint)
            self._loads.add(job_metadata.job_id, load)

    def get_finished_jobs(self) -> list[Any]:
        for number, (found,) in self._lookups.pop_ended().items():
            request, group, hashes = self._asked.pop(number)
            for page_hash, is_present in itertools.zip_longest(hashes, found.present):
                answer = LookupResult.HIT if is_present else LookupResult.MISS
                request.answers[to_offload_key(page_hash, group)] = answer
        finished, self._refused = self._refused, []
        finished += [self._end(*ended, is_load=False) for ended in self._stores.pop_ended().items()]
        finished += [self._end(*ended, is_load=True) for ended in self._loads.pop_ended().items()]
        return finished

    def has_pending_work(self) -> bool:
        return bool(self._jobs or self._refused or self._asked)

    def drain_jobs(self) -> None:
        """vLLM calls this only to reset its caches, so the weights may be about to change."""
        self._loads.wait()
        self._stores.wait()
        self._requests = {name: _Request(request.hint) for name, request in self._requests.items()}
        self._awaits_revision = not self._requests
        if self._requests:
            # vLLM cannot empty its own cache now, so KV of the old weights lives on in this engine.
            self._registrations.use(self._registrations.namespace.after_update())

    def shutdown(self) -> None:
        self._registrations.client.close()
        # vLLM cannot unmap its region while an array refers to it.
        self._registrations.caches.clear()
        self._rows = np.empty(0, np.uint8)

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        return {name: OffloadingCounterMetadata(text, labels) for name, text, labels in (OPERATIONS, PAGES)}

    def get_stats(self) -> Any:
        stats = OffloadingConnectorStats()
        for counter, amount in self._statistics.take().items():
            name, labels = metric_of(counter)
            stats.increase_counter(name, amount, labels)
        return stats

    def _register(self, client: Client, namespace: Namespace) -> dict[int, Cache]:
        """A row has the shards of all ranks, so it is one opaque page."""
        return {
            group.group_id: namespace.with_format(group=group.group_id).register(
                client,
                shard=(0, 1),
                page_tokens=group.tokens_per_block * self._config.cache.blocks_per_chunk,
                layers=[self._rows],
            )
            for group in self._config.groups
        }

    def _cache(self, group: int) -> Cache:
        if self._awaits_revision:
            self._awaits_revision = False
            self._registrations.use(self._options.after_update(self._registrations.namespace))
        return self._registrations.caches[group]

    def _request(self, context: Any) -> _Request:
        if context.req_id not in self._requests:
            self._requests[context.req_id] = _Request(hint_of(context))
        return self._requests[context.req_id]

    def _begin(self, job: Any, tracker: Tracker[int]) -> dict[int, tuple[list[bytes], list[int]]]:
        groups = _by_group(job.keys, job.chunk_ids.tolist())
        hashes = {group: hashes for group, (hashes, _) in groups.items()}
        self._jobs[job.job_id] = _Job(job.req_context.req_id, hashes, time.monotonic())
        tracker.add(job.job_id)
        return groups

    def _end(self, job_id: int, results: list[Any], is_load: bool) -> Any:
        job, done, failed = self._jobs.pop(job_id), [], []
        for (group, hashes), result in zip(job.hashes.items(), results, strict=True):
            keys = [to_offload_key(page_hash, group) for page_hash in hashes]
            done += keys[: result.pages]
            failed += keys[result.pages :]
        if is_load and (request := self._requests.get(job.request_id)):
            # vLLM asks again after a failed promotion, and would retry a hit for ever.
            request.answers.update(dict.fromkeys(failed, LookupResult.MISS))
        return base.JobResult(
            job_id,
            success=all(result.status is Status.OK for result in results),
            successful_keys=done if is_load and failed else None,
            transfer_time=time.monotonic() - job.started_s,
            transfer_bytes=len(done) * self.block_size_bytes,
        )


def _by_group(keys: Iterable[bytes], rows: Iterable[int]) -> dict[int, tuple[list[bytes], list[int]]]:
    groups: dict[int, tuple[list[bytes], list[int]]] = defaultdict(lambda: ([], []))
    for key, row in zip(keys, rows, strict=False):
        page_hash, group = from_offload_key(key)
        groups[group][0].append(page_hash)
        groups[group][1].append(row)
    return groups


def _namespace(settings: Settings, config: Any, engine: Any) -> Namespace:
    if engine:
        namespace = namespace_of(settings, engine).with_format(backend=engine.attention_config.backend)
    else:
        log.warning("kvrouterd cannot see vLLM's configuration: `revision` must name all that decides the KV")
        namespace = Namespace.of(settings, config.model.name).with_format(**engine_format())
    parallel = config.parallel
    is_portable = config.canonical_layout and parallel.is_parallelism_agnostic
    return namespace.with_format(
        # Unless the operator names an attention backend, the device decides it.
        tier=current_platform.get_device_name(),
        tier_dtype=config.model.dtype,
        layout="canonical" if config.canonical_layout else config.kv_cache_layout,
        replicated=config.replicated_layout,
        blocks_per_chunk=config.cache.blocks_per_chunk,
        ranks="any"
        if is_portable
        else (parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size),
    )
