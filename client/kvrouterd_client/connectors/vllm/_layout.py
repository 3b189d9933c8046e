"""Reads vLLM's configuration and tensors: what decides a page's bytes, and how ranks divide it."""

import hashlib
import json
import logging
import os
import platform
from collections.abc import Mapping
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec

from kvrouterd_client.connectors._core import Settings
from kvrouterd_client.connectors._core_namespace import Namespace
from kvrouterd_client.connectors.vllm import _hisparse
from kvrouterd_client.connectors.vllm._identity import check_hashes, draft_facts, model_facts
from kvrouterd_client.connectors.vllm._messages import GroupShape

log = logging.getLogger("kvrouterd_client")


def engine_format() -> dict[str, str]:
    """Kernels may lay a page out anew in any release, and on a CPU they do for each instruction set."""
    device = current_platform.device_type
    if device == "cpu":
        device = platform.machine() + "+amx" * torch.cpu._is_amx_tile_supported()
    return {"engine": "vllm-" + ".".join(vllm.__version__.split(".")[:2]), "device": device}


def namespace_of(settings: Settings, config: Any) -> Namespace:
    check_hashes(config)
    model, cache = config.model_config, config.cache_config
    if cache.prefix_caching_hash_algo.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ:
        log.warning("xxhash block hashes differ in each engine: to share pages, set PYTHONHASHSEED on all")
    namespace = Namespace.of(settings, model.model_weights or model.model, model.revision)
    if config.load_config.load_format == "dummy" and not settings.revision:
        namespace = namespace.after_update()
    namespace = namespace.with_format(
        **engine_format(),
        dtype=model.dtype,
        kv_dtype=cache.cache_dtype,
        state_dtype=f"{cache.mamba_cache_dtype}/{cache.mamba_ssm_cache_dtype}",
        quantization=model.quantization,
        config=_config_digest(model),
    )
    if current_platform.is_fp8_fnuz():
        # Some AMD GPUs read the same bytes as other numbers, and vLLM calls their device "cuda" too.
        namespace = namespace.with_format(fp8="fnuz")
    return namespace.with_format(**model_facts(config), **draft_facts(settings, config))


def _config_digest(model: Any) -> str:
    """Overrides and position scaling change the KV and leave the weights alone.

    The revision covers the rest of the model's configuration, which loading alters in only some processes.
    """
    overrides = model.hf_config.to_dict() if callable(model.hf_overrides) else model.hf_overrides
    positions = getattr(model.hf_text_config, "rope_parameters", None)
    text = json.dumps([overrides, positions, model.hf_config_path], sort_keys=True, default=str)
    if '"longrope"' in text or '"dynamic"' in text:
        text += str(model.max_model_len)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def drops_last_page(config: Any) -> bool:
    """A drafter's KV may depend on the next token. 0.35 hashes that token, and 0.33 recomputes the page."""
    speculation = config.speculative_config
    return hasattr(speculation, "use_eagle_block_drop") and bool(speculation.use_eagle_block_drop())


def lookahead_tokens(config: Any) -> int:
    """How many of the tokens after a position decide the drafter's KV there."""
    tokens: int = config.num_hash_lookahead_tokens
    return config.num_prefill_lookahead_tokens if drops_last_page(config) else tokens


def layer_specs(group: Any) -> Mapping[str, Any]:
    # 0.35 keeps them on the group. 0.33 has one spec for a group, which holds the others if they differ.
    holder = getattr(group, "kv_cache_spec", group)
    return getattr(holder, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, holder)


def describe_groups(
    config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor], stage: int, by_role: bool = False
) -> tuple[list[tuple[GroupShape, list[torch.Tensor]]], dict[str, int]]:
    """Each cached group with its tensors, and each layer's place among those. `by_role` is for HiSparse."""
    groups = []
    layer_numbers: dict[str, int] = {}
    for index in cache_config.prefix_cacheable_group_ids:
        group = cache_config.kv_cache_groups[index]
        all_specs = layer_specs(group)
        for role, specs in (_hisparse.split_by_role(all_specs) if by_role else {"": all_specs}).items():
            names = [name for name in (specs if role else group.layer_names) if name in tensors]
            # Layers that share KV have one tensor.
            owners = {tensors[name].data_ptr(): name for name in reversed(names) if name in specs}
            owned = [name for name in names if owners.get(tensors[name].data_ptr()) == name]
            if not owned:
                continue
            layer_numbers |= {name: owned.index(owners[tensors[name].data_ptr()]) for name in names}
            pages = [_as_pages(name, tensors[name], specs[name]) for name in owned]
            owned_specs = {name: specs[name] for name in owned}
            groups.append((_shape_of(config, cache_config, stage, index, role, owned_specs, pages), pages))
    return groups, layer_numbers


def _shape_of(
    config: Any,
    cache_config: Any,
    stage: int,
    index: int,
    role: str,
    specs: Mapping[str, Any],
    pages: list[torch.Tensor],
) -> GroupShape:
    ranks, first_spec = config.parallel_config.tensor_parallel_size, next(iter(specs.values()))
    heads = {page.shape[2] for page in pages}
    by_heads = len(heads) == 1 and all(map(_divides_by_heads, specs.values()))
    backends = get_current_attn_backends(config, list(specs))
    kinds = [_kind(name, spec) for name, spec in specs.items()]
    kv_format = {
        "backend": "+".join(sorted(each.get_name() for each in backends)),
        "layout": str(cache_config.kv_cache_layout),
        "layers": hashlib.sha256(repr(kinds).encode()).hexdigest()[:16],
    }
    if role:
        # vLLM counts no replicas under HiSparse. Its layout differs from the prefill's only in strides.
        shards = min(ranks, first_spec.max_tp_shards or ranks)
        del kv_format["layout"]
    else:
        shards = ranks // cache_config.kv_tp_replicas
    return GroupShape(
        stage=stage,
        group=index,
        role=role,
        page_tokens=first_spec.block_size,
        layers=[(tuple(page.shape[1:]), page.dtype) for page in pages],
        ranks=ranks,
        ranks_per_pool=_hisparse.ranks_per_pool(config, cache_config, cache_config.kv_cache_groups[index]),
        head_axis=2 if by_heads else None,
        kv_heads=heads.pop() * shards if by_heads else None,
        is_state=not all(isinstance(spec, AttentionSpec) for spec in specs.values()),
        kv_format=kv_format,
    )


def _as_pages(name: str, tensor: torch.Tensor, spec: Any) -> torch.Tensor:
    """As [block, kernel block, head, token, content]: a kernel may cut one of the scheduler's blocks up."""
    if tensor.ndim != 4 or spec.num_states % tensor.shape[2]:
        raise ValueError(
            f"kvrouterd does not know the KV layout of {name}: its shape is {tuple(tensor.shape)}"
        )
    return tensor.view(-1, spec.num_states // tensor.shape[2], *tensor.shape[1:])


def _divides_by_heads(spec: Any) -> bool:
    if not isinstance(spec, AttentionSpec):
        return False
    return bool(
        spec.num_heads == 1 == spec.num_kv_heads
        or (spec.num_head_slots, spec.state_content_bytes) == (None, None)
    )


def _kind(name: str, spec: Any) -> tuple[object, ...]:
    return name, getattr(spec, "sliding_window", None), str(getattr(spec, "kv_quant_mode", None))
