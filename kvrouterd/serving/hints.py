"""`kv.fetch` hints in Dynamo's format. One that is read came with a request, so nothing in it is trusted."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrouterd.serving.address import Address
from kvrouterd_client._protocol.wire import MAX_HINT_BYTES, Flags

OUTCOMES = ("followed", "stale", "malformed")


@dataclass(frozen=True)
class Hint:
    source: Address
    # Which pages of the request the source is said to hold.
    pages: Flags


def write_hint(source: str, hashes: Iterable[bytes]) -> str:
    """Its block hashes are the low 64 bits, as in vLLM's events."""
    payload = {
        "source_control_endpoint": f"tcp://{source}",
        "block_hashes": [int.from_bytes(page_hash[-8:], "big") for page_hash in hashes],
    }
    action = {"action_id": "fetch", "action_type": "kv.fetch", "action_version": "1.0", "payload": payload}
    return json.dumps({"protocol_version": "0.1", "message_id": uuid.uuid4().hex, "actions": [action]})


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
