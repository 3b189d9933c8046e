"""The settings and files that change KV, and that are in neither the weights nor vLLM's block hashes."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_namespace import Namespace

_MODEL = ("quantization_config", "disable_sliding_window", "model_class_overrides", "code_revision")
_CACHE = ("kv_cache_dtype_skip_layers",)
# An image's hash has the processor settings of its request, and not those of the engine.
_MEDIA = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "mm_device_do_normalize",
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_scale_path",
    "video_pruning_rate",
    "video_pruning_method",
)
_DRAFT = ("quantization", "kv_cache_dtype", "attention_backend")
_ADAPTER = ("target_modules", "enable_tower_connector_lora")
_MODEL_FILES = ("*processor_config.json", "hf_quant_config.json")
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
# vLLM turns its own prefix cache off for these, and still hashes their blocks for a connector.
_UNCACHEABLE_MODELS = ("HrmText", "UnlimitedOCR")


def check_hashes(config: Any) -> None:
    """Raises ValueError if one block hash could name the KV of two prompts."""
    media = config.model_config.multimodal_config
    if (
        media
        and not media.language_model_only
        and media.mm_processor_cache_gb == 0
        and not config.cache_config.enable_prefix_caching
    ):
        raise ValueError(
            "kvrouterd needs --mm-processor-cache-gb above 0 while prefix caching is off: "
            "without both caches, vLLM numbers images instead of hashing them"
        )
    architecture = config.model_config.architecture
    if architecture.startswith(_UNCACHEABLE_MODELS):
        raise ValueError(f"kvrouterd cannot serve {architecture}: a prefix's tokens do not decide its KV")


def model_facts(config: Any) -> dict[str, str]:
    """For the KV format. It is empty for a text model with default settings."""
    model = config.model_config
    facts = _chosen(model, _MODEL) | _chosen(config.cache_config, _CACHE)
    facts |= _chosen(model.multimodal_config, _MEDIA)
    # A hub commit covers these files, but the hash of a folder's weights does not.
    for pattern in _MODEL_FILES if Path(model.model).parent.name != "snapshots" else ():
        facts |= {file.name: file.read_text() for file in Path(model.model).glob(pattern)}
    return {"settings": _digest(facts)} if facts else {}


def draft_facts(settings: Settings, config: Any) -> dict[str, str]:
    """For the KV format. A page has the drafter's layers too."""
    speculation = config.speculative_config
    if not speculation or not speculation.draft_model_config or speculation.method in _DRAFTERS_WITHOUT_KV:
        return {}
    draft = speculation.draft_model_config
    if draft.model == config.model_config.model:
        weights = "own"
    elif settings.revision:
        # The operator's revision saves reading any weights, so it must name these too.
        weights = f"{draft.model}@{draft.revision}"
    else:
        weights = Namespace.of(settings, draft.model_weights or draft.model, draft.revision).revision
    facts = _chosen(speculation, _DRAFT)
    return {"draft": f"{speculation.method}:{weights}"} | (
        {"draft_settings": _digest(facts)} if facts else {}
    )


def adapter_settings(config: Any) -> str:
    """For the salt of LoRA requests, so that the base model's pages stay shared. It is empty by default."""
    lora = config.lora_config
    facts = _chosen(lora, _ADAPTER)
    if lora and lora.lora_dtype != config.model_config.dtype:
        facts["lora_dtype"] = lora.lora_dtype
    return _digest(facts) if facts else ""


def _chosen(section: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Not every release of vLLM has every setting."""
    return {name: value for name in names if (value := getattr(section, name, None))}


def _digest(facts: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:16]
