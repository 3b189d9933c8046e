"""Puts a LoRA adapter's content into its requests' block hashes, which have only its name and path.

vLLM's own prefix cache, its events, the pages and the handoff tickets all follow those hashes.
"""

import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

from kvrouterd_client.connectors._core_namespace import adapter_digest, adapter_stamp

log = logging.getLogger("kvrouterd_client")

# These keep a report within its limit.
_REPORTED_ADAPTERS = 256
_REPORTED_NAME_BYTES = 128


@dataclass
class LoadedAdapter:
    """The weights that the workers hold under one adapter id."""

    path: str
    stamp: object
    digest: str | None
    version: str
    is_stale: bool = False
    is_removed: bool = False

    def is_current(self) -> bool:
        """Workers read an adapter again after evicting it, so once its files differ they may hold either."""
        if not self.is_stale and (stamp := adapter_stamp(self.path)) != self.stamp:
            self.stamp, self.is_stale = stamp, adapter_digest(self.path) != self.digest
            if self.is_stale:
                log.warning("the LoRA adapter in %s has changed: it reuses no KV until reloaded", self.path)
        return not self.is_stale


class Adapters:
    """For the scheduler's thread."""

    def __init__(self, on_change: Callable[[], None], settings: str = "") -> None:
        """`settings` names the engine's options that change what an adapter does."""
        self._on_change = on_change
        self._settings = settings
        self._by_id: dict[int, LoadedAdapter] = {}
        self._by_name: dict[str, LoadedAdapter] = {}
        # A request that outlived these may have left other weights' KV under their hashes, in vLLM's cache.
        self._replaced_digests: set[str | None] = set()

    @property
    def versions(self) -> dict[str, str]:
        return {name: each.version for name, each in self._by_name.items()}

    def watch_loads(self, engine_class: Any) -> None:
        """vLLM tells no connector that it loads an adapter, and a reload may keep the id."""
        add_lora = engine_class.add_lora
        remove_lora = engine_class.remove_lora

        # vLLM decodes the argument by its annotation.
        @wraps(add_lora)
        def add_and_note(engine: Any, lora_request: Any) -> Any:
            held = self._by_id.get(lora_request.lora_int_id)
            if held and not held.is_removed and not lora_request.load_inplace:
                return add_lora(engine, lora_request)
            stamp = adapter_stamp(lora_request.lora_path)
            self._retire(lora_request.lora_int_id)
            result = add_lora(engine, lora_request)
            # Without a stamp, the workers have only now downloaded it.
            self._note(lora_request, stamp or adapter_stamp(lora_request.lora_path))
            return result

        @wraps(remove_lora)
        def remove_and_note(engine: Any, lora_id: int) -> Any:
            self._retire(lora_id)
            result = remove_lora(engine, lora_id)
            if adapter := self._by_id.get(lora_id):
                adapter.is_removed = True
            return result

        engine_class.add_lora = add_and_note
        engine_class.remove_lora = remove_and_note

    def salt(self, request: Any) -> LoadedAdapter | None:
        """Call it before anything has used the request's hashes."""
        if not (lora := request.lora_request):
            return None
        # The offline API names an adapter first in a request, and may have each step reload it.
        adapter = self._by_id.get(lora.lora_int_id)
        if adapter and adapter.path != lora.lora_path:
            # The workers may now hold either adapter under that id.
            self._retire(lora.lora_int_id)
        if not adapter or adapter.is_removed or (lora.load_inplace and not adapter.is_current()):
            self._retire(lora.lora_int_id)
            adapter = self._note(lora, adapter_stamp(lora.lora_path))
        version = adapter.version if adapter.is_current() else secrets.token_hex(16)
        request.cache_salt = f"{version}:{request.cache_salt or ''}"
        # If adapters apply to the image encoder, vLLM caches its output by the adapter's name and path too.
        request.mm_features = [
            item
            if item.mm_hash in (None, item.identifier)
            else replace(item, identifier=f"{version}:{item.identifier}")
            for item in request.mm_features
        ]
        request.block_hashes.clear()
        request.update_block_hashes()
        return adapter

    def _retire(self, adapter_id: int) -> None:
        if adapter := self._by_id.get(adapter_id):
            adapter.is_stale = True

    def _note(self, lora: Any, stamp: object) -> LoadedAdapter:
        digest = adapter_digest(lora.lora_path)
        if adapter_stamp(lora.lora_path) != stamp:
            digest = None
        if (earlier := self._by_id.get(lora.lora_int_id)) and earlier.digest != digest:
            self._replaced_digests.add(earlier.digest)
        if not digest:
            log.warning("kvrouterd cannot identify the LoRA adapter %s: it shares no pages", lora.lora_name)
        is_shared = digest and digest not in self._replaced_digests
        version = f"{digest}{self._settings}" if is_shared else secrets.token_hex(16)
        adapter = self._by_id[lora.lora_int_id] = LoadedAdapter(lora.lora_path, stamp, digest, version)
        self._by_name.pop(lora.lora_name, None)
        if len(lora.lora_name.encode()) <= _REPORTED_NAME_BYTES:
            self._by_name[lora.lora_name] = adapter
        if len(self._by_name) > _REPORTED_ADAPTERS:
            del self._by_name[next(iter(self._by_name))]
        self._on_change()
        return adapter
