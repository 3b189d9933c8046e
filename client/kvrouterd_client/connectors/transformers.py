"""Prefix reuse for Hugging Face transformers.

fleet = FleetCache(client, model)
past = fleet.restore(input_ids)
output = model.generate(input_ids, cache=past)
fleet.store(input_ids, past)
"""

import inspect
import json
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvrouterd_client import Cache, Client, Group, HashRecipe, Result, Status, page_hashes
from kvrouterd_client.connectors._transformers_model import ModelName

__all__ = ["FleetCache"]

# The settings that name the tokens which stand for an image, a video or a sound.
_MEDIA_TOKENS = [f"{kind}_token_{end}" for kind in ("image", "video", "audio") for end in ("id", "index")]


class FleetCache:
    """Restores and stores the KV of one unpadded prompt at a time.

    Pages are shared between models with equal settings, weights and active adapters. The weights are read
    here to fingerprint them, and again after they change; pass `revision` to skip the first reading.
    Make a new FleetCache after changing the settings, or after writing weights through `.data` or into
    tensors that were made in inference mode.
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
        self._client = client
        self._page_tokens, self._tenant, self._timeout_s = page_tokens, tenant, timeout
        self._name = ModelName(model, revision)
        self._model_name = ""
        self._served_names = [model.name_or_path] if model.name_or_path else []
        media_tokens = (getattr(model.config, name, None) for name in _MEDIA_TOKENS)
        self._media_tokens = [token for token in media_tokens if isinstance(token, int)]
        self._templates, windows = _probe(model)
        self._layers_by_window = {
            window: [index for index, own in enumerate(windows) if own == window]
            for window in dict.fromkeys(windows)
        }
        page_hashes([], page_tokens)  # Rejects a bad page size before it shapes a tensor.
        self._follow_model()

    def restore(self, input_ids: Any, *, salt: bytes = b"") -> DynamicCache:
        """Returns a cache with the longest prefix that the fleet has, for `generate`. It may be empty.

        `salt` must cover whatever else shapes the KV, such as images. Without one, a prefix ends
        before the first image, video or sound.
        """
        # Without the model's config, no layer drops the tokens behind its window, which `store` may need.
        past = DynamicCache()
        past.kvrouterd_model_name = self._follow_model()
        # The model needs at least one token of its own to produce logits.
        hashes = self._hashes(_tokens(input_ids)[:-1], salt)
        if pages := self._one_page.lookup(hashes, timeout=self._timeout_s).pages:
            layers = self._allocate(pages)
            load = self._register(layers, pages).load(hashes[:pages], self._slots(pages), self._timeout_s)
            # On the cache itself, so that a copy of it knows too.
            past.kvrouterd_restored_tokens = tokens = load.result().pages * self._page_tokens
            if tokens:
                for index, (keys, values) in enumerate(layers):
                    # `update` would copy every tensor once more, so it only sets the layer up.
                    past.update(keys[:, :, :0], values[:, :, :0], index)
                    layer = past.layers[index]
                    layer.keys, layer.values = keys[:, :, :tokens], values[:, :, :tokens]
        return past

    def store(self, input_ids: Any, past: DynamicCache, *, salt: bytes = b"") -> Result:
        """Stores the full pages of `input_ids` that `past` covers. The output ids keep the answer too."""
        tokens = _tokens(input_ids)[: past.get_seq_length()]
        hashes, name = self._hashes(tokens, salt), self._follow_model()
        if getattr(past, "kvrouterd_model_name", name) != name:
            raise ValueError(
                "the model's weights or active adapters have changed since this cache was restored"
            )
        if not hashes:
            return Result(pages=0, status=Status.OK)
        layers = [(layer.keys, layer.values) for layer in past.layers]
        if (batch := len(layers[0][0])) != 1:
            raise ValueError(f"the cache holds {batch} sequences, and only one can be stored")
        if any(keys.shape[2] < past.get_seq_length() for keys, _ in layers):
            raise ValueError(
                "the cache has dropped tokens behind its window: use the one that restore returns"
            )
        lengths = [len(hashes)]
        if any(self._layers_by_window):
            # Pages before a restored window were never loaded, and must not be stored as if they had been.
            restored_pages = -(-getattr(past, "kvrouterd_restored_tokens", 0) // self._page_tokens)
            if len(hashes) < restored_pages:
                raise ValueError("with a sliding window, input_ids must cover the prefix that was restored")
            # The same prompt will ask for all but its last token, which may need an earlier window.
            if restored_pages < (again := (len(tokens) - 1) // self._page_tokens) < len(hashes):
                lengths.insert(0, again)
        cache = self._register(layers, len(hashes))
        results = [
            cache.store(hashes[:pages], self._slots(pages), self._timeout_s).result() for pages in lengths
        ]
        return results[-1]

    def _follow_model(self) -> str:
        """Returns the model's name, after registering and reporting it if it is new."""
        if (name := self._name.current()) != self._model_name:
            self._model_name = name
            self._one_page = self._register(self._allocate(1), 1)
            test_hash = page_hashes(range(2 * self._page_tokens), self._page_tokens)[1]
            self._client.report_engine(
                model=name,
                tenant=self._tenant,
                recipe=HashRecipe(page_tokens=self._page_tokens, test_hash=test_hash),
                served_names=self._served_names,
            )
        return name

    def _hashes(self, tokens: torch.Tensor, salt: bytes) -> list[bytes]:
        if self._media_tokens and not salt:
            # Every image has the same tokens, so only a salt tells two apart.
            is_media = torch.isin(tokens, tokens.new_tensor(self._media_tokens))
            tokens = tokens[is_media.cumsum(0) == 0]
        return page_hashes(tokens, self._page_tokens, salt)

    def _slots(self, pages: int) -> list[range]:
        return [range(pages)] * len(self._layers_by_window)

    def _allocate(self, pages: int) -> list[tuple[torch.Tensor, ...]]:
        # What lies before a window is masked, but a NaN there would still spread.
        make = torch.Tensor.new_zeros if any(self._layers_by_window) else torch.Tensor.new_empty
        tokens = pages * self._page_tokens
        return [
            tuple(make(part, (1, part.shape[1], tokens, part.shape[3])) for part in layer)
            for layer in self._templates
        ]

    def _register(self, layers: list[Any], pages: int) -> Cache:
        def paged(part: torch.Tensor) -> torch.Tensor:
            """(1, heads, tokens, size) as a view of (pages, heads, page_tokens, size)."""
            whole_pages = part[0, :, : pages * self._page_tokens]
            return whole_pages.view(len(whole_pages), pages, self._page_tokens, -1).transpose(0, 1)

        groups = [
            Group({index: tuple(map(paged, layers[index])) for index in indexes}, window_tokens=window)
            for window, indexes in self._layers_by_window.items()
        ]
        return self._client.register(
            model=self._model_name, page_tokens=self._page_tokens, groups=groups, tenant=self._tenant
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


def _probe(model: Any) -> tuple[list[tuple[torch.Tensor, ...]], list[int | None]]:
    """Runs one token, since only the model knows the shapes, dtypes and windows of what it caches."""
    with torch.no_grad():
        output = model(torch.zeros((1, 1), dtype=torch.long, device=model.device), use_cache=True)
    # Found by type, since the field's name differs between releases.
    if (past := next((value for value in output.values() if type(value) is DynamicCache), None)) is None:
        raise ValueError(f"{type(model).__name__} does not keep a DynamicCache")
    if past.get_seq_length() != 1:
        raise ValueError(
            "the model adds tokens of its own to a prompt, as PEFT's prompt and prefix tuning do"
        )
    for index, layer in enumerate(past.layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise ValueError(f"layer {index} keeps a {type(layer).__name__}, which is not supported")
    windows = [getattr(layer, "sliding_window", None) for layer in past.layers]
    templates: list[tuple[torch.Tensor, ...]] = [(layer.keys, layer.values) for layer in past.layers]
    applied = {window for window in set(windows) if window and _applies(model, templates, windows, window)}
    return templates, [window if window in applied else None for window in windows]


def _applies(model: Any, templates: list[Any], windows: list[int | None], window: int) -> bool:
    """Whether a token is blind to what lies behind `window`. A config may name one that the model ignores."""
    if window >= getattr(model.config.get_text_config(), "max_position_embeddings", window + 1):
        return False

    def logits(value_behind: float) -> torch.Tensor:
        past = DynamicCache()
        for index, layer in enumerate(templates):
            keys, values = (part.repeat(1, 1, window, 1) for part in layer)
            values[:, :, 0] += value_behind * (windows[index] == window)
            past.update(keys, values, index)
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        with torch.no_grad():
            output = model(torch.zeros((1, 1), dtype=torch.long, device=model.device), **{name: past})
        return torch.as_tensor(output[0])

    return bool(torch.equal(logits(0), logits(1000)))
