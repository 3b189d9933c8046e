"""Prefill and decode with HiSparse, whose decoder keeps the main KV on the host and the indexer's on the GPU.

The decoder has a cache group for each, and a prefill engine has one for both. So both engines register a
cache for each of the two roles, and name it by the role.
"""

from collections.abc import Mapping
from typing import Any

_ROLES = {"sparse", "indexer"}


def is_decoder(cache_config: Any) -> bool:
    return any(group.host_resident for group in cache_config.kv_cache_groups)


def check(config: Any, cache_config: Any, version: str) -> None:
    """For a decoder, or an engine with the option 'hisparse'."""
    if tuple(map(int, version.split(".")[:2])) < (0, 35):
        raise ValueError(f"kvrouterd's connector needs vLLM 0.35 for HiSparse, and this is {version}")
    if config.parallel_config.pipeline_parallel_size > 1:
        raise ValueError("kvrouterd's 'hisparse' needs --pipeline-parallel-size 1, as the decoder does")
    specs = [spec for group in cache_config.transfer_groups for spec in group.kv_cache_specs.values()]
    if {role_of(spec) for spec in specs} != _ROLES:
        raise ValueError(
            "with HiSparse or the option 'hisparse', kvrouterd needs a model that has only sparse attention "
            "and its indexer: vLLM gives other layers different pages in the two engines"
        )
    if is_decoder(cache_config) and config.kv_transfer_config.is_kv_producer:
        raise ValueError(
            'beside HiSparseConnector, kvrouterd\'s connector needs "kv_role": "kv_consumer": '
            "HiSparse writes its host pool some steps after the forward, too late for a save"
        )


def role_of(spec: Any) -> str:
    return str(getattr(spec, "cache_role", None) or "")


def split_by_role(specs: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = {}
    for name, spec in specs.items():
        parts.setdefault(role_of(spec), {})[name] = spec
    return parts


def ranks_per_pool(config: Any, cache_config: Any, group: Any) -> int:
    """A machine's ranks may share one host pool. Only the first writes it, or two copies could mix."""
    is_shared = group.host_resident and cache_config.hisparse_shared_host_pool
    return int(config.parallel_config.local_world_size) if is_shared else 1
