"""What the running SGLang says about its weights and its KV."""

import hashlib
import secrets
import threading
from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.runtime_context import get_context, get_exec, get_lora, get_model, get_serving, get_spec

from kvrouterd_client.connectors._core import Settings, log
from kvrouterd_client.connectors._core_namespace import Namespace, adapter_digest
from kvrouterd_client.connectors._pools import Pools
from kvrouterd_client.connectors.sglang._reporter import engine_facts, leads_its_rank, watch_load


class Fleet:
    """A rank's pools, under the name of the weights that the engine has now. Thread-safe."""

    def __init__(self, settings: Settings, shard: tuple[int, int], **placement: object) -> None:
        model, spec = get_model(), get_spec()
        facts = {
            "dtype": model.dtype,
            "kv_dtype": model.kv_cache_dtype,
            "attention": get_exec().kernel.attention_backend,
            "quantization": model.quantization,
            "kv_scales": model.quantization_param_path,
            "overrides": model.json_model_override_args.strip("{ }"),
            "dummy_weights": model.load_format == "dummy",
            "speculation": spec.speculative_algorithm,
            "draft": spec.speculative_draft_model_path,
            "adapters": _adapters_at_start(),
            **placement,
        }
        namespace = Namespace.of(settings, model.model_path, model.revision).with_format(
            engine=f"sglang-{sglang.__version__}", **{name: fact for name, fact in facts.items() if fact}
        )
        self._pools = Pools(settings, namespace, shard)
        self._lock = threading.Lock()
        self._version, self._reloads = _weights()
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
        # SGLang tells no cache of new weights, so look before each use.
        with self._lock:
            version, reloads = _weights()
            if (version, reloads) != (self._version, self._reloads):
                named = version if version != self._version else None
                self._pools.rename(self._pools.namespace.after_update(named))
                self._version, self._reloads = version, reloads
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


def _adapters_at_start() -> str:
    """Their keys cover only name and path. An adapter that is loaded later gets a random id in its keys."""
    digests = []
    for adapter in get_lora().lora_paths or ():
        if not (digest := adapter_digest(adapter.lora_path)):
            log.warning(
                "kvrouterd cannot identify the LoRA adapter %s: no pages are shared", adapter.lora_name
            )
        digests.append(f"{adapter.lora_id}={digest or secrets.token_hex(16)}")
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()[:32] if digests else ""


def _weights() -> tuple[str, int]:
    reloads = sum("model_path" in fields for _, fields in get_context().overrides_log())
    return get_serving().weight_version, reloads


def trailing_pages(transfer: Any) -> int | None:
    return max(1, len(transfer.keys or ())) if transfer.hit_policy == "trailing_pages" else None


def domain_of(pool_name: str) -> str:
    return "draft" if pool_name.startswith("draft") else "target"
