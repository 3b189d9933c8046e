"""What SGLang's scheduler tells gateways of its engine."""

import json
from array import array
from typing import Any

from sglang.srt.disaggregation.kv_events import select_kv_publisher_dp_rank
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_disagg, get_observability, get_parallel, get_serving, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvrouterd_client import HashRecipe
from kvrouterd_client.connectors.sglang._hooks import scheduler_class


def leads_its_rank() -> bool:
    """True in one scheduler of each data-parallel rank: the one that would publish its events."""
    parallel = get_parallel()
    return scheduler_class() is not None and not (
        parallel.pp_rank or parallel.attn_tp_rank or parallel.attn_cp_rank
    )


def engine_facts(page_tokens: int) -> dict[str, Any]:
    """The arguments of `report_engine` that last as long as the engine."""
    parallel, mode = get_parallel(), get_disagg().disaggregation_mode
    events = json.loads(get_observability().kv_events_config or "{}")
    publishes = events.get("publisher", "null") != "null"
    return {
        "recipe": recipe(page_tokens, SpeculativeAlgorithm.from_string(get_spec().speculative_algorithm)),
        "served_names": [get_serving().served_model_name],
        "rank": select_kv_publisher_dp_rank(parallel.attn_dp_size, parallel.attn_dp_rank, parallel.dp_rank),
        "role": mode if mode in ("prefill", "decode") else "",
        "events_endpoint": events.get("endpoint", "tcp://*:5557") if publishes else "",
        "replay_endpoint": events.get("replay_endpoint") or "" if publishes else "",
    }


def recipe(page_tokens: int, speculation: Any) -> HashRecipe:
    in_pairs = speculation.is_eagle()
    key = RadixKey(array("q", range(2 * page_tokens + in_pairs)), is_bigram=in_pairs)
    test_hash = bytes.fromhex(get_storage_hash_str(key, page_size=page_tokens)[1])
    return HashRecipe(engine="sglang", page_tokens=page_tokens, lookahead=in_pairs, test_hash=test_hash)
