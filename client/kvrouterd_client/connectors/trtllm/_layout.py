"""TensorRT-LLM's KV cache as pools, and the work of one forward pass on them."""

import hashlib
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from kvrouterd_client.connectors._pools import Pool


class Part(NamedTuple):
    """The target's or the draft's layers in one layer group."""

    name: str
    group: int
    is_draft: bool
    window_tokens: int | None

    def window_pages(self, page_tokens: int) -> int | None:
        """How many pages before a page boundary the next token sees."""
        return None if self.window_tokens is None else max(1, -(-(self.window_tokens - 1) // page_tokens))


class Run(NamedTuple):
    pool: str
    hashes: list[bytes]
    slots: list[int]


@dataclass
class Plan:
    """The connector's metadata, by request id. It is pickled to every rank."""

    loads: dict[int, list[Run]] = field(default_factory=dict)
    saves: dict[int, list[Run]] = field(default_factory=dict)


def layers_of_group(group: Any) -> dict[int, dict[str, Any]]:
    """Views of a layer group's bytes, by layer and role."""
    layers: dict[int, dict[str, Any]] = {}
    # Some revisions list apart the buffers that are the same on every rank.
    for region in (*group.regions, *getattr(group, "replicated_regions", ())):
        # The engine joins buffers into a region only if they are of one size.
        memory, start = region.as_tensor().unflatten(1, (len(region.buffers), -1)), 0
        for layer, buffers in groupby(region.buffers, lambda buffer: buffer.layer_id):
            roles = [buffer.role for buffer in buffers]
            layers.setdefault(layer, {})["+".join(roles)] = memory[:, start : start + len(roles)]
            start += len(roles)
    return layers


def pools_of_layout(layout: Any, draft_layers: int) -> dict[Part, Pool]:
    """The draft's layers are the last ones, and share their slots with the target's."""
    windows = {layer: group.window_size for group in layout.groups for layer in group.layer_ids}
    numbers = sorted(windows)
    drafts = set(numbers[len(numbers) - draft_layers :])
    layers: dict[Part, dict[int, dict[str, Any]]] = {}
    for group in layout.groups:
        for layer, buffers in layers_of_group(group).items():
            # Named by window, since a draft may renumber the groups.
            name = f"{'draft' if layer in drafts else 'target'}/{group.window_size or 'full'}"
            part = Part(name, group.layer_group_id, layer in drafts, group.window_size)
            if any(other.name == name and other.group != part.group for other in layers):
                part = part._replace(name=f"{name}/{part.group}")
            layers.setdefault(part, {})[layer] = buffers
    # A layer's KV also depends on the windows of the layers before it.
    target_windows = [windows[layer] or 0 for layer in numbers if layer not in drafts]
    kv_format = {
        "kv_dtype": getattr(layout, "dtype", None),
        "windows": hashlib.sha256(repr(target_windows).encode()).hexdigest()[:16],
    }
    return {
        part: Pool(
            each, layout.tokens_per_block, domain="draft" if part.is_draft else "target", kv_format=kv_format
        )
        for part, each in layers.items()
    }


def pools_of_tensor(tensor: Any, page_tokens: int) -> dict[Part, Pool]:
    """The first cache manager's one tensor: `[slot, layer, K or V, values]`."""
    return {Part("target/full", 0, False, None): Pool(dict(enumerate(tensor.unbind(1))), page_tokens)}
