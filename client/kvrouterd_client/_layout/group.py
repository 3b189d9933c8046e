"""Layers that share a page: what the engine declares, and what that means for storage.

A page is layer after layer, and in each layer part after part, in order of their names. Each part is in C
order, with a declared head axis moved to the front.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from kvrouterd_client._layout.tensors import Tensor, adopt, typed
from kvrouterd_client._protocol.arguments import integer

# A small first band lets the forward start early. The others are larger, since each costs a message a page.
_BAND_END_EIGHTHS = (1, 3, 6, 8)
MAX_LAYERS = 4096
MAX_PARTS = 256


@dataclass(frozen=True, eq=False)
class Group:
    """Layers with the same slots, retention and sharding."""

    layers: Sequence[Any] | Mapping[int, Any]
    """For each layer, a tensor, a tuple of them, or a dict of them by name. Layers in a list are numbered
    on from the group before; a dict gives the numbers that `wait_layer` uses."""
    _: KW_ONLY
    window_tokens: int | None = None
    """Sliding-window attention: a token sees itself and the `window_tokens - 1` before it."""
    snapshot: bool = False
    """A page is the whole state after its last token, as in Mamba, so a prefix needs only its last page."""
    head_axis: int | None = None
    """The axis of KV heads. Pages then load at any tensor-parallel size, wherever this axis is."""
    kv_heads: int | None = None
    """With `head_axis`: the KV heads of the whole model. Needed when there are several ranks."""
    replicated: bool = False
    """Every rank holds the same KV, as in MLA."""


class GroupLayout:
    """A checked group, as one rank holds it."""

    def __init__(self, group: Group, first_layer: int, rank: int, ranks: int) -> None:
        _check_options(group)
        self.window_tokens = group.window_tokens
        self.snapshot = bool(group.snapshot)
        self.replicated = bool(group.replicated)
        self.layers = {
            number: _adopt_layer(number, layer, group.head_axis)
            for number, layer in _numbered(group.layers, first_layer)
        }
        self._head_axis = group.head_axis
        self._containers = {
            number: dict if isinstance(layer, Mapping) else tuple if isinstance(layer, list | tuple) else None
            for number, layer in _numbered(group.layers, first_layer)
        }
        self.slots = _common(
            "slots",
            {number: [part.slots for part in layer.values()] for number, layer in self.layers.items()},
        )
        places = {
            None if part.on_host else part.raw.device
            for layer in self.layers.values()
            for part in layer.values()
        }
        # The torch devices that hold any part, and the one that holds every part, if there is one.
        self.devices = places - {None}
        self.device = places.pop() if len(places) == 1 else None
        self.writable = all(part.writable for layer in self.layers.values() for part in layer.values())
        # The heads that this rank holds, and those of the whole model. Without a head axis, 1 of 1.
        self.has_heads = group.head_axis is not None
        self.heads = 1
        self.kv_heads = 1
        if self.has_heads:
            sizes = {
                number: [part.page_shape[0] for part in layer.values()]
                for number, layer in self.layers.items()
            }
            self.heads = _common("heads", sizes)
            self.kv_heads = _check_heads(group.kv_heads, self.heads, ranks)
        self.shards = self.shards_among(ranks)
        self.shard = rank * self.shards // ranks
        layer_bytes = {
            number: sum(part.page_bytes for part in layer.values()) for number, layer in self.layers.items()
        }
        self.bands = _cut_bands(layer_bytes)
        self.band_bytes = tuple(sum(layer_bytes[number] for number in band) for band in self.bands)

    @property
    def is_opaque(self) -> bool:
        """Whether nothing is known of how the ranks divide it."""
        return not (self.has_heads or self.replicated)

    @property
    def keeps_every_page(self) -> bool:
        return not (self.window_tokens or self.snapshot)

    def band_tensors(self) -> list[list[Any]]:
        return [[part.raw for layer in band for part in self.layers[layer].values()] for band in self.bands]

    def shards_among(self, ranks: int) -> int:
        """How many different shards that many ranks hold. Neighbouring ranks share one if there are fewer."""
        return ranks if self.is_opaque else min(ranks, self.kv_heads)

    def first_page(self, tokens: Any, page_tokens: int) -> Any:
        """The first page needed to go on after `tokens` tokens, which may be an array."""
        needed_tokens = 1 if self.snapshot else self.window_tokens - 1 if self.window_tokens else tokens
        return (tokens > needed_tokens) * ((tokens - needed_tokens) // page_tokens)

    def layer_in(self, pages: Any, layer: int, index: int | slice) -> Any:
        """Views rows of page bytes as one layer's tensors, in the form in which they were registered."""
        earlier = (parts for number, parts in self.layers.items() if number < layer)
        start = sum(part.page_bytes for parts in earlier for part in parts.values())
        views = {}
        for name, part in self.layers[layer].items():
            view = typed(pages[:, start : start + part.page_bytes], part.native_dtype, part.page_shape)
            if self._head_axis:
                view = (
                    np.moveaxis(view, 1, self._head_axis)
                    if isinstance(view, np.ndarray)
                    else view.movedim(1, self._head_axis)
                )
            views[name] = view[index]
            start = start + part.page_bytes
        container = self._containers[layer]
        return views if container is dict else tuple(views.values()) if container else views[0]

    def bands_begun_by(self, layer: int) -> int:
        return bisect_right(self.bands, layer, key=lambda band: band[0])

    def bands_ended_by(self, layer: int) -> int:
        return bisect_right(self.bands, layer, key=lambda band: band[-1])

    def describe_kind(self) -> dict[str, str]:
        """What is the same on every rank, even of a pipeline."""
        retention = (
            "snapshot"
            if self.snapshot
            else f"window of {self.window_tokens}"
            if self.window_tokens
            else "full"
        )
        dtypes = {part.dtype for layer in self.layers.values() for part in layer.values()}
        sharding = "by heads" if self.has_heads else "replicated" if self.replicated else "opaque"
        return {"retention": retention, "dtype": "+".join(sorted(dtypes)), "sharding": sharding}

    def describe_layers(self) -> dict[str, str]:
        """The logical, unsharded layout. It has no strides and no slot count."""

        def shape(part: Tensor) -> str:
            sizes = (self.kv_heads, *part.page_shape[1:]) if self.has_heads else part.page_shape
            return f"{part.dtype}[{','.join(map(str, sizes))}]"

        return {
            "layers": ",".join(map(str, self.layers)),
            "parts": _run_lengths(", ".join(map(repr, layer)) for layer in self.layers.values()),
            "shapes": _run_lengths(", ".join(map(shape, layer.values())) for layer in self.layers.values()),
        }


def _check_options(group: Group) -> None:
    if group.window_tokens is not None:
        integer("window_tokens", group.window_tokens, minimum=2)
        if group.snapshot:
            raise ValueError("a group has a window or is a snapshot, not both")
    if group.head_axis is not None:
        integer("head_axis", group.head_axis, minimum=1)
        if group.replicated:
            raise ValueError("a group is divided by heads or replicated, not both")
    elif group.kv_heads is not None:
        raise ValueError("kv_heads needs head_axis")


def _check_heads(kv_heads: int | None, heads: int, ranks: int) -> int:
    if kv_heads is None and ranks > 1:
        raise ValueError("with several ranks, head_axis needs kv_heads, the KV heads of the whole model")
    kv_heads = heads if kv_heads is None else integer("kv_heads", kv_heads, minimum=1)
    if heads * min(ranks, kv_heads) != kv_heads or ranks % min(ranks, kv_heads):
        raise ValueError(
            f"{kv_heads} KV heads among {ranks} ranks do not give each rank the {heads} that its tensors have"
        )
    return kv_heads


def _numbered(layers: Any, first_layer: int) -> list[tuple[int, Any]]:
    if not isinstance(layers, list | tuple | Mapping) or not layers:
        raise ValueError("layers must be a list with one tensor, or tuple of tensors, for each layer")
    if len(layers) > MAX_LAYERS:
        raise ValueError(f"{len(layers)} layers exceed the limit of {MAX_LAYERS} for one group")
    if not isinstance(layers, Mapping):
        return list(enumerate(layers, first_layer))
    numbered = {integer("a layer's number", number, minimum=0): layer for number, layer in layers.items()}
    return [(number, numbered[number]) for number in sorted(numbered)]


def _adopt_layer(number: int, layer: Any, head_axis: int | None) -> dict[int | str, Tensor]:
    if isinstance(layer, Mapping) and not all(isinstance(name, str) for name in layer):
        raise ValueError(f"the parts of layer {number} must be named by strings")
    parts: dict[int | str, Any] = (
        {name: layer[name] for name in sorted(layer)}
        if isinstance(layer, Mapping)
        else dict(enumerate(layer if isinstance(layer, list | tuple) else [layer]))
    )
    if not parts:
        raise ValueError(f"layer {number} has no tensors")
    if len(parts) > MAX_PARTS:
        raise ValueError(f"the {len(parts)} parts of layer {number} exceed the limit of {MAX_PARTS}")
    adopted = {name: adopt(f"part {name!r} of layer {number}", part) for name, part in parts.items()}
    if head_axis is None:
        return adopted
    for name, part in adopted.items():
        if head_axis > len(part.page_shape):
            raise ValueError(f"part {name!r} of layer {number} has no axis {head_axis} for head_axis")
    return {name: part.with_second_axis(head_axis) for name, part in adopted.items()}


def _common(what: str, sizes_by_layer: dict[int, list[int]]) -> int:
    first_layer, (first_size, *_) = next(iter(sizes_by_layer.items()))
    for number, sizes in sizes_by_layer.items():
        for size in sizes:
            if size != first_size:
                raise ValueError(
                    f"layer {number} has {size} {what}, but layer {first_layer} has {first_size}"
                )
    return first_size


def _run_lengths(layers: Iterable[str]) -> str:
    return "; ".join(f"{len(list(equal))} x ({layer})" for layer, equal in groupby(layers))


def _cut_bands(layer_bytes: dict[int, int]) -> list[list[int]]:
    """Each layer goes in the first band that it ends within."""
    page_bytes = sum(layer_bytes.values())
    band_ends = [eighths * page_bytes for eighths in _BAND_END_EIGHTHS]
    ends = dict(zip(layer_bytes, accumulate(layer_bytes.values()), strict=True))
    return [
        list(band) for _, band in groupby(ends, key=lambda number: bisect_left(band_ends, 8 * ends[number]))
    ]
