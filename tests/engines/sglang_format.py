"""Runs in SGLang's environment: a setting that changes the KV changes the format.

usage: sglang_format.py FOLDER
"""

import sys
from pathlib import Path

from sglang.srt.runtime_context import get_context

from kvrouterd_client.connectors.sglang._format import kv_facts

folder = Path(sys.argv[1])


def facts(**settings):
    with get_context().override_server_args(device="cpu", **settings):
        return str(kv_facts())


def check_a_rewritten_file(path, **settings):
    path.write_text("1")
    first = facts(**settings)
    assert facts(**settings) == first != facts()
    path.write_text("2")
    assert facts(**settings) != first


variants = [
    {},
    {"json_model_override_args": '{"rope_parameters": {"rope_theta": 5}}'},
    {"kv_cache_dtype": "fp8_e4m3"},
    {"kv_cache_dtype": "fp8_e5m2"},
    {"quantization": "fp8"},
    {"prefill_attention_backend": "triton"},
    {"mamba_ssm_dtype": "bfloat16"},
    {"mm_process_config": {"image": {"max_pixels": 1024}}},
    {"speculative_algorithm": "NGRAM"},
    {"speculative_draft_kv_cache_dtype": "fp8_e4m3"},
]
assert len({facts(**settings) for settings in variants}) == len(variants)
check_a_rewritten_file(folder / "scales.json", quantization_param_path=str(folder / "scales.json"))
check_a_rewritten_file(folder / "model.safetensors", speculative_draft_model_path=str(folder))
