"""What the running SGLang says about its weights and its KV."""

import threading
from typing import Any

import sglang
from sglang.srt.runtime_context import get_context, get_exec, get_model, get_serving, get_spec

from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors._pools import Pools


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
            **placement,
        }
        namespace = Namespace.of(settings, model.model_path, model.revision).with_format(
            engine=f"sglang-{sglang.__version__}", **{name: fact for name, fact in facts.items() if fact}
        )
        self._pools = Pools(settings, namespace, shard)
        self._lock = threading.Lock()
        self._version, self._reloads = _weights()

    @property
    def pools(self) -> Pools:
        # SGLang tells no cache of new weights, so look before each use.
        with self._lock:
            version, reloads = _weights()
            if (version, reloads) != (self._version, self._reloads):
                named = version if version != self._version else None
                self._pools.rename(self._pools.namespace.after_update(named))
                self._version, self._reloads = version, reloads
        return self._pools


def _weights() -> tuple[str, int]:
    reloads = sum("model_path" in fields for _, fields in get_context().overrides_log())
    return get_serving().weight_version, reloads


def trailing_pages(transfer: Any) -> int | None:
    return max(1, len(transfer.keys or ())) if transfer.hit_policy == "trailing_pages" else None


def domain_of(pool_name: str) -> str:
    return "draft" if pool_name.startswith("draft") else "target"
