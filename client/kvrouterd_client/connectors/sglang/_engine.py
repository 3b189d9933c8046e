"""What the running SGLang says about its weights and its KV."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.runtime_context import get_context, get_model, get_serving

from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors._pools import Pools
from kvrouterd_client.connectors.sglang._format import kv_facts
from kvrouterd_client.connectors.sglang._hooks import scheduler_class, watch_load
from kvrouterd_client.connectors.sglang._reporter import engine_facts, leads_its_rank
from kvrouterd_client.connectors.sglang._weights import Weights


class Fleet:
    """A rank's pools, under the name of the weights that the engine has now. Thread-safe."""

    def __init__(self, settings: Settings, shard: tuple[int, int], **placement: object) -> None:
        model = get_model()
        namespace = Namespace.of(settings, model.model_path, model.revision).with_format(
            engine=f"sglang-{sglang.__version__}",
            **kv_facts(),
            **{name: fact for name, fact in placement.items() if fact},
        )
        self._pools = Pools(settings, namespace, shard)
        self._lock = threading.Lock()
        self._weights = _weights()
        self._engine: dict[str, Any] = {}
        self._requests = 0
        self._stop_watching: Callable[[], None] | None = None

    def start_reporting(self, page_tokens: int) -> None:
        if not self._engine and leads_its_rank():
            self._engine = engine_facts(page_tokens)
            self._report_engine()
            self._stop_watching = watch_load(self._report_load)

    def close(self) -> None:
        if self._stop_watching:
            self._stop_watching()
        self._stop_watching = None
        self._pools.client.close()

    @property
    def pools(self) -> Pools:
        with self._lock:
            revision, namespace = self._weights.revision, self._pools.namespace
            if revision and revision != namespace.revision:
                self._pools.rename(namespace.after_update(revision))
                self._report_engine()
        return self._pools

    def _report_engine(self) -> None:
        if self._engine:
            namespace = self._pools.namespace
            self._pools.client.report_engine(model=namespace.model, tenant=namespace.tenant, **self._engine)

    def _report_load(self, requests: int) -> None:
        client = self.pools.client
        if requests != self._requests:
            self._requests = requests
            client.report_load(requests)


@functools.cache
def _weights() -> Weights:
    """One for the process, since a plug-in can be attached or detached while the engine runs."""
    changed = {name for _, fields in get_context().overrides_log() for name in fields}
    weights = Weights(get_serving().weight_version, is_updated="weight_version" in changed)
    if scheduler := scheduler_class():
        weights.watch(scheduler, sys.modules[scheduler.__module__].SchedulerWeightUpdaterManager)
    return weights


def trailing_pages(transfer: Any) -> int | None:
    return max(1, len(transfer.keys or ())) if transfer.hit_policy == "trailing_pages" else None


def domain_of(pool_name: str) -> str:
    return "draft" if pool_name.startswith("draft") else "target"
