"""What HiCache hands a backend, in the client's terms. Nothing here imports SGLang."""

import ctypes
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvrouterd_client.connectors._core_keys import from_hex, hint_text, to_router


def page_span(pool: Any) -> int:
    """How many of a host pool's indices one key covers."""
    return int(getattr(pool, "storage_page_span", None) or pool.page_size)


def host_pages(pool: Any) -> list[Any]:
    """A host pool's memory in place, as `[slot, byte]` arrays. The caller keeps the pool alive.

    Every kind of pool can say where a page's segments are, so its own answer stands for all their layouts.
    A pool that only counts slots has none.
    """
    import torch

    span = page_span(pool)
    slots = pool.size // span

    def segments(slot: int) -> Any:
        return pool.get_page_buffer_meta(torch.arange(slot * span, (slot + 1) * span))

    if (first := segments(0)) is None:
        return []
    starts, sizes = np.array(first, np.int64)
    strides = np.array(segments(1)[0]) - starts if slots > 1 else sizes
    for slot in (slots // 2, slots - 1):
        if (strides < sizes).any() or not np.array_equal(segments(slot), [starts + slot * strides, sizes]):
            raise ValueError(f"kvrouterd cannot use a {type(pool).__name__}: its pages are not evenly spaced")
    return [
        np.ndarray(
            (slots, size),
            np.uint8,
            (ctypes.c_uint8 * ((slots - 1) * stride + size)).from_address(start),
            strides=(stride, 1),
        )
        for start, stride, size in zip(starts.tolist(), strides.tolist(), sizes.tolist(), strict=True)
        if size
    ]


def hint_in(extra: Mapping[str, Any] | None) -> str | None:
    """A request's `kv_hints`. A salted request's events, and so its hints, name pages by other hashes."""
    hint, event_hashes = (
        hint_text((extra or {}).get("kv_hints")),
        (extra or {}).get("storage_key_to_event_hash"),
    )
    if hint is None or event_hashes is None:
        return hint
    own = dict(zip(event_hashes.values(), to_router(from_hex(event_hashes), "sglang"), strict=True))
    try:
        envelope = json.loads(hint)
        for action in envelope["actions"]:
            if action["action_type"] == "kv.fetch":
                blocks = (block % (1 << 64) for block in action["payload"]["block_hashes"])
                action["payload"]["block_hashes"] = [own[block] for block in blocks if block in own]
    except (LookupError, TypeError, ValueError):
        return hint  # The node counts it as malformed.
    return json.dumps(envelope)
