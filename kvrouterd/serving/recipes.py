"""Computes the hashes that an engine stores a prompt under, from the recipe that its connector reported."""

import hashlib
import pickle
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from kvrouterd_client._protocol.generated.common_pb2 import EngineReport, HashRecipe
from kvrouterd_client._protocol.hashing import page_hashes


class RecipeError(Exception):
    """The hashes cannot be computed. The message names the cause, and never quotes the prompt."""


class Adapter(NamedTuple):
    """A LoRA adapter, as the engine's /v1/models lists it."""

    name: str
    path: str


class PromptHashes(NamedTuple):
    """One hash for each full page."""

    pages: list[bytes]
    # Those of the engine's KV events, if they differ.
    events: list[bytes] | None = None


def check_recipe(report: EngineReport) -> None:
    """Raises RecipeError unless the recipe gives the hash that the engine itself computed."""
    tokens = range(2 * report.recipe.block_tokens + 1)
    if _block_hashes(report, tokens, "", None).pages[1] != report.recipe.test_hash:
        raise RecipeError(f"this release does not hash as that release of {report.recipe.engine} does")


def prompt_hashes(
    report: EngineReport, tokens: Sequence[int], salt: str = "", adapter: Adapter | None = None
) -> PromptHashes:
    """Raises RecipeError."""
    blocks, events = _block_hashes(report, tokens, salt, adapter)
    step = report.recipe.page_tokens // report.recipe.block_tokens
    return PromptHashes(blocks[step - 1 :: step], events and events[step - 1 :: step])


def _block_hashes(
    report: EngineReport, tokens: Sequence[int], salt: str, adapter: Adapter | None
) -> PromptHashes:
    recipe = report.recipe
    if not 0 < recipe.block_tokens <= recipe.page_tokens:
        raise RecipeError("the recipe has no page size")
    if adapter and (recipe.engine != "vllm" or adapter.name not in report.adapters):
        raise RecipeError(f"the connector of {recipe.engine} has reported no version of this LoRA adapter")
    try:
        words = struct.pack(f"<{len(tokens)}I", *tokens)
        salt_bytes = salt.encode()
    except (struct.error, UnicodeError):
        raise RecipeError("a token id is not from 0 to 2**32 - 1, or the salt is not Unicode") from None
    if recipe.engine == "vllm" and recipe.algorithm in _VLLM_ALGORITHMS:
        # vLLM's hash has only an adapter's name and path, so the connector adds its version to the salt.
        salt = f"{report.adapters[adapter.name]}:{salt}" if adapter else salt
        return PromptHashes(_vllm_chain(recipe, np.frombuffer(words, "<u4").tolist(), salt, adapter))
    if recipe.engine == "sglang" and recipe.algorithm == "sha256":
        return _sglang_chains(recipe, words, salt_bytes)
    if recipe.engine == "kvrouterd" and recipe.algorithm == "sha256" and not recipe.lookahead:
        return PromptHashes(page_hashes(np.frombuffer(words, "<u4"), recipe.block_tokens, salt_bytes))
    raise RecipeError(f"the recipe {recipe.engine} {recipe.algorithm} is not known")


def _vllm_chain(recipe: HashRecipe, tokens: list[int], salt: str, adapter: Adapter | None) -> list[bytes]:
    hash_block, size, lookahead = _VLLM_ALGORITHMS[recipe.algorithm], recipe.block_tokens, recipe.lookahead
    # Pickle writes an object that it meets twice differently, so the path must not be the name itself.
    later_keys = (("lora", adapter.name, adapter.path.encode().decode()),) if adapter else ()
    keys = (*later_keys, ("cache_salt", salt)) if salt else later_keys
    parent, hashes = recipe.first_parent, []
    for end in range(size, len(tokens) + 1 - lookahead, size):
        extra = (keys or None, tokens[end]) if lookahead else keys or None
        parent = hash_block((parent, tuple(tokens[end - size : end]), extra))
        hashes.append(parent)
        keys = later_keys
    return hashes


def _sglang_chains(recipe: HashRecipe, words: bytes, salt: bytes) -> PromptHashes:
    block_bytes = 4 * recipe.block_tokens
    if recipe.lookahead:
        # EAGLE hashes each token together with the next.
        tokens = np.frombuffer(words, "<u4")
        words, block_bytes = np.stack([tokens[:-1], tokens[1:]], axis=1).tobytes(), 2 * block_bytes

    def chain(parent: bytes) -> list[bytes]:
        hashes = []
        for end in range(block_bytes, len(words) + 1, block_bytes):
            parent = hashlib.sha256(parent + words[end - block_bytes : end]).digest()
            hashes.append(parent)
        return hashes

    if not salt:
        return PromptHashes(chain(b""))
    # A zero for no `extra_key`, then a one and the length for the salt.
    storage_seed = b"sglang-cache-namespace-v1\0\1" + len(salt).to_bytes(8, "little") + salt
    event_seed = b"sglang-cache-salt-v1\0" + salt
    return PromptHashes(*(chain(hashlib.sha256(seed).digest()) for seed in (storage_seed, event_seed)))


def _cbor(value: Any) -> bytes:
    """Canonical CBOR, for the few types in a block."""
    if value is None:
        return b"\xf6"
    if isinstance(value, tuple):
        items = [_cbor_head(0, each) if type(each) is int else _cbor(each) for each in value]
        return _cbor_head(4, len(value)) + b"".join(items)
    major, data = (3, value.encode()) if isinstance(value, str) else (2, value)
    return _cbor_head(major, len(data)) + data


@lru_cache(maxsize=1 << 16)
def _cbor_head(major: int, number: int) -> bytes:
    if number < 24:
        return bytes([major << 5 | number])
    code, size = (24, 1) if number < 1 << 8 else (25, 2) if number < 1 << 16 else (26, 4)
    return bytes([major << 5 | code]) + number.to_bytes(size, "big")


_VLLM_ALGORITHMS: dict[str, Callable[[Any], bytes]] = {
    "sha256": lambda block: hashlib.sha256(pickle.dumps(block, 5)).digest(),
    "sha256_cbor": lambda block: hashlib.sha256(_cbor(block)).digest(),
    "xxhash": lambda block: xxh3_128_digest(pickle.dumps(block, 5)),
    "xxhash_cbor": lambda block: xxh3_128_digest(_cbor(block)),
}
