"""Runs in an engine's environment, and prints its own functions' hashes for many prompts as JSON.

usage: recipe_cases.py vllm|sglang
"""

import json
import sys
from array import array
from itertools import product

# They cross each width of a pickled or CBOR integer.
TOKENS = [0, 23, 24, 255, 256, 65535, 65536, 200_000, *range(1000, 1041)]
BLOCK_TOKENS = 16
SALTS = ("", "pepper \N{SNOWMAN}" * 4)


def vllm_cases():
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.request import Request

    for algorithm in ("sha256", "sha256_cbor", "xxhash", "xxhash_cbor"):
        function = get_hash_fn_by_name(algorithm)
        kv_cache_utils.init_none_hash(function)
        for lookahead, salt, adapter in product((0, 1), SALTS, (None, ["sql", "/adapters/sql"])):
            request = Request(
                "test",
                TOKENS,
                SamplingParams(),
                None,
                lora_request=adapter and LoRARequest(adapter[0], 1, adapter[1]),
                cache_salt=f"version:{salt}" if adapter else salt or None,
                block_hasher=kv_cache_utils.get_request_block_hasher(BLOCK_TOKENS, function, lookahead),
            )
            yield {
                "recipe": {"engine": "vllm", "algorithm": algorithm, "lookahead": bool(lookahead)},
                "first_parent": kv_cache_utils.NONE_HASH.hex(),
                "salt": salt,
                "adapter": adapter,
                "pages": [each.hex() for each in request.block_hashes],
            }


def sglang_cases():
    from sglang.srt.mem_cache.radix_cache import RadixKey, TreeNode
    from sglang.srt.mem_cache.utils import compute_node_event_hash_values, compute_node_hash_values

    for in_pairs, salt in product((False, True), SALTS):
        node = TreeNode()
        tokens = array("q", TOKENS[: 3 * BLOCK_TOKENS + in_pairs])
        node.key = RadixKey(tokens, is_bigram=in_pairs, cache_salt=salt or None)
        yield {
            "recipe": {"engine": "sglang", "algorithm": "sha256", "lookahead": in_pairs},
            "salt": salt,
            "pages": compute_node_hash_values(node, BLOCK_TOKENS),
            "events": compute_node_event_hash_values(node, BLOCK_TOKENS),
        }


if __name__ == "__main__":
    print(json.dumps(list({"vllm": vllm_cases, "sglang": sglang_cases}[sys.argv[1]]())))
