"""Which engines share pages, from configurations that vLLM's own argument classes make."""

import json
import shutil
import subprocess

import pytest

from tests.engines import vllm_models
from tests.engines.vllm_support import environment, program, tiny_model, with_extras, with_triton

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


def with_file(model, folder, name, **changes):
    shutil.copytree(model, folder)
    (folder / name).write_text(json.dumps(json.loads((model / name).read_text()) | changes))
    return str(folder)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("namespaces")
    llama, llava = tiny_model(folder, "llama"), vllm_models.image_model(folder / "images")
    text, images = {"model": str(llama), "skip_tokenizer_init": True}, {"model": str(llava)}

    def drafting(name, seed):
        draft = str(vllm_models.draft_model(llama, folder / name, seed))
        config = {"method": "draft_model", "model": draft, "num_speculative_tokens": 2}
        return text | {"speculative_config": config}

    cases = {
        "text": text,
        "fp8": text | {"kv_cache_dtype": "fp8"},
        "fp8 but layer 0": text | {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["0"]},
        "fp8 but layer 1": text | {"kv_cache_dtype": "fp8", "kv_cache_dtype_skip_layers": ["1"]},
        "n-grams": text | {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        "draft": drafting("draft", 0),
        "same draft elsewhere": drafting("copy", 0),
        "retrained draft": drafting("retrained", 1),
        "lora": text | {"enable_lora": True},
        "lora on some modules": text | {"enable_lora": True, "lora_target_modules": ["o_proj"]},
        "lora in bfloat16": text | {"enable_lora": True, "lora_dtype": "bfloat16"},
        "images": images,
        "same images elsewhere": {"model": str(shutil.copytree(llava, folder / "moved"))},
        "processor option": images | {"mm_processor_kwargs": {"do_normalize": False}},
        "processor file": {
            "model": with_file(llava, folder / "other", "preprocessor_config.json", resample=0)
        },
        "numbered images": images | {"mm_processor_cache_gb": 0, "enable_prefix_caching": False},
        "bidirectional prompt": text | {"model": str(tiny_model(folder, "hrm_text"))},
    }
    subprocess.run(
        [program("python"), "-m", "namespaces", json.dumps(cases), folder / "found.json"],
        env=environment() | with_triton() | with_extras(),
        check=True,
        timeout=600,
    )
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("text", "fp8"),
        ("fp8 but layer 0", "fp8 but layer 1"),
        ("text", "draft"),
        ("draft", "retrained draft"),
        ("images", "processor option"),
        ("images", "processor file"),
    ],
)
def test_engines_whose_kv_differs_share_nothing(engines, one, other):
    assert engines[one]["pages"] != engines[other]["pages"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("text", "n-grams"),
        ("text", "lora"),
        ("draft", "same draft elsewhere"),
        ("images", "same images elsewhere"),
    ],
)
def test_engines_whose_kv_is_equal_share_it(engines, one, other):
    assert "pages" in engines[one]
    assert engines[one] == engines[other]


@pytest.mark.parametrize("name", ["lora on some modules", "lora in bfloat16"])
def test_lora_settings_separate_only_the_adapters_pages(engines, name):
    assert engines[name]["pages"] == engines["lora"]["pages"]
    assert engines[name]["adapters"] != engines["lora"]["adapters"]


@pytest.mark.parametrize(
    ("name", "setting"),
    [("numbered images", "--mm-processor-cache-gb"), ("bidirectional prompt", "HrmTextForCausalLM")],
)
def test_hashes_that_do_not_name_the_kv_are_refused(engines, name, setting):
    assert setting in engines[name]["refusal"]
