"""A request's hint, in the client's terms. Nothing here imports SGLang."""

import json
from collections.abc import Mapping
from typing import Any

from kvrouterd_client.connectors._core_keys import from_hex, hint_text, to_router


def hint_of(request: Any) -> str | None:
    """The hint of a scheduler's request. SGLang's OpenAI routes can carry one only as a custom parameter."""
    if hints := getattr(request, "kv_hints", None):
        return hint_text(hints)
    parameters = request.sampling_params.custom_params
    hint = parameters.get("supernode_peer") if isinstance(parameters, dict) else None
    return hint if isinstance(hint, str) else None


def hint_in(extra: Mapping[str, Any] | None) -> str | None:
    """A request's `kv_hints`. A hint names a salted request's pages by their keys or by their events.

    Events have other hashes, which the node does not know, so those are replaced by the keys.
    """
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
                blocks = action["payload"]["block_hashes"]
                action["payload"]["block_hashes"] = [own.get(block % (1 << 64), block) for block in blocks]
    except (LookupError, TypeError, ValueError):
        return hint  # The node counts it as malformed.
    return json.dumps(envelope)
