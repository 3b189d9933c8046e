"""What the engine's arguments and the model's files say about its KV: what names it, and what is refused."""

import hashlib
import json
import os
import re
from dataclasses import replace
from typing import Any, NamedTuple

import tensorrt_llm

from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_namespace import Namespace, _find, adapter_digest

# The engine's connector configuration has no room for a connector's own options.
_OPTIONS_VARIABLE = "KVROUTERD_CONNECTOR"
_ROLES = ("cache", "prefill", "decode")
_REFUSED = {
    "sparse_attention_config": "the index of sparse attention may lie outside the pages",
    "kv_cache_compression_config": "a compressed page no longer holds the tokens that name it",
    "ray_worker_extension_cls": "the engine tells a connector nothing of a weights update",
}
_CONFIG_FILES = ("config.json", "hf_quant_config.json")
# These kinds of RoPE choose their frequencies by the engine's longest sequence.
_ROPE_BY_LENGTH = re.compile(r'type": *"(longrope|su|dynamic)"')
# The first cache manager hides a sparse index, and any media that has no hash.
_BEYOND_FIRST_MANAGER = re.compile(r'"(index_topk|vision_config|audio_config)":(?! *null)')


class Draft(NamedTuple):
    """A draft whose layers lie in the target's pages, and whose KV the prompt's tokens name."""

    layers: int
    # How many tokens past a page its KV depends on.
    lookahead_tokens: int


def read_options() -> tuple[str, Settings]:
    """The server's role, and the options that all connectors have."""
    try:
        options = json.loads(os.environ.get(_OPTIONS_VARIABLE) or "{}")
    except ValueError as error:
        raise ValueError(f"{_OPTIONS_VARIABLE} must be a JSON object: {error}") from None
    if not isinstance(options, dict):
        raise ValueError(f"{_OPTIONS_VARIABLE} must be a JSON object, not {options!r}")
    if (role := options.get("role", "cache")) not in _ROLES:
        raise ValueError(f"the kvrouterd option 'role' must be one of {', '.join(_ROLES)}, not {role!r}")
    return role, Settings.parse(options, ignore=["role"])


def check_arguments(llm_args: Any, settings: Settings) -> None:
    for name in ("pipeline_parallel_size", "context_parallel_size"):
        if getattr(llm_args, name) > 1:
            raise ValueError(f"kvrouterd supports no pipeline or context parallelism: set {name} to 1")
    for name, reason in _REFUSED.items():
        if getattr(llm_args, name, None):
            raise ValueError(f"kvrouterd does not support {name}: {reason}")
    if getattr(llm_args.kv_cache_config, "sink_token_length", None):
        raise ValueError("kvrouterd does not support kv_cache_config.sink_token_length: it moves no sink")
    if getattr(llm_args, "checkpoint_loader", None) and not settings.revision:
        raise ValueError("kvrouterd cannot identify the weights of a checkpoint_loader: set `revision`")


def check_first_manager(llm_args: Any, has_scales: bool) -> None:
    longest, windows = llm_args.max_seq_len, llm_args.kv_cache_config.max_attention_window
    hidden = _BEYOND_FIRST_MANAGER.search(_configuration(llm_args))
    needs = {
        "kv_cache_config.max_attention_window": any(not longest or size < longest for size in windows or ()),
        "the block scales of kv_cache_config.dtype": has_scales,
        "speculative_config": llm_args.speculative_config is not None,
        f"a model with {hidden and hidden[1]}": hidden is not None,
    }
    for name, is_needed in needs.items():
        if is_needed:
            raise ValueError(f"kvrouterd needs kv_cache_config.use_kv_cache_manager_v2 for {name}")


def target_namespace(llm_args: Any, settings: Settings) -> Namespace:
    configuration = _configuration(llm_args)
    length_matters = not configuration or _ROPE_BY_LENGTH.search(configuration)
    return Namespace.of(settings, str(llm_args.model), llm_args.revision).with_format(
        engine=f"trtllm-{tensorrt_llm.__version__}",
        dtype=llm_args.dtype,
        kv_quantization=llm_args.kv_cache_config.dtype,
        dynamic_quantization=getattr(llm_args, "force_dynamic_quantization", False),
        attention=llm_args.attn_backend,
        load_format=llm_args.load_format,
        configuration=hashlib.sha256(configuration.encode()).hexdigest()[:32],
        overrides=_overrides(llm_args),
        rope_length=llm_args.max_seq_len if length_matters else None,
        adapters=_startup_adapters(llm_args),
    )


def draft_format(llm_args: Any, settings: Settings) -> dict[str, object]:
    """What names a draft's KV, beside the target's namespace."""
    if (config := llm_args.speculative_config) is None:
        return {}
    # The `revision` option names the target's weights alone.
    model = getattr(config, "speculative_model", None)
    if str(model) == str(llm_args.model):
        model = None
    return {
        "mode": config.spec_dec_mode.name,
        "draft": model and Namespace.of(replace(settings, revision=""), str(model)).revision,
        "captured_layers": sorted(getattr(config, "eagle3_layers_to_capture", None) or ()),
    }


def shared_draft(config: Any) -> Draft | None:
    """None if the prefix cache cannot serve this kind of speculation."""
    if config is None:
        return Draft(0, 0)
    from tensorrt_llm._torch import speculative

    if not (config.spec_dec_mode.is_mtp_one_model() or config.spec_dec_mode.is_eagle3_one_model()):
        return None
    lookahead = getattr(speculative, "draft_prompt_lookahead", lambda _: None)(config)
    if lookahead is None or speculative.should_use_separate_draft_kv_cache(config):
        return None
    return Draft(speculative.get_num_spec_layers(config), lookahead)


def _configuration(llm_args: Any) -> str:
    """The model's configuration files and their overrides. Empty if the files cannot be found."""
    folder = _find(str(llm_args.model), llm_args.revision)
    files = [folder / name for name in _CONFIG_FILES if folder and (folder / name).is_file()]
    return "".join(file.read_text() for file in files) + _overrides(llm_args) if files else ""


def _overrides(llm_args: Any) -> str:
    return json.dumps(getattr(llm_args, "model_kwargs", None), sort_keys=True, default=str)


def _startup_adapters(llm_args: Any) -> list[str]:
    """An adapter that is named at start-up may replace the embeddings of every request."""
    digests = []
    for folder in getattr(getattr(llm_args, "lora_config", None), "lora_dir", None) or ():
        if not (digest := adapter_digest(str(folder))):
            raise ValueError(f"kvrouterd cannot read the adapter {folder} in lora_config.lora_dir")
        digests.append(digest)
    return digests
