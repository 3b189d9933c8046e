"""Prefix reuse for Hugging Face transformers.

fleet = FleetCache(client, model)
past = fleet.restore(input_ids)
output = model.generate(input_ids, cache=past)
fleet.store(input_ids, past)
"""

import json
from typing import Any

import torch
import xxhash
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from kvrouterd_client import Cache, Client, Result, Status, page_hashes

__all__ = ["FleetCache"]

# Settings that differ between copies of one model, and do not change its KV.
_INCIDENTAL_SETTINGS = {"_name_or_path", "_commit_hash", "transformers_version", "use_cache"}


class FleetCache:
    """Restores and stores the KV of one unpadded prompt at a time.

    Pages are shared between models with equal settings and weights. The weights are read once, here, to
    fingerprint them; pass `revision` to skip that. Make a new FleetCache after changing them.
    """

    def __init__(
        self,
        client: Client,
        model: Any,
        *,
        revision: str | None = None,
        page_tokens: int = 16,
        tenant: str = "",
        timeout: float = 5.0,
    ) -> None:
        _check_positions(model)
        self._client, self._config = client, model.config
        self._page_tokens, self._tenant, self._timeout_s = page_tokens, tenant, timeout
        weights = _fingerprint(model) if revision is None else f"{model.name_or_path}:{revision}"
        self._model_name = (
            f"transformers/{model.config.model_type}@{weights}/{_settings_digest(model.config)}"
        )
        self._templates = _probe(model)
        page_hashes([], page_tokens)  # Rejects a bad page size before it shapes a tensor.
        self._one_page = self._register(self._allocate(1), 1)

    def restore(self, input_ids: Any, *, salt: bytes = b"") -> DynamicCache:
        """Returns a cache with the longest prefix that the fleet has, for `generate`. It may be empty.

        `salt` must cover whatever else shapes the KV, such as images or an active adapter.
        """
        past = DynamicCache(config=self._config)
        # The model needs at least one token of its own to produce logits.
        hashes = page_hashes(_tokens(input_ids)[:-1], self._page_tokens, salt)
        if pages := self._one_page.lookup(hashes, timeout=self._timeout_s).pages:
            layers = self._allocate(pages)
            load = self._register(layers, pages).load(hashes[:pages], range(pages), timeout=self._timeout_s)
            if tokens := load.result().pages * self._page_tokens:
                for index, (keys, values) in enumerate(layers):
                    # `update` would copy every tensor once more, so it only sets the layer up.
                    past.update(keys[:, :, :0], values[:, :, :0], index)
                    layer = past.layers[index]
                    layer.keys, layer.values = keys[:, :, :tokens], values[:, :, :tokens]
        return past

    def store(self, input_ids: Any, past: DynamicCache, *, salt: bytes = b"") -> Result:
        """Stores the full pages of `input_ids` that `past` covers. The output ids keep the answer too."""
        hashes = page_hashes(_tokens(input_ids)[: past.get_seq_length()], self._page_tokens, salt)
        if not hashes:
            return Result(pages=0, status=Status.OK)
        layers = [(layer.keys, layer.values) for layer in past.layers]
        if (batch := len(layers[0][0])) != 1:
            raise ValueError(f"the cache holds {batch} sequences, and only one can be stored")
        return self._register(layers, len(hashes)).store(hashes, range(len(hashes)), self._timeout_s).result()

    def _allocate(self, pages: int) -> list[tuple[torch.Tensor, ...]]:
        tokens = pages * self._page_tokens
        return [
            tuple(part.new_empty((1, part.shape[1], tokens, part.shape[3])) for part in layer)
            for layer in self._templates
        ]

    def _register(self, layers: list[Any], pages: int) -> Cache:
        def paged(part: torch.Tensor) -> torch.Tensor:
            """(1, heads, tokens, size) as a view of (pages, heads, page_tokens, size)."""
            whole_pages = part[0, :, : pages * self._page_tokens]
            return whole_pages.view(len(whole_pages), pages, self._page_tokens, -1).transpose(0, 1)

        return self._client.register(
            model=self._model_name,
            page_tokens=self._page_tokens,
            layers=[tuple(map(paged, layer)) for layer in layers],
            tenant=self._tenant,
        )


def _tokens(input_ids: Any) -> torch.Tensor:
    tokens = torch.as_tensor(input_ids)
    if tokens.ndim == 2 and len(tokens) == 1:
        return tokens[0]
    if tokens.ndim != 1:
        raise ValueError(f"input_ids must be one prompt, but has shape {tuple(tokens.shape)}")
    return tokens


def _check_positions(model: Any) -> None:
    rope = json.dumps(getattr(model.config.get_text_config(), "rope_parameters", None), default=str)
    if '"dynamic"' in rope or '"longrope"' in rope:
        raise ValueError("with dynamic or longrope scaling, a prefix's KV depends on the prompt's length")


def _probe(model: Any) -> list[tuple[torch.Tensor, ...]]:
    """Runs one token, since only the model knows the shapes, dtypes and devices of what it caches."""
    with torch.no_grad():
        output = model(torch.zeros((1, 1), dtype=torch.long, device=model.device), use_cache=True)
    # Found by type, since the field's name differs between releases.
    if (past := next((value for value in output.values() if type(value) is DynamicCache), None)) is None:
        raise ValueError(f"{type(model).__name__} does not keep a DynamicCache")
    for index, layer in enumerate(past.layers):
        if type(layer) is not DynamicLayer:
            raise ValueError(f"layer {index} keeps a {type(layer).__name__}, which is not supported")
    return [(layer.keys, layer.values) for layer in past.layers]


def _fingerprint(model: Any) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.is_meta:
            raise ValueError(
                f"{name} is not in memory, so the weights cannot be fingerprinted: pass revision="
            )
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def _settings_digest(config: Any) -> str:
    settings = {name: value for name, value in config.to_dict().items() if name not in _INCIDENTAL_SETTINGS}
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True, default=str).encode())
