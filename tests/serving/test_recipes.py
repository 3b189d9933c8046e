"""Recipes against the hashes that tests/engines/recipe_cases.py printed in vLLM 0.35.0 and SGLang 1.0.1."""

import json
from pathlib import Path

import pytest

from kvrouterd.serving.recipes import Adapter, RecipeError, check_recipe, prompt_hashes
from kvrouterd_client import page_hashes
from kvrouterd_client._protocol.generated.common_pb2 import EngineReport
from tests.engines.recipe_cases import BLOCK_TOKENS, TOKENS

CASES = list(map(json.loads, Path(__file__).with_name("recipe_vectors.jsonl").read_text().splitlines()))


def report(**recipe):
    sizes = {"block_tokens": BLOCK_TOKENS, "page_tokens": BLOCK_TOKENS}
    return EngineReport(adapters={"sql": "version"}, recipe={"algorithm": "sha256"} | sizes | recipe)


def check_case(case):
    recipe = case["recipe"] | {"first_parent": bytes.fromhex(case.get("first_parent", ""))}
    rest = case["salt"], case.get("adapter") and Adapter(*case["adapter"])
    pages, events = prompt_hashes(report(**recipe), TOKENS, *rest)
    assert [each.hex() for each in pages] == case["pages"] and len(pages) == 3
    assert [each.hex() for each in events or pages] == case.get("events", case["pages"])
    # The last page of these has no token after it.
    shorter = prompt_hashes(report(**recipe), TOKENS[:-1], *rest).pages
    assert shorter == pages[: 3 - recipe["lookahead"]]
    assert prompt_hashes(report(**recipe, page_tokens=2 * BLOCK_TOKENS), TOKENS, *rest).pages == pages[1:2]


@pytest.mark.parametrize("case", CASES)
def test_the_engines_own_hashes(case):
    check_case(case)


def test_a_recipe_must_give_its_test_hash():
    check_recipe(report(engine="kvrouterd", test_hash=page_hashes(range(32), 16)[1]))
    with pytest.raises(RecipeError, match="does not hash as"):
        check_recipe(report(engine="sglang", test_hash=page_hashes(range(32), 16)[1]))


@pytest.mark.parametrize(
    ("recipe", "arguments", "cause"),
    [
        ({"engine": "vllm", "algorithm": "md5"}, [TOKENS], "vllm md5 is not known"),
        ({"engine": "vllm", "block_tokens": 0}, [TOKENS], "no page size"),
        ({"engine": "vllm"}, [TOKENS, "", Adapter("other", "/other")], "no version of this LoRA adapter"),
        ({"engine": "sglang"}, [TOKENS, "", Adapter("sql", "/sql")], "no version of this LoRA adapter"),
        ({"engine": "sglang"}, [[-1]], "a token id"),
        ({"engine": "vllm"}, [[1 << 32]], "a token id"),
        ({"engine": "vllm"}, [TOKENS, "\ud800"], "the salt"),
    ],
)
def test_what_cannot_be_hashed_is_named(recipe, arguments, cause):
    with pytest.raises(RecipeError, match=cause):
        prompt_hashes(report(**recipe), *arguments)
