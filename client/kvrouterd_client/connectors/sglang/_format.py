"""The settings of the running SGLang that change its KV, and are in none of its hashes."""

import hashlib
import secrets
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.runtime_context import get_exec, get_lora, get_mm, get_model, get_server_args, get_spec

from kvrouterd_client.connectors._core import Settings, log
from kvrouterd_client.connectors._core_namespace import Namespace, adapter_digest, file_digest
from kvrouterd_client.connectors.sglang._hooks import scheduler_class

# A release that lacks a setting counts as leaving it unset.
_MODEL_SETTINGS = (
    "dtype",
    "kv_cache_dtype",
    "indexer_kv_cache_dtype",
    "qsa_indexer_dtype",
    "quantization",
    "modelopt_quant",
    "rl_quant_profile",
    "model_impl",
    "model_config_parser",
    "is_embedding",
    "training_free_loop",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
)
_MODEL_FILES = ("quantization_param_path", "modelopt_checkpoint_restore_path", "decrypted_config_file")
_KERNEL_SETTINGS = (
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "enable_deepseek_v4_fp4_indexer",
    "enable_fp4_indexer",
    "enable_dsa_fp4_indexer",
)
_MAMBA_SETTINGS = ("mamba_ssm_dtype", "enable_int8_mamba_checkpoint")
_MEDIA_SETTINGS = ("mm_process_config", "image_processor_backend", "disable_fast_image_processor")
_DRAFT_SETTINGS = (
    "speculative_algorithm",
    "speculative_draft_model_quantization",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_attention_backend",
    "speculative_draft_window_size",
    "speculative_draft_sink_size",
    "enable_multi_layer_eagle",
)


def kv_facts() -> dict[str, Any]:
    """A file counts by its content, since it can be rewritten under one path."""
    model, spec = get_model(), get_spec()
    facts = {
        **_read(model, _MODEL_SETTINGS),
        **_read(get_exec().kernel, _KERNEL_SETTINGS),
        **_read(get_exec().mamba, _MAMBA_SETTINGS),
        **_read(get_mm(), _MEDIA_SETTINGS),
        **_read(spec, _DRAFT_SETTINGS),
        **{name: _known(file_digest(path), path) for name, path in _read(model, _MODEL_FILES).items()},
        "overrides": model.json_model_override_args.strip("{ }"),
        "dummy_weights": model.load_format == "dummy",
        "rope_length": scheduler_class() and _rope_length(model_config_of(get_server_args())),
        "draft": _draft(),
        "draft_adapter": spec.uno_lora_path and _adapter(spec.uno_lora_path),
        "adapters": _adapters_at_start(),
    }
    text = repr(sorted((name, fact) for name, fact in facts.items() if fact))
    return {"dtype": model.dtype, "kv_dtype": model.kv_cache_dtype, "settings": _digest(text)}


def _read(settings: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(settings, name, None))}


def _rope_length(config: Any) -> int:
    """The context length if it shapes the rotary embedding, and otherwise 0."""
    text = config.hf_text_config
    rope = getattr(text, "rope_parameters", None) or {}
    kind = rope.get("rope_type") or rope.get("type")
    short = rope.get("original_max_position_embeddings") or getattr(
        text, "original_max_position_embeddings", 0
    )
    if kind == "longrope" and config.context_len > short:
        raise ValueError(
            "with longrope scaling, a prefix's KV depends on the longest prompt in its batch: "
            f"kvrouterd needs a --context-length of at most {short}"
        )
    return int(config.context_len) if kind == "dynamic" else 0


def _draft() -> str:
    spec = get_spec()
    path = spec.speculative_draft_model_path
    if not path or path == get_model().model_path:
        return ""
    if spec.speculative_draft_load_format == "dummy":
        return "dummy"
    return Namespace.of(Settings(), path, spec.speculative_draft_model_revision).revision


def _adapters_at_start() -> list[str]:
    """Their keys cover only name and path. An adapter that is loaded later gets a random id in its keys."""
    lora = get_lora()
    adapters = sorted(f"{each.lora_id}={_adapter(each.lora_path)}" for each in lora.lora_paths or ())
    # SGLang applies only these modules of an adapter.
    return adapters and [*adapters, *sorted(lora.lora_target_modules or ())]


def _adapter(path: str) -> str:
    return _known(adapter_digest(path), path)


def _known(digest: str | None, path: str) -> str:
    if not digest:
        log.warning("kvrouterd cannot read %s to identify it: no pages are shared", path)
    return digest or secrets.token_hex(16)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
