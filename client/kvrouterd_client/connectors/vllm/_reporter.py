"""What vLLM's scheduler tells gateways of its engine."""

from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from kvrouterd_client import HashRecipe
from kvrouterd_client.connectors.vllm._adapters import Adapters, LoadedAdapter
from kvrouterd_client.connectors.vllm._identity import adapter_settings
from kvrouterd_client.connectors.vllm._options import Registrations

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


class Reporter:
    """Keeps the engine's report true, and its adapters' versions in the hashes."""

    def __init__(
        self, config: Any, registrations: Registrations[Any], block_tokens: int, page_tokens: int
    ) -> None:
        self._config = config
        self._registrations = registrations
        self._block_tokens = block_tokens
        self._page_tokens = page_tokens
        self._hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        self._adapters = Adapters(self._report, adapter_settings(config))
        if config.lora_config:
            # That module imports the connectors' factory, and is loaded by now.
            from vllm.v1.engine.core import EngineCore

            self._adapters.watch_loads(EngineCore)
        if not hasattr(kv_cache_utils, "NONE_HASH"):
            # vLLM does this after it has built its connector. Only xxhash's random seed will differ then.
            kv_cache_utils.init_none_hash(self._hash_function)
        self._report()

    def on_new_request(self, request: Any) -> LoadedAdapter | None:
        if self._first_parent != kv_cache_utils.NONE_HASH:
            self._report()
        return self._adapters.salt(request)

    def _report(self) -> None:
        config, events = self._config, self._config.kv_events_config
        self._first_parent = kv_cache_utils.NONE_HASH
        publishes = events and events.enable_kv_cache_events
        self._registrations.describe_engine(
            recipe=self._recipe(),
            served_names=[config.model_config.served_model_name],
            rank=config.parallel_config.data_parallel_index,
            ranks=config.parallel_config.data_parallel_size,
            role=_ROLES.get(config.kv_transfer_config.kv_role, ""),
            adapters=self._adapters.versions,
            events_endpoint=events.endpoint if publishes else "",
            replay_endpoint=events.replay_endpoint or "" if publishes else "",
        )

    def _recipe(self) -> HashRecipe:
        algorithm = self._config.cache_config.prefix_caching_hash_algo
        lookahead = getattr(self._config, "num_hash_lookahead_tokens", 0)
        hasher = kv_cache_utils.get_request_block_hasher(self._block_tokens, self._hash_function, lookahead)
        tokens = list(range(2 * self._block_tokens + lookahead))
        sample = Request("kvrouterd", tokens, SamplingParams(), None, block_hasher=hasher)
        return HashRecipe(
            engine="vllm",
            algorithm=f"{algorithm} with {lookahead} tokens of lookahead" if lookahead > 1 else algorithm,
            first_parent=self._first_parent,
            block_tokens=self._block_tokens,
            page_tokens=self._page_tokens,
            lookahead=bool(lookahead),
            test_hash=sample.block_hashes[1],
        )
