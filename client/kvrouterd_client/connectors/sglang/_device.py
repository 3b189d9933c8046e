"""SGLang's device pools, as the linker sees them and as the client does."""

from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import (
    DevicePoolEntry,
    DevicePoolGroup,
    resolve_hybrid_device_pool_group,
)
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from kvrouterd_client.connectors._pools import Pool
from kvrouterd_client.connectors.sglang._engine import domain_of


def device_pools(params: Any, components: Any) -> Any:
    """SGLang describes its sparse and state-space pools to a linker, but not the plain ones."""
    kvcache, page_size = params.token_to_kv_pool_allocator.get_kvcache(), params.page_size
    has_states = any(component.name == "MAMBA" for component in components)
    if has_states or type(kvcache) not in (MHATokenToKVPool, MLATokenToKVPool, SWAKVPool):
        return resolve_hybrid_device_pool_group(
            kvcache=kvcache, page_size=page_size, params=params, components=components
        )
    if params.mtp_draft_device_pools or params.sidecar_draft_device_pools:
        raise ValueError(
            "the kvrouterd linker cannot restore the draft KV of this --speculative-algorithm: "
            "use the HiCache backend"
        )
    if type(kvcache) is not SWAKVPool:
        layers = {layer: layer for layer in range(kvcache.layer_num)}
        entry = _plain_entry(PoolName.KV, kvcache, layers, page_size)
        is_mla = type(kvcache) is MLATokenToKVPool
        return DevicePoolGroup([entry], len(layers), page_size, rank_replicated=is_mla)
    entries = []
    for name, pool in ((PoolName.KV, kvcache.full_kv_pool), (PoolName.SWA, kvcache.swa_kv_pool)):
        layers = {
            layer - kvcache.start_layer: index
            for layer, (index, has_window) in kvcache.layers_mapping.items()
            if has_window == (name == PoolName.SWA)
        }
        entries.append(_plain_entry(name, pool, layers, page_size))
    return DevicePoolGroup(entries, len(kvcache.layers_mapping), page_size)


def _plain_entry(name: Any, pool: Any, layers: dict[int, int], page_size: int) -> Any:
    if type(pool) is MLATokenToKVPool:
        components = [pool.kv_buffer]
    elif (
        type(pool) is MHATokenToKVPool
        and pool.kv_cache_layout == "nhd"
        and pool.k_scale_buffer is None
        and pool.native_k_scale_buffer is None
    ):
        components = [pool.k_buffer, pool.v_buffer]
    else:
        raise ValueError(
            "the kvrouterd linker needs token-major KV without block scales, which this --kv-cache-dtype or "
            "--attention-backend does not give: use the HiCache backend"
        )
    return DevicePoolEntry(
        name=name,
        indices_from_pool=name,
        device_pool=pool,
        components=components,
        layer_mapping=layers,
        page_size=page_size,
        rows_are_pages=False,
    )


def as_pool(entry: Any, is_replicated: bool) -> Pool:
    if getattr(entry, "placement", None) or getattr(entry, "dcp_sharded", False):
        raise ValueError("kvrouterd does not support KV that ranks divide by token")
    span, slots = entry._row_span, entry._row_count // entry._row_span
    layers = {}
    for layer, mapped in entry.layer_mapping.items():
        indices = [mapped] if isinstance(mapped, int) else mapped
        buffers = [component[index] for component in entry.components for index in indices]
        layers[layer] = [buffer[: slots * span].unflatten(0, (slots, span)) for buffer in buffers]
    return Pool(
        layers,
        entry.page_size,
        replicated=is_replicated or getattr(entry, "tp_replicated", False),
        domain=domain_of(str(entry.name)),
    )


def slots_of(entry: Any, indices: Any) -> list[int]:
    """It waits for the device, and raises unless the indices are whole pages."""
    return [row // entry._row_span for row in entry.prepare_locations(indices)]
