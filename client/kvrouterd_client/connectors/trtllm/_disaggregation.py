"""Puts kvrouterd's transceiver in place of the engine's. The engine has no setting that names one."""

from collections.abc import Callable
from typing import Any

from tensorrt_llm._torch.pyexecutor.connectors.kv_cache_connector import KvCacheConnectorWorker

from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors.trtllm._arguments import shared_draft
from kvrouterd_client.connectors.trtllm._request_state import has_draft_history


def check_role(llm_args: Any, role: str, namespace: Namespace, reuses_prefixes: bool) -> None:
    cache = llm_args.kv_cache_config
    needs = {
        "a TensorRT-LLM whose connectors have capacity_only": hasattr(
            KvCacheConnectorWorker, "capacity_only"
        ),
        "cache_transceiver_config.backend": getattr(llm_args.cache_transceiver_config, "backend", None),
        "kv_cache_config.use_kv_cache_manager_v2": getattr(cache, "use_kv_cache_manager_v2", None) is True,
        # A server with an unknown revision would match no other.
        "the `revision` option, as the weights cannot be identified": "@random-" not in namespace.model,
        "a speculative_model whose weights can be identified": "draft=random-" not in namespace.kv_format,
        # The engine keeps the layout's addresses valid by itself only for a connector that moves prefixes.
        "kv_cache_config.host_cache_size set to 0": reuses_prefixes
        or getattr(cache, "host_cache_size", 0) == 0,
        "no kv_cache_config.disk_cache_size": not getattr(cache, "disk_cache_size", None),
        "no enable_kv_pool_rebalance": not any(
            getattr(each, "enable_kv_pool_rebalance", False) for each in (llm_args, cache)
        ),
    }
    for need, is_met in needs.items():
        if not is_met:
            raise ValueError(f"the kvrouterd role {role!r} needs {need}")


def install_transceiver(
    llm_args: Any, role: str, settings: Settings, namespace: Namespace, shard: tuple[int, int]
) -> Callable[[], None]:
    """The engine builds its transceivers after its connector. Returns a function that undoes this."""
    # Imported here, so that an engine without these modules can still reuse prefixes.
    from tensorrt_llm._torch.pyexecutor import _util

    from kvrouterd_client.connectors.trtllm._transceiver import Transceiver

    def create_kv_cache_transceiver(
        mapping: Any,
        dist: Any,
        kv_cache_manager: Any,
        attention_type: Any,
        cache_transceiver_config: Any,
        mamba_cache_manager: Any = None,
    ) -> Transceiver:
        if mamba_cache_manager is not None:
            raise ValueError(f"the kvrouterd role {role!r} does not support a model with recurrent state")
        config = llm_args.speculative_config
        is_in_cache = has_draft_history(kv_cache_manager) or shared_draft(config)
        if getattr(config, "speculative_model", None) and not is_in_cache:
            raise ValueError(
                f"the kvrouterd role {role!r} needs a speculative_config whose draft is in the target's cache"
            )
        return Transceiver(
            manager=kv_cache_manager,
            settings=settings,
            namespace=namespace,
            shard=shard,
            all_gather=dist.tp_allgather if shard[1] > 1 else lambda value: [value],
            dp_rank=mapping.tp_rank if llm_args.enable_attention_dp else 0,
            timeout_ms=cache_transceiver_config.kv_transfer_timeout_ms,
        )

    original, _util.create_kv_cache_transceiver = (
        _util.create_kv_cache_transceiver,
        create_kv_cache_transceiver,
    )

    def undo() -> None:
        if _util.create_kv_cache_transceiver is create_kv_cache_transceiver:
            _util.create_kv_cache_transceiver = original

    return undo
