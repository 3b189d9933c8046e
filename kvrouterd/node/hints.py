"""Reads a `kv.fetch` hint in Dynamo's format. It comes from a request, so nothing in it is trusted."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrouterd.serving.address import Address
from kvrouterd_client._wire import MAX_HINT_BYTES, Flags

OUTCOMES = ("followed", "stale", "malformed")


@dataclass(frozen=True)
class Hint:
    source: Address
    # Which pages of the request the source is said to hold.
    pages: Flags


def parse_hint(text: str, hashes: list[bytes]) -> Hint:
    """Takes an envelope, one of its actions, or a bare payload. Raises ValueError for anything else."""
    if len(text) > MAX_HINT_BYTES:
        raise ValueError(f"a hint is limited to {MAX_HINT_BYTES} bytes")
    try:
        payload = _payload(json.loads(text))
        endpoint, blocks = payload["source_control_endpoint"], payload["block_hashes"]
        source = Address.parse(endpoint.removeprefix("tcp://"))
        if not isinstance(blocks, list) or not set(map(type, blocks)) <= {int}:
            raise ValueError("block_hashes must be a list of integers")
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is not a kv.fetch hint") from None
    # vLLM publishes a hash's last 8 bytes. SGLang publishes the first 8, as a signed number.
    named = {(block % (1 << 64)).to_bytes(8, "big") for block in blocks}
    return Hint(source, np.array([each[-8:] in named or each[:8] in named for each in hashes], np.bool_))


def _payload(hint: Any) -> Any:
    if "actions" in hint:
        hint = [action for action in hint["actions"] if action["action_type"] == "kv.fetch"][0]  # noqa: RUF015
    return hint.get("payload", hint)
