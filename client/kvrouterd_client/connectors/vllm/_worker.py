"""The connector in each of vLLM's workers: runs the scheduler's loads and saves on this rank's tensors."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrouterd_client import Cache, Client, Load, Status, Store, continue_trace
from kvrouterd_client.connectors._core import Settings, Statistics, Tracker
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors.vllm._messages import GroupShape, Job, Report, Step
from kvrouterd_client.connectors.vllm._options import Registrations

# Registering at once checks the tensors and maps the pool, before the scheduler has named the namespace.
_UNNAMED = Namespace(name="vllm", revision="starting")


@dataclass
class Received:
    """The loads that have ended."""

    requests: set[str] = field(default_factory=set)
    """Those that the scheduler waits for between steps, whether or not they failed."""
    invalid_blocks: dict[str, list[int]] = field(default_factory=dict)
    """For each that failed."""


class Worker:
    def __init__(
        self,
        settings: Settings,
        groups: Sequence[tuple[GroupShape, Sequence[Any]]],
        layer_numbers: Mapping[str, int],
        rank: int,
        statistics: Statistics,
    ) -> None:
        """`layer_numbers` gives each named layer's place among the tensors of its group."""
        self._settings, self._groups, self._layer_numbers, self._rank = settings, groups, layer_numbers, rank
        self._registrations = Registrations(settings, _UNNAMED, self._register)
        self._loads: Tracker[str] = Tracker("load", statistics)
        self._takes: Tracker[str] = Tracker("take", statistics)
        self._stores: Tracker[int] = Tracker("store", statistics)
        self._offers: Tracker[int] = Tracker("offer", statistics)
        self._step = Step(_UNNAMED)
        self._loading: dict[str, Job] = {}
        self._failed_loads: set[str] = set()
        self._layerwise_loads: list[Load] = []
        self._layerwise_stores: list[tuple[Store, int]] = []
        self._computed_layers: set[int] = set()
        self._ready_layers = 0

    def begin_step(self, step: Step) -> None:
        self._registrations.use(step.namespace)
        self._step = Step(step.namespace, dict(step.loads), dict(step.saves))

    def start_loads(self) -> None:
        for request_id, job in self._step.loads.items():
            with continue_trace(job.trace_headers):
                self._start_load(request_id, job)
        self._step.loads.clear()

    def wait_for_layer(self, name: str) -> None:
        """If a load falls short the forward goes on, and vLLM discards that request's output."""
        for load in self._layerwise_loads if name in self._layer_numbers else ():
            load.wait_layer(self._layer_numbers[name])

    def layer_computed(self, name: str) -> None:
        self._start_saves([number for number, job in self._step.saves.items() if job.layerwise])
        if not self._layerwise_stores or name not in self._layer_numbers:
            return
        self._computed_layers.add(self._layer_numbers[name])
        while self._ready_layers in self._computed_layers:
            for store, _ in self._layerwise_stores:
                store.layer_ready(self._ready_layers)
            self._ready_layers += 1

    def end_forward(self) -> None:
        """Starts the saves, and does not wait for them: their blocks are pinned."""
        self._start_saves(list(self._step.saves))
        for store, layers in self._layerwise_stores:
            store.layer_ready(layers - 1)
        self._layerwise_stores, self._computed_layers, self._ready_layers = [], set(), 0

    def received(self, finished_requests: Collection[str]) -> Received:
        for request_id in self._loading.keys() & finished_requests:
            self._loads.cancel(request_id)
            self._takes.cancel(request_id)
        while self._layerwise_loads:
            self._layerwise_loads.pop().result()
        received = Received()
        for request_id, results in (self._loads.pop_ended() | self._takes.pop_ended()).items():
            job = self._loading.pop(request_id)
            if not job.layerwise:
                received.requests.add(request_id)
            for (_, _, pages), result in zip(self._parts(job), results, strict=True):
                if result.status is not Status.OK:
                    received.invalid_blocks.setdefault(request_id, []).extend(pages.blocks[result.pages :])
        self._failed_loads.update(received.invalid_blocks)
        return received

    def report(self) -> Report | None:
        failed, self._failed_loads = self._failed_loads, set()
        ended = Counter([*self._stores.pop_ended(), *self._offers.pop_ended()])
        backpressure = self._registrations.client.backpressure
        return Report(ended, failed, backpressure) if ended or failed or backpressure else None

    def quiesce(self) -> None:
        """On return nothing touches the tensors. What was in flight is reported as usual."""
        for tracker in (self._loads, self._takes, self._stores, self._offers):
            tracker.cancel()
            tracker.wait()

    def close(self) -> None:
        self._registrations.client.close()

    def _register(self, client: Client, namespace: Namespace) -> list[tuple[GroupShape, Cache]]:
        return [
            (shape, shape.register(client, namespace, tensors, self._rank))
            for shape, tensors in self._groups
            if not self._rank % shape.ranks_per_pool
        ]

    def _parts(self, job: Job) -> Iterator[tuple[GroupShape, Cache, Any]]:
        for shape, cache in self._registrations.caches:
            if shape.group in job.groups:
                yield shape, cache, job.groups[shape.group]

    def _start_load(self, request_id: str, job: Job) -> None:
        timeout = self._settings.load_timeout
        self._loading[request_id] = job
        tracker = self._takes if job.handoff else self._loads
        tracker.add(request_id)
        for shape, cache, pages in self._parts(job):
            if job.handoff:
                take = cache.take(
                    shape.handoff_id(job.handoff),
                    [pages.blocks],
                    tokens=pages.tokens,
                    first_page=pages.first_page,
                    timeout=timeout,
                )
                tracker.add(request_id, take)
                continue
            load = cache.load(
                pages.hashes, [pages.blocks], timeout, self._settings.keep, job.layerwise, hint=job.hint
            )
            tracker.add(request_id, load)
            if job.layerwise:
                self._layerwise_loads.append(load)

    def _start_saves(self, numbers: list[int]) -> None:
        for number in numbers:
            job = self._step.saves.pop(number)
            with continue_trace(job.trace_headers):
                self._start_save(number, job)

    def _start_save(self, number: int, job: Job) -> None:
        timeout = self._settings.store_timeout
        tracker = self._offers if job.handoff else self._stores
        tracker.add(number)
        for shape, cache, pages in self._parts(job):
            if job.handoff:
                offer = cache.offer(
                    shape.handoff_id(job.handoff),
                    [pages.blocks],
                    tokens=pages.tokens,
                    ttl=self._settings.handoff_timeout,
                    timeout=timeout,
                )
                tracker.add(number, offer)
                continue
            store = cache.store(pages.hashes, [pages.blocks], timeout, job.layerwise)
            tracker.add(number, store)
            if job.layerwise:
                self._layerwise_stores.append((store, len(shape.layers)))
