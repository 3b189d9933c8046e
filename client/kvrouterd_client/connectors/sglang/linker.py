"""A UnifiedCacheLinker. Pages move between SGLang's device pools and the node, with no host tier."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import get_device_module

from kvrouterd_client import Load
from kvrouterd_client.connectors._core import Settings, log
from kvrouterd_client.connectors._core_keys import from_hex
from kvrouterd_client.connectors._pools import Need, Promise, in_common
from kvrouterd_client.connectors.sglang._device import as_pool, device_pools, slots_of
from kvrouterd_client.connectors.sglang._engine import Fleet, trailing_pages
from kvrouterd_client.connectors.sglang._hints import hint_of
from kvrouterd_client.connectors.sglang._hooks import watch_arrivals
from kvrouterd_client.connectors.sglang._traces import Traces
from kvrouterd_client.distributed import SplitLoad

__all__ = ["KvrouterdLinker"]

_READ_THREADS = 4
_MAX_HINTS = 1024


class _Layers:
    """The `layer_done_counter`: the forward waits here before it reads a layer."""

    def __init__(self) -> None:
        # By batch: each load, with its pages and its last layer.
        self.loads: dict[int, list[tuple[Load | SplitLoad, int, int]]] = {}
        self.consumer_index = -1

    def set_consumer(self, index: int) -> None:
        self.consumer_index = index

    def wait_until(self, threshold: int) -> None:
        for load, _, last_layer in self.loads.get(self.consumer_index, ()):
            load.wait_layer(min(threshold, last_layer))


class KvrouterdLinker(UnifiedCacheLinker):
    """SGLang recomputes a load that `load` refuses, and aborts the request of one that fails later.

    So `load` copies the pages before it returns. With the `layerwise` option it only queues the copy, and
    `lookup` claims what it promises.

    Ranks must queue the same work, so no method's return value depends on this rank's node alone, except
    those that SGLang reduces across ranks.
    """

    supports_peer_hint = True

    def __init__(
        self, server_args: Any, params: Any, *, components: Any, extra_config: Any, forward_stream: Any = None
    ) -> None:
        refused = {
            "--pp-size": params.pp_size,
            "--attn-cp-size": params.attn_cp_size,
            "--dcp-size": get_parallel().attn_dcp_size,
        }
        for flag, size in refused.items():
            if size > 1:
                raise ValueError(f"the kvrouterd linker does not support {flag} above 1")
        settings, split = Settings.parse(extra_config, ["split_load"]), extra_config.get("split_load", False)
        if not isinstance(split, bool):
            raise ValueError(f"the kvrouterd option 'split_load' must be true or false, not {split!r}")
        self.forward_stream, self.layer_done_counter = forward_stream, _Layers()
        self._group = device_pools(params, components)
        self.pools = self._group.entry_map
        self._ranks = params.attn_tp_cache_group or params.tp_cache_group
        shard = (self._ranks.rank(), self._ranks.size()) if self._ranks else (0, 1)
        self._fleet = Fleet(settings, shard, linker=True)
        for name, entry in self.pools.items():
            self._fleet.pools.add(str(name), as_pool(entry, self._group.rank_replicated))
        self._split = {
            str(name)
            for name, entry in self.pools.items()
            if entry.indices_from_pool == "kv" and self._fleet.pools.by_name[str(name)].replicated
        }
        if split and not self._split:
            raise ValueError(
                "the kvrouterd option 'split_load' needs KV that every rank holds, such as MLA's"
            )
        if not split or shard[1] == 1:
            self._split = set()
        # From 1.0, the states are in the KV pool, which SGLang gives the counter itself.
        if "mamba" in self.pools and hasattr(params.req_to_token_pool, "register_layer_transfer_counter"):
            params.req_to_token_pool.register_layer_transfer_counter(self.layer_done_counter)
        self._is_layerwise = settings.layerwise
        self._promises: dict[str, Promise] = {}
        self._queued: dict[str, tuple[list[Any], Promise | None]] = {}
        self._kept: dict[int, list[Promise]] = {}
        self._batches = itertools.count()
        self._offloads: deque[Future[bool]] = deque()
        self._reads: list[Future[Any]] = []
        # By request id, and by the first key of a prefetch.
        self._hints: OrderedDict[str, str] = OrderedDict()
        self._writer = ThreadPoolExecutor(1, "kvrouterd-offload")
        self._readers = ThreadPoolExecutor(_READ_THREADS, "kvrouterd-prefetch")
        self._traces = Traces()
        self._stop_watching = watch_arrivals(self._on_arrival)
        self._fleet.start_reporting(params.page_size)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        with self._traces.of(rid):
            return self._look_up(rid, transfers)

    def _look_up(self, rid: str, transfers: list[Any]) -> list[int]:
        hint = self._hints.get(rid)
        if getattr(self, "load_mode", None) == "prefetch":
            return self._find(transfers, self._prepare_prefetch(rid, transfers, hint))
        if not self._is_layerwise:
            return self._find(transfers, hint)
        # A waiting request is looked up at every step. Asking the node each time notices its death.
        pools, needs = self._fleet.pools, self._needs(transfers)
        pages = self._agreed(max(in_common(pools.usable(needs, hint)), default=0))
        promise = earlier = self._promises.pop(rid, None)
        if not pages:
            promise = None
        elif not (promise and promise.answers(pools, needs, pages)):
            promise = Promise(pools, needs, pages, split=self._split, hint=hint)
        if earlier and earlier is not promise:
            earlier.release()
        if not promise:
            return []
        self._promises[rid] = promise
        longest = self._agreed(max(promise.prefixes, default=0))
        return [length for length in promise.prefixes if length <= longest]

    def load(self, rid: str, transfers: list[Any]) -> bool:
        if not (runs := self._group.resolve_transfers(transfers, allow_partial=True, allow_missing_kv=True)):
            return False
        self.cancel_queued_load(rid)
        if self._is_layerwise:
            self._queued[rid] = runs, self._promises.pop(rid, None)
            return True
        with self._traces.of(rid):
            if not self._copy_now(runs, self._hints.pop(rid, None)):
                return False
        # SGLang holds the request as loading until its batch starts, or until it is cancelled.
        self._queued[rid] = [], None
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        runs, promise = self._queued.pop(rid, (None, None))
        if promise:
            promise.release()
        return runs is not None

    def start_layer_wise_loading(self) -> int:
        if not self._is_layerwise:
            self._queued.clear()
        if not self._queued:
            return -1
        queued, self._queued, index = self._queued, {}, next(self._batches)
        self._kept[index] = [promise for _, promise in queued.values() if promise]
        runs = [(rid, self._run(run)) for rid, (each, _) in queued.items() for run in each]
        pools = self._fleet.pools
        # The client orders its copies after the current stream, and the forward may still use freed slots.
        with get_device_module().stream(self.forward_stream):
            loads = []
            for rid, (name, hashes, slots) in runs:
                with self._traces.of(rid):
                    load = self._start_load(name, hashes, slots)
                loads.append((load, len(hashes), max(pools.by_name[name].layers)))
            self.layer_done_counter.loads[index] = loads
        return index

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        loads, pools = self.layer_done_counter.loads.pop(counter_index, ()), self._fleet.pools
        landed = [pools.record("load", load.result()) == pages for load, pages, _ in loads]
        for promise in self._kept.pop(counter_index, ()):
            promise.release()
        return all(landed)

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        if not (runs := self._group.resolve_transfers(transfers, allow_partial=True)):
            return False
        self._offloads.append(self._writer.submit(self._store, runs, self._ready()))
        return True

    def num_completed_offloads(self) -> int:
        # This runs at every step, and SGLang does not say when a request that was looked up is dropped.
        for rid in [rid for rid, promise in self._promises.items() if promise.has_lapsed]:
            self._promises.pop(rid).release()
        return sum(1 for _ in itertools.takewhile(Future.done, self._offloads))

    def pop_completed_offload(self) -> bool:
        offload = self._offloads.popleft()
        if error := offload.exception():
            log.error("a kvrouterd offload failed", exc_info=error)
        return not error and offload.result()

    def submit_lookup(
        self, rid: str, transfers: list[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        """For the `prefetch` load mode, where a failed read is recomputed and nothing need be claimed."""
        hint = self._prepare_prefetch(rid, transfers, self._hints.pop(rid, peer_hint))
        with self._traces.of(rid):
            return self._read(self._find, transfers, hint)

    def prefetch(self, transfers: list[Any]) -> Future[bool]:
        runs = self._group.resolve_transfers(transfers, allow_partial=True, allow_missing_kv=True)
        key = transfers[0].keys[0]
        with self._traces.of(key):
            return self._read(self._fetch, runs, self._ready(), self._hints.pop(key, None))

    def reset(self) -> None:
        for rid in list(self._queued):
            self.cancel_queued_load(rid)
        for index in list(self._kept):
            self.finish_layer_wise_loading(index)
        while self._promises:
            self._promises.popitem()[1].release()
        wait([*self._offloads, *(read for read in self._reads if not read.cancelled())])
        self._offloads.clear()
        self.layer_done_counter.set_consumer(-1)

    def close(self) -> None:
        self.reset()
        self._stop_watching()
        self._writer.shutdown()
        self._readers.shutdown()
        self._fleet.close()

    def _on_arrival(self, request: Any) -> None:
        self._keep_hint(request.rid, hint_of(request))
        self._traces.note(request)

    def _keep_hint(self, key: str, hint: str | None) -> None:
        self._hints.pop(key, None)
        if hint is not None:
            self._hints[key] = hint
        if len(self._hints) > _MAX_HINTS:
            self._hints.popitem(last=False)

    def _prepare_prefetch(self, rid: str, transfers: list[Any], hint: str | None) -> str | None:
        # The read that follows the lookup has no request id.
        self._keep_hint(transfers[0].keys[0], hint)
        self._traces.alias(transfers[0].keys[0], rid)
        return hint

    def _copy_now(self, runs: list[Any], hint: str | None) -> bool:
        """True if every rank has all of its pages. Either way, nothing writes the slots any longer."""
        pools = self._fleet.pools
        hinted = [(self._run(run), None if trailing_pages(run) else hint) for run in runs]
        # The client orders its copies after the current stream, and the forward may still use freed slots.
        with get_device_module().stream(self.forward_stream):
            loads = [(self._start_load(*run, hint), len(run[1])) for run, hint in hinted]
            landed = [pools.record("load", load.result()) == pages for load, pages in loads]
        return bool(self._least(all(landed)))

    def _needs(self, transfers: list[Any]) -> list[Need]:
        hashes = from_hex(next(transfer.keys for transfer in transfers if transfer.name == "kv"))
        runs = self._group.resolve_transfers(transfers)
        return [Need(str(run.name), hashes, trailing_pages(run)) for run in runs]

    def _find(self, transfers: list[Any], hint: str | None = None) -> list[int]:
        return in_common(self._fleet.pools.usable(self._needs(transfers), hint))

    def _agreed(self, pages: int) -> int:
        """Shares of a split load depend on the prefix, so the ranks choose it together."""
        return self._least(pages) if self._split else pages

    def _least(self, number: int) -> int:
        if self._fleet.pools.shard[1] == 1:
            return number
        least = torch.tensor(int(number))
        dist.all_reduce(least, dist.ReduceOp.MIN, self._ranks)
        return int(least)

    def _run(self, run: Any) -> tuple[str, list[bytes], list[int]]:
        # `resolve_transfers` puts a pool's own device indices in `host_indices`.
        return str(run.name), from_hex(run.keys), slots_of(self.pools[run.name], run.host_indices)

    def _start_load(
        self, name: str, hashes: list[bytes], slots: list[int], hint: str | None = None
    ) -> Load | SplitLoad:
        pools = self._fleet.pools
        if name not in self._split:
            return pools.load(name, hashes, slots, layerwise=self._is_layerwise, hint=hint)
        return SplitLoad(
            pools.cache(name),
            hashes,
            [slots],
            group=get_parallel().attn_tp_group.device_group,
            timeout=pools.settings.load_timeout,
            keep=pools.settings.keep,
        )

    def _ready(self) -> Sequence[Any]:
        """What to wait for before another thread reads the indices or touches the pages."""
        if hasattr(self, "record_transfer_ready"):
            return [self.record_transfer_ready()]
        return list(self.record_offload_ready())

    def _read(self, function: Any, *arguments: Any) -> Future[Any]:
        self._reads = [read for read in self._reads if not read.done()]
        # The context holds the request's trace.
        self._reads.append(self._readers.submit(copy_context().run, function, *arguments))
        return self._reads[-1]

    def _store(self, runs: list[Any], ready: Sequence[Any]) -> bool:
        for event in ready:
            event.synchronize()
        pools = self._fleet.pools
        own = [
            self._run(run) for run in runs if not (pools.shard[0] and pools.by_name[str(run.name)].replicated)
        ]
        stores = [(pools.store(*run), len(run[1])) for run in own]
        held = [bool(store and pools.record("store", store.result()) == pages) for store, pages in stores]
        return all(held)

    def _fetch(self, runs: list[Any], ready: Sequence[Any], hint: str | None) -> bool:
        for event in ready:
            event.synchronize()
        pools, hinted = (
            self._fleet.pools,
            [(self._run(run), None if trailing_pages(run) else hint) for run in runs],
        )
        loads = [(pools.load(*run, hint=hint), len(run[1])) for run, hint in hinted]
        landed = [pools.record("load", load.result()) == pages for load, pages in loads]
        return all(landed)
