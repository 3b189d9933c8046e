"""Names a transformers model by all that shapes its KV: weights, adapters and settings."""

import functools
import json
import secrets
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

# Settings that differ between copies of one model, and do not change its KV.
_INCIDENTAL_SETTINGS = {"_name_or_path", "_commit_hash", "transformers_version", "use_cache"}
# What a PEFT layer keeps outside its tensors.
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


class ModelName:
    """Follows a model that is trained, or whose adapters are switched, while it serves."""

    def __init__(self, model: Any, revision: str | None) -> None:
        self._model = model
        settings = model.config.to_dict().items()
        self._settings = _digest(
            {name: value for name, value in settings if name not in _INCIDENTAL_SETTINGS}
        )
        tensors = model.state_dict(keep_vars=True)
        self._stamp = _stamp(tensors)
        if revision is None:
            self._weights = _fingerprint(tensors)
        else:
            # The revision names the base model. An adapter can be retrained under one name.
            adapters = _adapter_tensors(model, tensors)
            self._weights = f"{model.name_or_path}:{revision}" + (
                f"+{_fingerprint(adapters)}" if adapters else ""
            )

    def current(self) -> str:
        tensors = self._model.state_dict(keep_vars=True)
        if (stamp := _stamp(tensors)) != self._stamp:
            is_in_memory = not any(tensor.is_meta for tensor in tensors.values())
            self._weights = _fingerprint(tensors) if is_in_memory else f"random-{secrets.token_hex(16)}"
            self._stamp = stamp
        name = f"transformers/{self._model.config.model_type}@{self._weights}/{self._settings}"
        states = [
            [getattr(layer, field, None) for field in _ADAPTER_STATE]
            for layer in _adapter_layers(self._model).values()
        ]
        return f"{name}/{_digest(states)}" if states else name


def _stamp(tensors: Mapping[str, torch.Tensor]) -> list[object]:
    """Cheap to take, and differs once a tensor has been replaced or written in place."""
    steps = _optimizer_steps()
    return [
        # Offloaded tensors are replaced at every forward, and inference tensors count no writes.
        name
        if tensor.is_meta
        else (name, tensor.data_ptr(), tensor.is_inference() or tensor._version, steps.get(tensor))
        for name, tensor in tensors.items()
    ]


@functools.cache
def _optimizer_steps() -> Any:
    """By parameter, the steps taken from now on. A fused optimizer's writes leave `_version` as it was."""
    steps = WeakIdKeyDictionary()

    def count(optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                steps[parameter] = steps.get(parameter, 0) + 1

    register_optimizer_step_post_hook(count)
    return steps


def _adapter_layers(model: Any) -> dict[str, Any]:
    return {
        name: layer for name, layer in model.named_modules() if hasattr(type(layer), "adapter_layer_names")
    }


def _adapter_tensors(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    prefixes = tuple(
        f"{name}.{part}."
        for name, layer in _adapter_layers(model).items()
        for part in layer.adapter_layer_names
    )
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def _fingerprint(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        if tensor.is_meta:
            raise ValueError(
                f"{name} is not in memory, so the weights cannot be fingerprinted: pass revision="
            )
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
