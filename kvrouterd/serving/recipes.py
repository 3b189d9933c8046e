"""Computes the hashes that an engine stores a prompt under, from the recipe that its connector reported."""

import hashlib
import pickle
from collections.abc import Sequence
from typing import NamedTuple

from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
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
    if _block_hashes(report, tokens, "", None)[1] != report.recipe.test_hash:
        raise RecipeError(f"this release does not hash as that release of {report.recipe.engine} does")


def prompt_hashes(
    report: EngineReport, tokens: Sequence[int], salt: str = "", adapter: Adapter | None = None
) -> PromptHashes:
    """Raises RecipeError."""
    step = report.recipe.page_tokens // report.recipe.block_tokens
    return PromptHashes(_block_hashes(report, tokens, salt, adapter)[step - 1 :: step])


def _block_hashes(
    report: EngineReport, tokens: Sequence[int], salt: str, adapter: Adapter | None
) -> list[bytes]:
    recipe = report.recipe
    if recipe.engine == "kvrouterd" and not adapter:
        return page_hashes(tokens, recipe.block_tokens, salt.encode())
    if recipe.engine != "vllm" or recipe.algorithm != "sha256" or recipe.lookahead:
        raise RecipeError(f"the recipe {recipe.engine} {recipe.algorithm} is not known")
    parent, hashes = recipe.first_parent, []
    for end in range(recipe.block_tokens, len(tokens) + 1, recipe.block_tokens):
        extra: list[tuple[str, ...]] = [("lora", *adapter)] if adapter else []
        if salt and not hashes:
            extra.append(("cache_salt", salt))
        block = parent, tuple(tokens[end - recipe.block_tokens : end]), tuple(extra) or None
        parent = hashlib.sha256(pickle.dumps(block, 5)).digest()
        hashes.append(parent)
    return hashes
