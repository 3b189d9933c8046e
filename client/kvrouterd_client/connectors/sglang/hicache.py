"""A HiCache storage backend. Pages move between SGLang's host pools and the node, with no staging."""

import json
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransferResult
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.observability.metrics_collector import StorageMetrics
from sglang.srt.runtime_context import get_device

from kvrouterd_client import Result, Transfer
from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_keys import from_hex
from kvrouterd_client.connectors._pools import Need, Pool, in_common
from kvrouterd_client.connectors.sglang._engine import Fleet, domain_of, trailing_pages
from kvrouterd_client.connectors.sglang._hints import hint_in, hint_of
from kvrouterd_client.connectors.sglang._hooks import watch_arrivals
from kvrouterd_client.connectors.sglang._host import host_pages, page_span

__all__ = ["KvrouterdStorage"]

_KV = "kv"
_ENGINE_OPTIONS = ("backend_name", "module_path", "class_name", "interface_v1")
_MAX_SAMPLES = 1024


class KvrouterdStorage(HiCacheStorage):
    """SGLang calls it from background threads, and recomputes whatever it does not deliver."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _: Any = None) -> None:
        config, options = storage_config, storage_config.extra_config or {}
        if not options.get("interface_v1"):
            raise ValueError('kvrouterd needs "interface_v1": 1 in --hicache-storage-backend-extra-config')
        if config.dcp_size > 1:
            raise ValueError("kvrouterd does not support decode context parallelism: --dcp-size")
        if get_device().device == "npu":
            raise ValueError("kvrouterd does not support the KV layouts of --device npu")
        self._is_replicated = bool(getattr(config, "is_rank_replicated", config.is_mla_model))
        self._fleet = Fleet(
            Settings.parse(options, ignore=_ENGINE_OPTIONS),
            (config.tp_rank, config.tp_size),
            stage=config.pp_size > 1 and f"{config.pp_rank}/{config.pp_size}",
            context=config.attn_cp_size > 1 and f"{config.attn_cp_rank}/{config.attn_cp_size}",
        )
        self._stop_watching = watch_arrivals(_adopt_hint)
        self.registered_pools: dict[str, Any] = {}
        # Pools that only count slots for others.
        self._without_bytes: list[str] = []
        # Pages and GB/s of recent transfers, until SGLang's metrics take them.
        self._samples: dict[str, deque[tuple[int, float]]] = {
            operation: deque(maxlen=_MAX_SAMPLES) for operation in ("load", "store")
        }

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.mem_pool_host = mem_pool_host
        self.register_mem_host_pool_v2(mem_pool_host, _KV)
        self._fleet.start_reporting(page_span(mem_pool_host))

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        name = str(host_pool_name)
        if hasattr(host_pool, "shard_size"):
            raise ValueError("kvrouterd does not support --enable-kv-cache-sharding")
        self.registered_pools[name] = host_pool
        if not (segments := host_pages(host_pool)):
            self._without_bytes.append(name)
            return
        # Beside a replicated MLA cache, each rank still has Mamba states and draft heads of its own.
        is_divided = name == "mamba" or isinstance(host_pool, MHATokenToKVPoolHost)
        kv_format = {
            "host_layout": host_pool.layout,
            "stored_as": host_pool.dtype,
            "tag": getattr(host_pool, "storage_format_tag", None),
        }
        pool = Pool(
            dict(enumerate(segments)),
            page_span(host_pool),
            replicated=self._is_replicated and not is_divided,
            domain=domain_of(name),
            kv_format=kv_format,
        )
        self._fleet.pools.add(name, pool)

    def consumes_kv_hints(self) -> bool:
        return True

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        pools, hashes = self._fleet.pools, from_hex(keys)
        needs = [Need(_KV, hashes)]
        needs += [Need(str(each.name), hashes, trailing_pages(each)) for each in pool_transfers or ()]
        needs = [need for need in needs if need.pool not in self._without_bytes]
        usable = pools.usable(needs, _hint(extra_info))
        hits = {need.pool: max(lengths, default=0) for need, lengths in zip(needs, usable, strict=True)}
        restorable = in_common([range(1, len(keys) + 1), *usable])
        return PoolTransferResult(max(restorable, default=0), hits, restorable)

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move("load", [(_KV, keys, host_indices, _hint(extra_info))])[_KV]

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._move("store", [(_KV, keys, host_indices, None)])[_KV]

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        hint = _hint(extra_info)
        return self._move(
            "load", [(t.name, t.keys, t.host_indices, None if trailing_pages(t) else hint) for t in transfers]
        )

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move("store", [(t.name, t.keys, t.host_indices, None) for t in transfers])

    def get_stats(self) -> Any:
        loads, stores = (
            [samples.popleft() for _ in range(len(samples))] for samples in self._samples.values()
        )
        return StorageMetrics(
            prefetch_pgs=[pages for pages, _ in loads],
            backup_pgs=[pages for pages, _ in stores],
            prefetch_bandwidth=[speed for _, speed in loads],
            backup_bandwidth=[speed for _, speed in stores],
        )

    def close(self) -> None:
        self._stop_watching()
        self._fleet.close()

    def get(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("kvrouterd has only the zero-copy interfaces")

    set = batch_get = batch_set = get

    def _move(self, operation: str, runs: list[tuple[Any, Any, Any, str | None]]) -> dict[str, list[bool]]:
        """Each run is a pool's name, keys, host indices and a hint. They move side by side."""
        pools, started_s = self._fleet.pools, time.monotonic()
        transfers: list[Transfer[Result] | None] = []
        try:
            for name, keys, indices, hint in runs:
                if not keys or name in self._without_bytes:
                    transfers.append(None)
                    continue
                span = pools.by_name[str(name)].page_tokens
                run = str(name), from_hex(keys), indices[::span] // span
                transfers.append(pools.load(*run, hint=hint) if operation == "load" else pools.store(*run))
        finally:
            # Also after misuse: on return SGLang reuses the slots.
            done = [pools.record(operation, each.result()) if each else 0 for each in transfers]
        moved: dict[str, list[bool]] = {}
        for (name, keys, *_), pages in zip(runs, done, strict=True):
            if pages:
                size_bytes = pages * sum(each.shape[1] for each in pools.by_name[str(name)].layers.values())
                self._samples[operation].append((pages, size_bytes / 1e9 / (time.monotonic() - started_s)))
            has_no_bytes = name in self._without_bytes
            moved.setdefault(name, []).extend(has_no_bytes or page < pages for page in range(len(keys or ())))
        return moved


def _adopt_hint(request: Any) -> None:
    """HiCache passes on only `kv_hints`, which SGLang has from 1.0 and its OpenAI routes never set."""
    if hasattr(request, "kv_hints") and not request.kv_hints and (hint := hint_of(request)):
        from sglang.srt.managers.kv_hints import decode_kv_hints_envelope

        # The parameter may be meant for another cache.
        with suppress(ValueError, RecursionError):
            request.kv_hints = decode_kv_hints_envelope(json.loads(hint))


def _hint(extra_info: Any) -> str | None:
    return hint_in(extra_info and extra_info.extra_info)
