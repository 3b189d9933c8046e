"""An engine's KV as named pools, each with slots of its own, as SGLang and TensorRT-LLM keep it.

The engine says with each request which pages of a pool it needs, so every pool is registered whole.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvrouterd_client import Cache, Group, Load, Result, Status, Store
from kvrouterd_client.connectors._core import Settings, Statistics, log
from kvrouterd_client.connectors._core_namespace import Namespace

# The client's limit for one request. A longer prompt can reuse this much.
_MAX_LOOKUP_PAGES = 1 << 18
# After waiting in vain for a daemon, the engine goes without it for this long.
_PAUSE_S = 5.0
# A promise can be repeated for this long. Its claims last longer, so that they cover the load as well.
_PROMISE_S, _HOLD_S = 5.0, 60.0
_LOG_INTERVAL_S = 60.0


class Pool(NamedTuple):
    layers: Mapping[int, Any]
    page_tokens: int
    replicated: bool = False
    domain: str = "target"
    kv_format: Mapping[str, object] = {}


class Need(NamedTuple):
    """What a prefix takes from a pool: all of its pages, or only the last `trailing_pages`."""

    pool: str
    hashes: Sequence[bytes]
    trailing_pages: int | None = None

    def first_page(self, pages: int) -> int:
        return 0 if self.trailing_pages is None else max(0, pages - self.trailing_pages)


class Pools:
    """One rank's connection and registrations."""

    def __init__(self, settings: Settings, namespace: Namespace, shard: tuple[int, int]) -> None:
        self.settings, self.shard, self.statistics = settings, shard, Statistics()
        self.client = settings.connect()
        self.namespace = namespace
        self.by_name: dict[str, Pool] = {}
        self._caches: dict[tuple[Namespace, str, int], Cache] = {}
        self._resume_s = {"lookup": 0.0, "store": 0.0}
        self._logged_s = time.monotonic()

    def add(self, name: str, pool: Pool) -> None:
        self.by_name[name] = pool
        self._caches = {key: cache for key, cache in self._caches.items() if key[1] != name}
        self.cache(name)

    def rename(self, namespace: Namespace) -> None:
        self.namespace, self._caches = namespace, {}

    def cache(self, name: str, rank: int | None = None) -> Cache:
        """Another rank's cache is this rank's tensors under its name, so it is only good for claims."""
        pool, namespace = self.by_name[name], self.namespace
        rank = self.shard[0] if rank is None else rank
        if not (cache := self._caches.get((namespace, name, rank))):
            cache = self._caches[namespace, name, rank] = namespace.with_format(
                pool=name, **pool.kv_format
            ).register(
                self.client,
                shard=(rank, self.shard[1]),
                page_tokens=pool.page_tokens,
                groups=[Group(pool.layers, replicated=pool.replicated)],
                domain=pool.domain,
            )
        return cache

    def usable(self, needs: Sequence[Need], hint: str | None = None) -> list[list[int]]:
        """For each need, the prefix lengths that it allows, in pages and ascending."""
        if self._is_paused("lookup"):
            return [[] for _ in needs]
        started_s, timeout_s = time.monotonic(), self.settings.lookup_timeout
        lookups = [
            # A hint names every page of a prefix, which a trailing pool seldom has.
            self.cache(need.pool).start_lookup(
                need.hashes[:_MAX_LOOKUP_PAGES], timeout_s, hint=None if need.trailing_pages else hint
            )
            for need in needs
        ]
        results = [lookup.result() for lookup in lookups]
        for result in results:
            self.record("lookup", result)
        unanswered = any(result.status in (Status.TIMEOUT, Status.UNAVAILABLE) for result in results)
        if unanswered and time.monotonic() - started_s > timeout_s / 2:
            self._resume_s["lookup"] = time.monotonic() + _PAUSE_S
        return [_lengths(need, result.present) for need, result in zip(needs, results, strict=True)]

    def load(
        self, name: str, hashes: Sequence[bytes], slots: Any, layerwise: bool = False, hint: str | None = None
    ) -> Load:
        timeout_s, keep = self.settings.load_timeout, self.settings.keep
        return self.cache(name).load(hashes, [slots], timeout_s, keep, layerwise, hint=hint)

    def store(self, name: str, hashes: Sequence[bytes], slots: Any) -> Store | None:
        """None if the store is skipped."""
        if self.client.backpressure:
            self.statistics.count("store_skipped")
            return None
        if self._is_paused("store"):
            return None
        return self.cache(name).store(hashes, [slots], self.settings.store_timeout)

    def record(self, operation: str, result: Result) -> int:
        """Counts an ended operation, and returns its pages."""
        self.statistics.record(operation, result)
        self.heed(operation, result)
        return result.pages

    def heed(self, operation: str, result: Result) -> None:
        """`record`, for a result that has been counted."""
        now_s = time.monotonic()
        if operation == "store" and result.status == Status.TIMEOUT:
            self._resume_s["store"] = now_s + _PAUSE_S
        if now_s - self._logged_s > _LOG_INTERVAL_S:
            self._logged_s = now_s
            log.info("kvrouterd so far: %s", self.statistics.totals())

    def _is_paused(self, operation: str) -> bool:
        if is_paused := time.monotonic() < self._resume_s[operation]:
            self.statistics.count(f"{operation}_paused")
        return is_paused


def in_common(lengths: Iterable[Iterable[int]]) -> list[int]:
    return sorted(set.intersection(*map(set, lengths)))


def _lengths(need: Need, present: Sequence[bool]) -> list[int]:
    lengths, run_start = [], 0
    for pages, is_present in enumerate(present, 1):
        if not is_present:
            run_start = pages
        elif run_start <= need.first_page(pages):
            lengths.append(pages)
    return lengths


class Promise:
    """Claims a prefix on this node, for an engine that cannot recompute what it was promised. It blocks.

    `prefixes` has the lengths whose pages are all held. `ranks` are the shards to claim, by default this
    rank's. Of the pools in `split` it claims only the share that this rank takes in a split load.
    """

    def __init__(
        self,
        pools: Pools,
        needs: Sequence[Need],
        pages: int,
        *,
        ranks: Sequence[int | None] = (None,),
        split: Iterable[str] = (),
        hint: str | None = None,
    ) -> None:
        self._asked = _asked(pools, needs, pages)
        timeout_s, (rank, count), split = pools.settings.load_timeout, pools.shard, set(split)
        share = -(-pages // count)
        self._claims = []
        for need in needs:
            span = range(need.first_page(pages), pages)
            if need.pool in split:
                span = span[rank * share :][:share]
            for each in ranks if span else ():
                claim = pools.cache(need.pool, each).claim(
                    need.hashes[span.start : span.stop],
                    timeout_s,
                    hold=_HOLD_S,
                    hint=None if need.trailing_pages else hint,
                )
                self._claims.append((span, claim))
        reached = [(span, pools.record("claim", claim.result())) for span, claim in self._claims]
        held = min((span[done] for span, done in reached if done < len(span)), default=pages)
        if any(need.trailing_pages for need in needs):
            # A shorter prefix has other trailing pages.
            self.prefixes = [pages] if held == pages else []
        else:
            self.prefixes = list(range(1, held + 1))
        self._until_s = time.monotonic() + _PROMISE_S

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() > self._until_s

    def answers(self, pools: Pools, needs: Sequence[Need], pages: int) -> bool:
        return not self.has_lapsed and self._asked == _asked(pools, needs, pages)

    def release(self) -> None:
        for _, claim in self._claims:
            claim.release()


def _asked(pools: Pools, needs: Sequence[Need], pages: int) -> object:
    # A hash names its whole prefix, so the two ends name the run.
    return pools.namespace, [(need.pool, need.hashes[0], need.hashes[pages - 1]) for need in needs]
